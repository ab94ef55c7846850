"""Builds a model from shapes alone, so that a faulty file is refused before a weight is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.backends.weights import Matrix, Stored, Vector, WeightFormat
from stretto.loading.checkpoint import Checkpoint, split_halves
from stretto.loading.weights import CheckpointWeights
from stretto.models.model import Model, Weights


def rehearse(build: Callable[[Weights], Model], checkpoint: Checkpoint) -> Model:
    """Returns the model's outline: it has its sizes and its state, but cannot be run."""
    outline = build(CheckpointWeights(_StandIn(checkpoint), Nowhere(), None))
    checkpoint.refuse_leftovers()
    return outline


@dataclass(frozen=True)
class _NoMatrix:
    outputs: int = 0
    inputs: int = 0
    nbytes: int = 0
    quantised: bool = False


class Nowhere:
    """A back end that takes weights, and keeps none."""

    def matrix(
        self, parts: Sequence[Stored], format: WeightFormat | None, *, gated: bool = False
    ) -> Matrix:
        return _NoMatrix()

    def vector(self, values: NDArray[np.float32]) -> Vector:
        return None


class _StandIn:
    """For the checkpoint. Its tensors are one zero, broadcast."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def read(self, name: str, shape: tuple[int, ...]) -> Stored:
        self._checkpoint.require(name, shape)
        return Stored("f32", np.broadcast_to(np.float32(0), shape))

    def read_halves(
        self, name: str, shape: tuple[int, ...], interleaved: bool = False
    ) -> list[Stored]:
        return split_halves(self.read(name, shape))

    def keeps_transposed(self, name: str) -> bool:
        return self._checkpoint.keeps_transposed(name)
