"""Reads a GGUF tensor's bytes, in a format that the back ends take."""

import math

import numpy as np
from numpy.typing import NDArray

from stretto.backends.weights import BLOCK_TYPES, Stored
from stretto.errors import ModelError
from stretto.loading.checkpoint import FLOAT_TYPES, map_bytes
from stretto.loading.gguf.header import TensorInfo
from stretto.loading.requantising import to_q8_0


def require_decodable(tensor: TensorInfo) -> None:
    kind = tensor.type
    if kind.name in FLOAT_TYPES or kind.name in BLOCK_TYPES:
        return
    import gguf

    try:
        gguf.dequantize(np.zeros(kind.block_bytes, np.uint8), gguf.GGMLQuantizationType[kind.name])
    except NotImplementedError:
        raise ModelError(
            f"In {tensor.path}, the tensor {tensor.name} is {kind.name}, which the gguf package "
            "cannot decode: upgrade that, or use a file of another type, such as Q4_K_M."
        ) from None


def read_tensor(tensor: TensorInfo, shape: tuple[int, ...]) -> Stored:
    """`shape` has as many weights as the tensor. Only a matrix stays quantised."""
    require_decodable(tensor)
    kind = tensor.type.name
    if kind in FLOAT_TYPES:
        format, dtype = FLOAT_TYPES[kind]
        return Stored(
            format, map_bytes(tensor.path, tensor.start, tensor.end, dtype).reshape(shape)
        )
    rows = map_bytes(tensor.path, tensor.start, tensor.end, "u1")
    rows = rows.reshape(math.prod(tensor.shape[:-1]), -1)
    stored = Stored(kind, rows) if kind in BLOCK_TYPES else _convert(rows, tensor)
    if len(shape) == 1 or shape[-1] != tensor.shape[-1]:
        return Stored("f32", stored.to_float32().reshape(shape))
    return Stored(stored.format, stored.data.reshape(*shape[:-1], -1))


def _convert(rows: NDArray[np.uint8], tensor: TensorInfo) -> Stored:
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.type.name]
    return to_q8_0(rows, tensor.shape[-1], lambda some: gguf.dequantize(some, kind))
