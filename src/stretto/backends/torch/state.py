"""Paged keys and values on the reference back end."""

import torch
from torch import Tensor

from stretto.backends.state import BLOCK_TOKENS, StateGroup
from stretto.config import KVCacheDtype

_DTYPES = {"f16": torch.float16, "f32": torch.float32}


class TorchBlockStore:
    """Each block is a tensor of its own, made when first written and full of NaN until then."""

    def __init__(self, group: StateGroup, dtype: KVCacheDtype, most_bytes: int) -> None:
        self.group = group
        self._dtype = _DTYPES[dtype]
        self._shape = torch.Size(
            (len(group.layers), BLOCK_TOKENS, 2, group.spec.heads, group.spec.dim)
        )
        self.block_bytes = self._shape.numel() * self._dtype.itemsize
        self.capacity = most_bytes // self.block_bytes
        self._blocks: dict[int, Tensor] = {}

    def discard(self, block: int) -> None:
        self._blocks.pop(block, None)

    def write(self, layer: int, table: list[int], start: int, keys_values: Tensor) -> None:
        """Takes `[tokens, 2, heads, dim]`."""
        limit = torch.finfo(self._dtype).max
        for position, entry in enumerate(keys_values.clamp(-limit, limit), start):
            block = table[position // BLOCK_TOKENS]
            if block not in self._blocks:
                self._blocks[block] = torch.full(self._shape, torch.nan, dtype=self._dtype)
            self._blocks[block][layer, position % BLOCK_TOKENS] = entry

    def read(self, layer: int, table: list[int], length: int) -> Tensor:
        used = table[: -(-length // BLOCK_TOKENS)]
        return torch.cat([self._blocks[block][layer] for block in used])[:length].float()
