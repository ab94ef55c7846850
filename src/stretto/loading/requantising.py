"""Converts tensors to Q8_0, which loses little of any narrower type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.weights import BLOCK_TYPES, Stored

_WEIGHTS_AT_ONCE = 2**20


def to_q8_0(
    rows: NDArray[Any], inputs: int, decode: Callable[[NDArray[Any]], NDArray[np.float32]]
) -> Stored:
    """Decodes a few rows at a time, so that the whole tensor is never held as floats."""
    import gguf

    weights, nbytes = BLOCK_TYPES["Q8_0"]
    blocks = np.empty((len(rows), inputs // weights * nbytes), np.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    for first in range(0, len(rows), step):
        values = decode(rows[first : first + step])
        blocks[first : first + step] = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    return Stored("Q8_0", blocks)


def in_one_format(parts: list[Stored]) -> list[Stored]:
    if not any(part.quantised for part in parts):
        return [Stored("f32", part.to_float32()) for part in parts]
    return [part if part.format == "Q8_0" else _requantise(part) for part in parts]


def _requantise(part: Stored) -> Stored:
    return to_q8_0(part.data, part.shape[-1], lambda rows: Stored(part.format, rows).to_float32())
