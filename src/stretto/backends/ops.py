"""The operations that every model is written against."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from stretto.backends.weights import (
    MLP,
    Activation,
    Conv,
    DistanceBias,
    Experts,
    GatedMLP,
    LayerNorm,
    Linear,
    Matrix,
    Norm,
    Rotary,
    Scan,
)

T = TypeVar("T")


class Ops(Protocol[T]):
    """`T` is a flat `[tokens, width]` float32 batch, which a model passes on and never looks into.

    The step's token ids, positions, state and adapters are the back end's business.
    """

    def embed(self, table: Matrix) -> T:
        """The table's row for each of the step's tokens."""

    def look_up(self, table: Matrix, axis: int | None = None) -> T:
        """The table's row for each token's position, or its place on one of the batch's axes."""

    def splice(self, x: T, *, column: int = 0, add: bool = False) -> T:
        """Replaces, or adds to, the rows that an encoder's results stand in for.

        Those may be several times as wide as `x`, and are read from this column.
        """

    def linear(self, x: T, weights: Linear, activation: Activation | None = None) -> T: ...

    def mlp(self, x: T, weights: MLP) -> T: ...

    def gated_mlp(self, x: T, weights: GatedMLP) -> T: ...

    def experts(self, x: T, weights: Experts) -> T: ...

    def norm(self, x: T, weights: Norm) -> T: ...

    def layer_norm(self, x: T, weights: LayerNorm) -> T: ...

    def rope(self, x: T, rotary: Rotary) -> T: ...

    def attention(
        self, q: T, k: T, v: T, *, layer: int, scale: float, bias: DistanceBias | None = None
    ) -> T:
        """Stores `k` and `v` in the layer's `Paged` state, then attends causally within it.

        A row in one of the batch's atomic runs also sees the later rows of that run.
        """

    def encoder_attention(
        self, q: T, k: T, v: T, *, dim: int, scale: float, bias: DistanceBias | None = None
    ) -> T:
        """Each token attends to all of its sequence, which the batch holds whole."""

    def remember(self, k: T, v: T, *, layer: int) -> None:
        """In an encoder: stores `k` and `v` in the layer's `Cross` state."""

    def cross_attention(self, q: T, *, layer: int, scale: float) -> T: ...

    def conv(self, x: T, weights: Conv, *, layer: int) -> T: ...

    def scan(self, x: T, dt: T, b: T, c: T, weights: Scan, *, layer: int) -> T: ...

    def gate(self, x: T, gate: T) -> T:
        """`x * silu(gate)`."""

    def scale(self, x: T, factor: float) -> T: ...

    def add(self, a: T, b: T) -> T: ...

    def split(self, x: T, widths: Sequence[int]) -> list[T]:
        """Cuts the columns into consecutive pieces."""
