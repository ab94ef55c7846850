"""Runs a model's pass on stand-ins for its tensors, and writes down the instructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from stretto.backends.state import StateGroup, locate_layer
from stretto.backends.weights import GatedMLP, Linear, Matrix, Norm, Rotary


@dataclass(frozen=True, eq=False)
class Tensor:
    """What one instruction writes, or the caller passes in."""

    width: int

    @property
    def whole(self) -> "Columns":
        return Columns(self, 0, self.width)


@dataclass(frozen=True)
class Columns:
    tensor: Tensor
    start: int
    width: int


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str  # of the method of `Program` that appends it, whose arguments the rest are
    out: Tensor
    reads: dict[str, Columns]
    constants: dict[str, Any]


class Tracer:
    def __init__(self, groups: Sequence[StateGroup]) -> None:
        self.instructions: list[Instruction] = []
        self._groups = groups
        self._angles: dict[Rotary, Columns] = {}  # computed once a step, for all layers

    def embed(self, table: Matrix) -> Columns:
        return self._emit("embed", table.inputs, {}, table=table)

    def linear(self, x: Columns, weights: Linear) -> Columns:
        return self._linear(x, weights, weights.matrix.outputs)

    def gated_mlp(self, x: Columns, weights: GatedMLP) -> Columns:
        # A gated matrix applies the activation itself.
        return self.linear(
            self._linear(x, weights.gate_up, weights.down.matrix.inputs), weights.down
        )

    def norm(self, x: Columns, weights: Norm) -> Columns:
        return self._emit("norm", x.width, {"x": x}, weight=weights.weight, eps=weights.eps)

    def rope(self, x: Columns, rotary: Rotary) -> Columns:
        if rotary not in self._angles:
            width = 2 * len(rotary.frequencies)
            self._angles[rotary] = self._emit(
                "angles", width, {}, frequencies=rotary.frequencies, magnitude=rotary.magnitude
            )
        return self._emit("rope", x.width, {"x": x, "angles": self._angles[rotary]})

    def attention(self, q: Columns, k: Columns, v: Columns, *, layer: int, scale: float) -> Columns:
        store, index = locate_layer(self._groups, layer)
        reads = {"q": q, "k": k, "v": v}
        return self._emit("attention", q.width, reads, store=store, layer=index, scale=scale)

    def add(self, a: Columns, b: Columns) -> Columns:
        return self._emit("add", a.width, {"a": a, "b": b})

    def split(self, x: Columns, widths: Sequence[int]) -> list[Columns]:
        if sum(widths) != x.width:
            raise ValueError(f"split: {list(widths)} does not add up to {x.width}")
        starts = accumulate(widths, initial=x.start)
        return [
            Columns(x.tensor, start, width) for start, width in zip(starts, widths, strict=False)
        ]

    def _linear(self, x: Columns, weights: Linear, width: int) -> Columns:
        bias = [] if weights.bias is None else weights.bias
        return self._emit("linear", width, {"x": x}, matrix=weights.matrix, bias=bias)

    def _emit(self, name: str, width: int, reads: dict[str, Columns], **constants: Any) -> Columns:
        out = Tensor(width)
        self.instructions.append(Instruction(name, out, reads, constants))
        return out.whole
