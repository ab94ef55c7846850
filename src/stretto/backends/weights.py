"""Weights as a file holds them, and as a model holds them once a back end has taken them."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

FloatFormat = Literal["f32", "f16", "bf16"]
# A quantised format holds that many bits a weight, and a float16 scale for each 32 inputs.
WeightFormat = FloatFormat | Literal["q8", "q6", "q4"]

Vector = Any  # float32, in the back end's own memory


@dataclass(frozen=True)
class Stored:
    """A tensor in its file's format. numpy has no bfloat16, so that is held as uint16."""

    format: FloatFormat
    data: NDArray[Any]

    def to_float32(self) -> NDArray[np.float32]:
        """Always a copy, so that it outlives the file."""
        if self.format == "bf16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        return self.data.astype(np.float32)


class Matrix(Protocol):
    """`[outputs, inputs]`, laid out as its back end likes."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Linear:
    matrix: Matrix
    bias: Vector | None = None


@dataclass(frozen=True, eq=False)
class GatedMLP:
    """`down(silu(gate(x)) * up(x))`. The gate's rows, and its bias, come before those of up."""

    gate_up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Norm:
    """Root-mean-square normalisation of each run of `len(weight)` columns."""

    weight: Vector
    eps: float


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns columns `i` and `i + len(frequencies)` of each head by `position * frequencies[i]`."""

    frequencies: Vector
    magnitude: float  # multiplies the cosines and sines
