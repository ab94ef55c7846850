"""What a model is, and where it gets its weights."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stretto.backends.ops import Ops, T
from stretto.backends.state import Paged
from stretto.backends.weights import GatedMLP, Linear, Matrix, Norm, Vector


class Weights(Protocol):
    """Hands a model its modules by name and expected shape, in whatever format the user chose."""

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Linear:
        """One projection, or several of the same input fused, each with its count of outputs."""

    def gated_mlp(
        self, gate: str, up: str, down: str, width: int, inner: int, *, bias: bool = False
    ) -> GatedMLP: ...

    def norm(self, name: str, width: int, eps: float) -> Norm: ...

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, *, tied: bool
    ) -> tuple[Matrix, Linear]:
        """The embedding table and the output head, which share memory if they are tied."""

    def constant(self, values: NDArray[np.float32]) -> Vector:
        """A vector that the model computes for itself."""


class Model(Protocol):
    """A decoder, as two passes, so that the head runs only on the rows that need logits."""

    vocab_size: int
    width: int
    context_length: int
    state: list[Paged]  # what each layer keeps

    def decoder(self, ops: Ops[T]) -> T:
        """The step's tokens to hidden states."""

    def head(self, ops: Ops[T], hidden: T) -> T:
        """Hidden states to logits."""
