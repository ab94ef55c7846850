"""Moves a checkpoint's tensors onto a back end, quantising them on the way if asked."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stretto.backends.weights import (
    BLOCK_TYPES,
    MLP,
    Activation,
    Experts,
    GatedMLP,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    Stored,
    Vector,
    WeightFormat,
)
from stretto.config import Quantization
from stretto.loading.checkpoint import Tensors, read_matrix
from stretto.loading.experts import read_downs, read_gate_ups
from stretto.loading.requantising import in_one_format
from stretto.models.model import ExpertShape, ExpertTensors

# An error in the head goes straight into the logits, so four bits are too few for it.
_HEAD_FORMATS: dict[Quantization | None, WeightFormat] = {"q8": "q8", "q4": "q6"}
_COMPARED_EVERY = 64  # rows, since training moves all of a head's


@dataclass(frozen=True)
class ModulePlace:
    """Where a module's rows went, in a matrix that may fuse several."""

    matrix: Matrix
    first_output: int
    outputs: int


class Holder(Protocol):
    """The part of a `Backend` that takes weights."""

    def matrix(
        self, parts: Sequence[Stored], format: WeightFormat | None, *, gated: bool = False
    ) -> Matrix: ...

    def vector(self, values: NDArray[np.float32]) -> Vector: ...


