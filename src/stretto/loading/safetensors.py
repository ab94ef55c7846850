"""Reads tensors in place from a folder's safetensors files.

The `safetensors` package cannot hand bfloat16 to numpy, and it copies what it reads.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stretto.backends.weights import FloatFormat, Stored
from stretto.errors import ModelError
from stretto.loading.checkpoint import FLOAT_TYPES, digest_tensors, map_bytes, split_halves
from stretto.loading.folder import is_in_folder, read_json

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_BARE_EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class _Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # from the start of the file
    end: int


class SafetensorsCheckpoint:
    """Follows the index if there is one, so that stray files beside the shards are never read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        entries = _read_entries(folder)
        # A decoder that was saved without its head also lacks the prefix of the rest.
        self.is_headless = _BARE_EMBEDDING in entries and "lm_head.weight" not in entries
        prefix = "model." if self.is_headless else ""
        self._entries = {prefix + name: entry for name, entry in entries.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self._entries.get(name)
        if entry is None:
            raise ModelError(
                f"The weights in {self._folder} have no tensor {name}. Download the model again."
            )
        _float_type(name, entry)
        if entry.shape != shape:
            raise ModelError(
                f"The tensor {name} in {entry.path} has shape {entry.shape}, but config.json "
                f"implies {shape}."
            )

    def refuse_leftovers(self) -> None:
        """Vision towers, tied heads and old buffers are all left over, and harmless."""

    def read(self, name: str, shape: tuple[int, ...]) -> Stored:
        self.require(name, shape)
        entry = self._entries[name]
        format, dtype = FLOAT_TYPES[entry.dtype]
        return Stored(format, map_bytes(entry.path, entry.start, entry.end, dtype).reshape(shape))

    def read_halves(self, name: str, shape: tuple[int, ...]) -> list[Stored]:
        return split_halves(self.read(name, shape))

    def quantised_types(self) -> list[str]:
        return []

    def digest(self) -> str:
        return digest_tensors(
            ((name, entry.dtype, entry.shape), entry.path, entry.start, entry.end)
            for name, entry in sorted(self._entries.items())
        )


def copy_tensors(path: Path) -> dict[str, Stored]:
    """Every tensor of one file, in memory of its own, so that the file may then be overwritten."""
    tensors = {}
    for name, entry in _read_header(path).items():
        format, dtype = _float_type(name, entry)
        try:
            with path.open("rb") as file:
                file.seek(entry.start)
                data = np.frombuffer(file.read(entry.end - entry.start), dtype)
            tensors[name] = Stored(format, data.reshape(entry.shape))
        except (OSError, ValueError) as error:
            raise ModelError(f"{path} changed while it was being read. Try again.") from error
    return tensors


def _float_type(name: str, entry: _Entry) -> tuple[FloatFormat, str]:
    where = f"The tensor {name} in {entry.path}"
    if entry.dtype not in FLOAT_TYPES:
        raise ModelError(f"{where} is {entry.dtype}. Use weights in {', '.join(FLOAT_TYPES)}.")
    format, dtype = FLOAT_TYPES[entry.dtype]
    if entry.end - entry.start != math.prod(entry.shape) * np.dtype(dtype).itemsize:
        raise ModelError(f"{where} does not fill its shape. Download the model again.")
    return format, dtype


def _read_entries(folder: Path) -> dict[str, _Entry]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return _read_header(folder / "model.safetensors")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(map(is_in_folder, files.values())):
        raise ModelError(f"{index} does not map tensors to files in its folder.")
    headers = {file: _read_header(folder / file) for file in sorted(set(files.values()))}
    return {name: headers[file][name] for name, file in files.items() if name in headers[file]}


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = file.read(length if length <= _MAX_HEADER_BYTES else 0)
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error.strerror}. Download the model again."
        ) from error
    try:
        entries = {
            name: _parse_entry(path, 8 + length, fields)
            for name, fields in json.loads(header).items()
            if name != "__metadata__"
        }
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ModelError(
            f"{path} is cut off, or is not a safetensors file. Download it again "
            "(in a git clone, with `git lfs pull`)."
        ) from error
    needed = max((entry.end for entry in entries.values()), default=0)
    if needed > size:
        raise ModelError(f"{path} is cut off: it has {size} of {needed} bytes. Download it again.")
    return entries


def _parse_entry(path: Path, data_start: int, fields: Any) -> _Entry:
    start, end = map(int, fields["data_offsets"])
    if not 0 <= start <= end:
        raise ValueError("offsets out of order")
    shape = tuple(map(int, fields["shape"]))
    return _Entry(path, str(fields["dtype"]), shape, data_start + start, data_start + end)
