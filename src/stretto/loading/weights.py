"""Moves a checkpoint's tensors onto a back end, quantising them on the way if asked."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Backend
from stretto.backends.weights import GatedMLP, Linear, Matrix, Norm, Stored, Vector, WeightFormat
from stretto.config import Quantization
from stretto.loading.safetensors import Checkpoint

# An error in the head goes straight into the logits, so four bits are too few for it.
_HEAD_FORMATS: dict[Quantization | None, WeightFormat] = {"q8": "q8", "q4": "q6"}


class CheckpointWeights:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, quantize: Quantization | None
    ) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self._quantize = quantize
        self.nbytes = 0

    def linear(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, gated: bool = False
    ) -> Linear:
        matrix = self._matrix(outputs, inputs, self._quantize, gated=gated)
        if not bias:
            return Linear(matrix)
        biases = [self._floats(f"{name}.bias", count) for name, count in outputs.items()]
        return Linear(matrix, self.constant(np.concatenate(biases)))

    def gated_mlp(
        self, gate: str, up: str, down: str, width: int, inner: int, *, bias: bool = False
    ) -> GatedMLP:
        return GatedMLP(
            self.linear({gate: inner, up: inner}, width, bias=bias, gated=True),
            self.linear({down: width}, inner, bias=bias),
        )

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.constant(self._floats(f"{name}.weight", width)), eps)

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, *, tied: bool
    ) -> tuple[Matrix, Linear]:
        head_format = _HEAD_FORMATS.get(self._quantize)
        if tied:  # files keep either of the two names
            name = head if f"{embedding}.weight" not in self._checkpoint else embedding
            table = self._matrix({name: size}, width, head_format)
            return table, Linear(table)
        table = self._matrix({embedding: size}, width, self._quantize)
        return table, Linear(self._matrix({head: size}, width, head_format))

    def constant(self, values: NDArray[np.float32]) -> Vector:
        return self._backend.vector(values)

    def _floats(self, name: str, count: int) -> NDArray[np.float32]:
        values = self._checkpoint.read(name, (count,)).to_float32()
        self.nbytes += values.nbytes
        return values

    def _matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        format: WeightFormat | None,
        *,
        gated: bool = False,
    ) -> Matrix:
        parts = [
            self._checkpoint.read(f"{name}.weight", (count, inputs))
            for name, count in outputs.items()
        ]
        if len({part.format for part in parts}) > 1:
            parts = [Stored("f32", part.to_float32()) for part in parts]
        matrix = self._backend.matrix(parts, format or parts[0].format, gated=gated)
        self.nbytes += matrix.nbytes
        return matrix
