"""Reads the headers of safetensors files, which say where each tensor lies."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stretto.errors import ModelError
from stretto.loading.checkpoint import FLOAT_TYPES, map_bytes
from stretto.loading.folder import is_in_folder, read_json, read_optional_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# All but floats are read as their bits, unsigned.
_DTYPES = {name: dtype for name, (_, dtype) in FLOAT_TYPES.items()} | {"I32": "<u4"}
_DTYPES |= dict.fromkeys(("U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), "u1")


@dataclass(frozen=True)
class Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # from the start of the file
    end: int

    def require(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        """Of one of the types, and of one of the shapes if there are any."""
        where = f"The tensor {name} in {self.path}"
        if self.dtype not in dtypes:
            raise ModelError(f"{where} is {self.dtype}. Use weights in {', '.join(dtypes)}.")
        if self.end - self.start != math.prod(self.shape) * np.dtype(_DTYPES[self.dtype]).itemsize:
            raise ModelError(f"{where} does not fill its shape. Download the model again.")
        if shapes and self.shape not in shapes:
            implied = " or ".join(map(str, shapes))
            raise ModelError(f"{where} has shape {self.shape}, but config.json implies {implied}.")

    def map(self) -> NDArray[Any]:
        """Only after `require`."""
        return map_bytes(self.path, self.start, self.end, _DTYPES[self.dtype]).reshape(self.shape)


def read_weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_json(index).get("weight_map")
    if not (isinstance(files, dict) and files and all(map(_is_shard, files.values()))):
        raise ModelError(
            f"The weight_map in {index} does not name safetensors files in its folder: use another "
            "copy of the model."
        )
    return files


def _is_shard(name: Any) -> bool:
    return is_in_folder(name) and name.endswith(".safetensors")


def starting_files(folder: Path) -> tuple[str, str]:
    """The single file and the index that may hold the weights. One is empty if it may not."""
    config = folder / "config.json"
    name = read_optional_json(config).get("transformers_weights")
    if name is None:
        return WEIGHTS, INDEX
    if _is_shard(name):
        return name, ""
    if isinstance(name, str) and _is_shard(name.removesuffix(".index.json")):
        return "", name
    raise ModelError(
        f"In {config}, transformers_weights is {name!r:.80}: name a safetensors file or index in "
        "the model's folder, or remove it."
    )


def weight_files(folder: Path, offered: Collection[str] | None = None) -> list[str]:
    """`offered` are the files that can be had, if those are not only the ones in `folder`.

    Saving a model whole where it lay in shards can leave their index behind, with none of them.
    """
    single, index = starting_files(folder)
    if not (folder / index).is_file():
        return [single or index]
    shards = sorted(set(read_weight_map(folder / index).values()))
    if offered is None:
        offered = [name for name in (single, *shards) if (folder / name).is_file()]
    is_stale = single in offered and not any(name in offered for name in shards)
    return [single] if is_stale else shards


def read_entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of every shard. Where two have one, the index says whose counts."""
    headers = {file: read_header(folder / file) for file in weight_files(folder)}
    _, index = starting_files(folder)
    files = read_weight_map(folder / index) if len(headers) > 1 else {}
    entries = {name: entry for header in headers.values() for name, entry in header.items()}
    return entries | {n: headers[file][n] for n, file in files.items() if n in headers[file]}


def read_header(path: Path) -> dict[str, Entry]:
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
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(
            f"{path} is cut off, or is not a safetensors file. Download it again "
            "(in a git clone, with `git lfs pull`)."
        ) from error
    _check_places(path, entries, 8 + length, size)
    return entries


def _parse_entry(path: Path, data_start: int, fields: Any) -> Entry:
    (start, end), shape = fields["data_offsets"], tuple(fields["shape"])
    if not all(type(n) is int and n >= 0 for n in (start, end, *shape)) or start > end:
        raise ValueError("sizes must be whole numbers, and offsets in order")
    return Entry(path, str(fields["dtype"]), shape, data_start + start, data_start + end)


def _check_places(path: Path, entries: dict[str, Entry], data_start: int, size: int) -> None:
    """The format has no checksum, but its tensors must fill the file, each after the last."""
    end = data_start
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
        if entry.start != end:
            raise ModelError(
                f"{path} is damaged: the tensor {name!r:.80} starts at byte {entry.start}, where "
                f"{end} would fit. Download it again."
            )
        end = entry.end
    if end > size:
        raise ModelError(f"{path} is cut off: it has {size} of {end} bytes. Download it again.")
    if end < size:
        raise ModelError(
            f"{path} is damaged: it has {size - end} bytes after its last tensor. "
            "Download it again."
        )