class CheckpointWeights:
    def __init__(self, checkpoint: Tensors, backend: Holder, quantize: Quantization | None) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self._quantize = quantize
        self.nbytes = 0
        self.unread_bytes = 0  # by a token: the experts that it passes over, and tables
        self.widened = 0  # sets of matrices that were converted, so as to share a format
        self.adaptable: dict[str, ModulePlace] = {}

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._checkpoint

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool | Collection[str] = False,
        delicate: bool = False,
        transposed: bool = False,
        gated: bool = False,
    ) -> Linear:
        if gated and len(outputs) == 1:
            [(name, count)] = outputs.items()
            parts = self._checkpoint.read_halves(f"{name}.weight", (count, inputs))
        else:
            parts = [self._weight(name, n, inputs, transposed) for name, n in outputs.items()]
        matrix, first = self._matrix(parts, None if delicate else self._quantize, gated=gated), 0
        for name, count in outputs.items():
            self.adaptable[name] = ModulePlace(matrix, first, count)
            first += count
        if not bias:
            return Linear(matrix)
        biases = [
            self.tensor(f"{name}.bias", count) if bias is True or name in bias else np.zeros(count)
            for name, count in outputs.items()
        ]
        return Linear(matrix, self.constant(np.concatenate(biases)))

    def convolution(self, name: str, outputs: int, channels: int, *kernel: int) -> Linear:
        stored = self._checkpoint.read(f"{name}.weight", (outputs, channels, *kernel))
        rows = np.moveaxis(stored.data, 1, -1).reshape(outputs, -1)
        bias = self.constant(self.tensor(f"{name}.bias", outputs))
        return Linear(self._matrix([Stored(stored.format, np.ascontiguousarray(rows))], None), bias)

    def mlp(self, up: str, down: str, width: int, inner: int, activation: Activation) -> MLP:
        return MLP(
            self.linear({up: inner}, width, bias=True),
            self.linear({down: width}, inner, bias=True),
            activation,
        )

    def gated_mlp(
        self,
        gate_up: Sequence[str],
        down: str,
        width: int,
        inner: int,
        *,
        bias: bool = False,
        activation: Activation = "silu",
    ) -> GatedMLP:
        outputs = dict.fromkeys(gate_up, 2 * inner // len(gate_up))
        return GatedMLP(
            self.linear(outputs, width, bias=bias, gated=True),
            self.linear({down: width}, inner, bias=bias),
            activation,
        )

    def experts(self, names: ExpertTensors, shape: ExpertShape, *, bias: bool = False) -> Experts:
        count, width, inner = shape.number, shape.width, shape.inner_width
        # A rounded router would send tokens to other experts.
        router = self._matrix([self._weight(names.router, count, width)], None)
        gate_ups = self._alike(partial(read_gate_ups, self._checkpoint, names, shape), gated=True)
        downs = self._alike(partial(read_downs, self._checkpoint, names, shape), gated=False)
        stacked_bytes = sum(matrix.nbytes for matrix in (*gate_ups, *downs))
        self.unread_bytes += stacked_bytes * (count - shape.top_k) // count
        each = tuple(
            GatedMLP(Linear(gate_up), Linear(down), shape.activation)
            for gate_up, down in zip(gate_ups, downs, strict=True)
        )
        if not bias:
            return Experts(Linear(router), each, shape.top_k)
        both = self.tensor(f"{names.gate_ups}_bias", count, 2 * inner)
        if names.interleaved:
            both = both.reshape(count, inner, 2).swapaxes(1, 2)
        return Experts(
            Linear(router, self.constant(self.tensor(f"{names.router}.bias", count))),
            each,
            shape.top_k,
            gate_up_bias=self.constant(both),
            down_bias=self.constant(self.tensor(f"{names.downs}_bias", count, width)),
        )

    def norm(
        self, name: str, width: int, eps: float, *, offset: float = 0, run: int | None = None
    ) -> Norm:
        return Norm(self.constant(self.tensor(f"{name}.weight", width) + offset), eps, run)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        weight, bias = (self.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        return LayerNorm(self.constant(weight), self.constant(bias), eps)

    def table(self, name: str, rows: int, width: int, *, delicate: bool = True) -> Matrix:
        table = self._matrix(
            [self._weight(name, rows, width)], None if delicate else self._quantize
        )
        self.unread_bytes += table.nbytes
        return table

    def matrix(self, values: NDArray[np.float32]) -> Matrix:
        return self._matrix([Stored("f32", np.ascontiguousarray(values))], None)

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, *, tied: bool
    ) -> tuple[Matrix, Linear]:
        head_format = _HEAD_FORMATS.get(self._quantize)
        precise = self._quantize == "q8"  # or rounding the head's inputs is a fifth of all its loss
        if tied and not self._differ(embedding, head, size, width):
            # Files keep either of the two names.
            name = head if f"{embedding}.weight" not in self._checkpoint else embedding
            table = self._matrix([self._weight(name, size, width)], head_format)
            return table, Linear(table, precise=precise)
        table = self.table(embedding, size, width, delicate=False)
        output = self._matrix([self._weight(head, size, width)], head_format)
        return table, Linear(output, precise=precise)

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]:
        values = self._checkpoint.read(name, shape).to_float32()
        self.nbytes += values.nbytes
        return values

    def constant(self, values: NDArray[Any]) -> Vector:
        return self._backend.vector(values.astype(np.float32).flatten())

    def _weight(self, module: str, outputs: int, inputs: int, transposed: bool = False) -> Stored:
        return read_matrix(self._checkpoint, f"{module}.weight", (outputs, inputs), transposed)

    def _differ(self, embedding: str, head: str, size: int, width: int) -> bool:
        """Fine-tunes train a head apart and leave the config, so transformers goes by the values.

        A quantised copy always differs, and shows nothing.
        """
        if not all(f"{name}.weight" in self._checkpoint for name in (embedding, head)):
            return False
        both = [self._weight(name, size, width) for name in (embedding, head)]
        if any(each.format in BLOCK_TYPES for each in both):
            return False
        one, other = (Stored(e.format, e.data[::_COMPARED_EVERY]).to_float32() for e in both)
        return not np.array_equal(one, other)

    def _alike(self, read: Callable[[], Iterable[list[Stored]]], *, gated: bool) -> list[Matrix]:
        """The experts of a layer must share a format, and quantisers do not always give them one.

        Only their values show that, and each holds a file open, so the odd layer is read twice.
        """
        before, formats, held = (self.nbytes, self.widened), set(), []
        for parts in read():
            formats.add(tuple(part.format for part in parts))
            if len(formats) == 1:
                held.append(self._matrix(parts, self._quantize, gated=gated))
        if len(formats) == 1:
            return held
        self.nbytes, self.widened = before[0], before[1] + 1
        others = {format for each in formats for format in each}
        widened = (in_one_format(parts, others) for parts in read())
        return [self._matrix(parts, self._quantize, gated=gated) for parts in widened]

    def _matrix(
        self, parts: list[Stored], format: WeightFormat | None, *, gated: bool = False
    ) -> Matrix:
        if gated and parts[0].format != parts[1].format:
            parts = in_one_format(parts)
            self.widened += 1
        matrix = self._backend.matrix(parts, format, gated=gated)
        self.nbytes += matrix.nbytes
        return matrix
