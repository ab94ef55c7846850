"""The few array functions that the engine needs, for numpy and torch alike."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Array


def library(array: Array) -> Any:
    """numpy or torch, which agree on the names that are used here."""
    return sys.modules[type(array).__module__.partition(".")[0]]


def floats(values: list[float], like: Array) -> Array:
    return library(like).asarray(values, dtype=like.dtype, device=like.device)


def indices(values: list[int], like: Array) -> Array:
    module = library(like)
    return module.asarray(values, dtype=module.int64, device=like.device)


def copy(array: Array) -> Array:
    return library(array).asarray(array, copy=True)


def join_rows(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else library(arrays[0]).concatenate(arrays)


def join_columns(arrays: list[Array]) -> Array:
    return library(arrays[0]).concatenate(arrays, 1)


def fold_rows(array: Array, rows: NDArray[np.intp]) -> Array:
    """Lays side by side the rows that each row of `rows` names. -1 names a row of zeros."""
    folded = array[rows]
    folded[rows < 0] = 0
    return folded.reshape(len(rows), -1)
