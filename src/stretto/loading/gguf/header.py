"""Parses one GGUF file's header, and checks that every tensor lies whole and alone in the file.

The `gguf` package's reader makes an array of each token, which takes seconds, and checks little.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stretto.errors import ModelError
from stretto.loading.gguf.types import DROPPED_TYPES, TensorType, find_type

_VERSIONS = (2, 3)
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Far beyond any real file. They bound the time and memory that a damaged count can cost.
_MOST_HEADER_BYTES = 2**27
_MOST_ENTRIES = 2**16
_MOST_STRINGS = 2**22
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in weights, in numpy's order, which is the reverse of the file's
    start: int  # from the start of the file

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) // self.type.block_weights * self.type.block_bytes


@dataclass(frozen=True)
class _Strings:
    """An array of strings as the file has it, each after its length."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def decode(self) -> list[str]:
        data, unpack, strings, end = self.data, _LENGTH.unpack_from, [], 0
        while end < len(data):
            start = end + 8
            end = start + unpack(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


class Metadata(Mapping[str, Any]):
    """Arrays of numbers are numpy's. Arrays of strings are lists, decoded when first asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self._values[key], _Strings):
            self._values[key] = value.decode()
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def count_strings(self, key: str) -> int:
        """Without decoding them. Zero if the key has no array of strings."""
        value = self._values.get(key)
        return len(value) if isinstance(value, _Strings | list) else 0


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[TensorInfo]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_signature(path, file.read(24))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
                return _Parser(path, memory).header()
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}): check the path.") from error


def _check_signature(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is only a Git LFS pointer: fetch the file with `git lfs pull`.")
    if not b"GGUF".startswith(start[:4]):
        raise ModelError(f"{path} is not a GGUF file: it starts with {start[:4]!r}. Use another.")
    if len(start) < 24:
        raise ModelError(f"{path} is cut off: it has {len(start)} bytes. Download it again.")
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise ModelError(f"{path} is big-endian, which is not supported: use a little-endian copy.")
    if (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        raise ModelError(
            f"{path} is in version {version} of GGUF, and only 2 and 3 are supported: "
            "convert the model again."
        )


class _Parser:
    def __init__(self, path: Path, memory: mmap.mmap) -> None:
        self._path = path
        self._memory = memory
        self._at = 8
        self._subject = "its header"  # what is being read, for an error to name

    def header(self) -> Header:
        tensor_count = self._count("tensors", _MOST_ENTRIES)
        values: dict[str, Any] = {}
        for index in range(self._count("keys", _MOST_ENTRIES)):
            self._subject = f"key number {index + 1}"
            key = self._string()
            self._subject = f"the key {key!r:.80}"
            if key in values:
                raise self._damaged("appears twice")
            values[key] = self._value(self._number("I"))

        self._subject, alignment = "general.alignment", values.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"is {alignment!r:.40}, which is not a power of two")
        tensors = [self._tensor(index, alignment) for index in range(tensor_count)]
        data_start = self._at + -self._at % alignment
        tensors = [replace(tensor, start=data_start + tensor.start) for tensor in tensors]
        self._check_places(tensors)
        return Header(Metadata(values), tensors)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            return self._array()
        value = self._number(self._scalar_code(kind))
        # The shortest decimal that rounds to it: 0.7, as its author wrote, and not 0.699999988.
        return float(str(np.float32(value))) if _SCALARS[kind] == "f" else value

    def _array(self) -> Any:
        kind = self._number("I")
        if kind != _STRING:
            dtype = np.dtype("<" + self._scalar_code(kind))
            return np.frombuffer(self._take(self._number("Q") * dtype.itemsize), dtype)
        count = self._count("strings", _MOST_STRINGS)
        memory, unpack, end = self._memory, _LENGTH.unpack_from, self._at
        try:
            for _ in range(count):
                end += 8 + unpack(memory, end)[0]
        except (struct.error, OverflowError):
            end += 8  # past the end of the file, which `_take` reports
        return _Strings(self._take(end - self._at), count)

    def _tensor(self, index: int, alignment: int) -> TensorInfo:
        self._subject = f"tensor number {index + 1}"
        name = self._string()
        self._subject = f"the tensor {name!r:.80}"
        dimensions = self._number("I")
        if dimensions > _MOST_DIMENSIONS:
            raise self._damaged(f"has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)])) or (1,)
        if not all(shape):
            raise self._damaged(f"has the empty shape {shape}")
        number, offset = self._number("I"), self._number("Q")
        if dropped := DROPPED_TYPES.get(number):
            raise ModelError(
                f"In {self._path}, {self._subject} is {dropped}, which GGUF has dropped: use the "
                "model's file of another type, such as Q4_0."
            )
        if (kind := find_type(number)) is None:
            raise ModelError(
                f"In {self._path}, {self._subject} has the unknown type {number}: upgrade the "
                "gguf package, or use a file of another type, such as Q4_K_M."
            )
        if shape[-1] % kind.block_weights:
            raise self._damaged(
                f"has rows of {shape[-1]}, but {kind.name} has blocks of {kind.block_weights}"
            )
        if offset % alignment:
            raise self._damaged(f"starts at {offset}, which is not a multiple of {alignment}")
        return TensorInfo(self._path, name, kind, shape, offset)

    def _check_places(self, tensors: list[TensorInfo]) -> None:
        previous = None
        for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.end)):
            self._subject = f"the tensor {tensor.name!r:.80}"
            if tensor.end > len(self._memory):
                raise self._cut_off(tensor.end)
            if previous and tensor.start < previous.end:
                raise self._damaged(f"overlaps {previous.name!r:.80}")
            previous = tensor

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._damaged(f"has values of the unknown type {kind}")
        return _SCALARS[kind]

    def _count(self, things: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            raise self._damaged(f"claims {count} {things}")
        return count

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._memory):
            raise self._cut_off(self._at)
        if self._at > _MOST_HEADER_BYTES:
            raise self._damaged(f"would make the header {self._at} bytes long")
        return self._memory[start : self._at]

    def _cut_off(self, needed: int) -> ModelError:
        return ModelError(
            f"{self._path} is cut off or damaged: it has {len(self._memory)} bytes, and "
            f"{self._subject} needs {needed}. Download it again."
        )

    def _damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {self._subject} {fault}. Download it again.")
