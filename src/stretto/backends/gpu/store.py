"""State on the device. Blocks are packed into slabs, so that a pool's memory can go to another."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretto.backends.gpu.device import Device
from stretto.backends.state import BLOCK_TOKENS, Cross, Paged, Recurrent, StateGroup
from stretto.config import KVCacheDtype

_SLAB_BYTES = 32 * 2**20
_ALIGNMENT = 16  # a thread's widest read
_DTYPES = {"f16": torch.float16, "f32": torch.float32, "q8": torch.int8}


class SlabStore:
    """A block gets its place when a step first names it. When one is discarded, the last moves into
    its place. So the slabs have no holes, and the last is freed as soon as it is empty.

    Kernels know a block by its address. The one at `capacity` is the scratch, which nobody owns.
    """

    def __init__(
        self, device: Device, group: StateGroup, layer_bytes: int, most_bytes: int
    ) -> None:
        self.group = group
        self.layer_bytes = -(-layer_bytes // _ALIGNMENT) * _ALIGNMENT
        self.block_bytes = self.layer_bytes * len(group.layers)
        self.capacity = most_bytes // self.block_bytes
        self._device = device
        self._per_slab = max(min(_SLAB_BYTES // self.block_bytes, self.capacity + 1), 1)
        self._slabs: list[Tensor] = []
        self._blocks: list[int] = []  # by place
        self._places: dict[int, int] = {}
        self._addresses = np.zeros(self.capacity + 1, np.int64)  # 0 for one that has no place
        self._append(self.capacity)

    @property
    def scratch(self) -> int:
        return int(self._addresses[-1])

    def addresses(self, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        """They hold until the next `discard`."""
        if len(blocks) and not 0 <= blocks.min() <= blocks.max() < self.capacity:
            wrong = next(block for block in blocks if not 0 <= block < self.capacity)
            raise ValueError(f"block or slot {wrong} is not in its store of {self.capacity}")
        for block in dict.fromkeys(blocks[self._addresses[blocks] == 0].tolist()):
            self._append(block)
        return self._addresses[blocks]

    def memory(self, block: int) -> Tensor:
        self.addresses(np.array([block]))
        return self._at(self._places[block])

    def copy(self, source: int, destination: int) -> None:
        self.memory(destination).copy_(self.memory(source))

    def dump(self, block: int) -> bytes:
        return self.memory(block).cpu().numpy().tobytes()

    def restore(self, block: int, contents: bytes) -> None:
        self.memory(block).copy_(torch.frombuffer(bytearray(contents), dtype=torch.uint8))

    def discard(self, block: int) -> None:
        if (hole := self._places.pop(block, None)) is None:
            return
        self._addresses[block] = 0
        if (last := self._blocks.pop()) != block:
            self._at(hole).copy_(self._at(len(self._blocks)))
            self._blocks[hole] = last
            self._place(last, hole)
        if len(self._blocks) % self._per_slab == 0:
            self._slabs.pop()

    def _append(self, block: int) -> None:
        if len(self._blocks) % self._per_slab == 0:
            slab = self._device.empty(self._per_slab, self.block_bytes, dtype=torch.uint8)
            self._slabs.append(slab)
        self._blocks.append(block)
        self._place(block, len(self._blocks) - 1)

    def _place(self, block: int, place: int) -> None:
        slab, index = divmod(place, self._per_slab)
        self._places[block] = place
        self._addresses[block] = self._slabs[slab].data_ptr() + index * self.block_bytes

    def _at(self, place: int) -> Tensor:
        return self._slabs[place // self._per_slab][place % self._per_slab]


class KeyStore(SlabStore):
    """A layer is `[key or value][head][position][channel]`. In q8, a float32 scale for each of its
    heads and positions follows.
    """

    def __init__(
        self,
        device: Device,
        group: StateGroup,
        spec: Paged | Cross,
        dtype: KVCacheDtype,
        most_bytes: int,
    ) -> None:
        self.dtype, self.heads, self.dim = _DTYPES[dtype], spec.heads, spec.dim
        self.window = spec.window if isinstance(spec, Paged) else None
        entry_bytes = spec.dim * self.dtype.itemsize + 4 * (dtype == "q8")
        super().__init__(device, group, 2 * spec.heads * BLOCK_TOKENS * entry_bytes, most_bytes)


class SlotStore(SlabStore):
    """A layer is the convolution's state, and then the other. `table` has each slot's address."""

    def __init__(self, device: Device, group: StateGroup, spec: Recurrent, most_bytes: int) -> None:
        self.shapes = spec.shapes
        self.conv_floats, others = map(math.prod, spec.shapes)
        layer_bytes = 4 * (self.conv_floats + others)
        self.table = device.empty(
            most_bytes // (layer_bytes * len(group.layers)) + 1, dtype=torch.int64
        )
        super().__init__(device, group, layer_bytes, most_bytes)

    def _place(self, block: int, place: int) -> None:
        super()._place(block, place)
        self.table[block : block + 1].fill_(int(self._addresses[block]))
