"""Matrices on the reference back end: float32, rounded to the values that their format holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.backends.weights import LowRank, Matrix, WeightFormat

_BLOCK = 32
_BITS = {"q8": 8, "q6": 6, "q4": 4}
_TRIALS = 9


@dataclass(frozen=True, eq=False)
class TorchMatrix:
    values: Tensor
    bits: int | None  # if it is quantised

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class TorchAdapter:
    def __init__(self, parts: Sequence[LowRank]) -> None:
        self._parts: dict[Matrix, list[tuple[int, Tensor, Tensor]]] = {}
        for part in parts:
            a, b = (torch.from_numpy(stored.to_float32()) for stored in (part.a, part.b))
            self._parts.setdefault(part.matrix, []).append((part.first_output, a, b * part.scale))

    def add_to(self, y: Tensor, x: Tensor, matrix: Matrix) -> None:
        for first, a, b in self._parts.get(matrix, ()):
            y[:, first : first + len(b)] += x @ a.T @ b.T


def make_matrix(values: Tensor, format: WeightFormat) -> TorchMatrix:
    bits = _BITS.get(format)
    return TorchMatrix(values if bits is None else _round_weights(values, bits), bits)


def round_activations(x: Tensor, bits: int) -> Tensor:
    """To int8, with a scale for each block of each token.

    For eight-bit weights, the sum of each two neighbours must fit as well.
    """
    blocks = _to_blocks(x)
    reach = blocks.abs().amax(-1, keepdim=True)
    if bits == 8:
        sums = blocks[..., 0::2] + blocks[..., 1::2]
        reach = torch.maximum(reach, sums.abs().amax(-1, keepdim=True))
    scale = reach / 127
    return _from_blocks((blocks * _divide(torch.ones(()), scale)).round() * scale, x)


def _round_weights(values: Tensor, bits: int) -> Tensor:
    """Tries a few grids for each block, and keeps the scale with the least squared error."""
    half = 2 ** (bits - 1)
    blocks = _to_blocks(values)
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    best_scale = best_gain = torch.zeros_like(extreme)
    for trial in range(1, _TRIALS + 1):
        level = trial * 2 ** ((bits - 8) / 2) - (half + 1)  # where the largest weight is put
        codes = _divide(blocks, extreme / level).round().clamp(-half, half - 1)
        overlap = (blocks * codes).sum(-1, keepdim=True)
        scale = _divide(overlap, (codes * codes).sum(-1, keepdim=True))
        better = scale * overlap > best_gain
        best_scale = torch.where(better, scale, best_scale)
        best_gain = torch.where(better, scale * overlap, best_gain)
    scale = best_scale.half().float()
    return _from_blocks(_divide(blocks, scale).round().clamp(-half, half - 1) * scale, values)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)


def _to_blocks(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % _BLOCK)).reshape(len(x), -1, _BLOCK)


def _from_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(1)[:, : like.shape[1]]
