"""The operations that every model is written against."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from stretto.backends.weights import GatedMLP, Linear, Matrix, Norm, Rotary

T = TypeVar("T")


class Ops(Protocol[T]):
    """`T` is a flat `[tokens, width]` float32 batch, which a model passes on and never looks into.

    The step's token ids, positions and block tables are the back end's business.
    """

    def embed(self, table: Matrix) -> T:
        """The table's row for each of the step's tokens."""

    def linear(self, x: T, weights: Linear) -> T: ...

    def gated_mlp(self, x: T, weights: GatedMLP) -> T: ...

    def norm(self, x: T, weights: Norm) -> T: ...

    def rope(self, x: T, rotary: Rotary) -> T: ...

    def attention(self, q: T, k: T, v: T, *, layer: int, scale: float) -> T:
        """Stores `k` and `v` in the layer's state, then attends causally to all that it holds."""

    def add(self, a: T, b: T) -> T: ...

    def split(self, x: T, widths: Sequence[int]) -> list[T]:
        """Cuts the columns into consecutive pieces."""
