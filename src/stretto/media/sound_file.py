"""Tells a sound file's format by its content, and mends what recorders leave out of a header."""

import io
import re
import struct
from dataclasses import dataclass
from typing import IO, Any

_SIGNATURES = {
    "WAV": rb"(RIFF|RIFX|RF64)....WAVE",
    "AIFF": rb"FORM....AIF[FC]",
    "FLAC": rb"fLaC",
    "Ogg": rb"OggS",
    "M4A": rb"....(ftyp|moov|mdat|wide)",
    "WebM": rb"\x1a\x45\xdf\xa3",
    "AAC": rb"\xff[\xf0\xf1\xf8\xf9]",
    "MP3": rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd]..",
}
FORMATS = tuple(_SIGNATURES)
_HEAD_BYTES = 8192
_ID3_BYTES = 10  # of a tag's header, and of its footer if it has one
_MOST_TAGS = 8
_MP3_RATES = (44100, 48000, 32000)  # in MPEG-1. Later versions halve them once or twice.


@dataclass(frozen=True)
class Layout:
    """What a decoder should read: `head`, and then the file from `rest`."""

    format: str
    head: bytes
    rest: int
    is_endless: bool = False  # its head claims more than there is, to be read to the end


def recognise(file: IO[bytes], start: int) -> Layout | None:
    for _ in range(_MOST_TAGS):
        file.seek(start)
        head = file.read(_HEAD_BYTES)
        if not (head.startswith(b"ID3") and len(head) >= _ID3_BYTES):
            break
        length = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
        start += length + _ID3_BYTES * (2 if head[5] & 0x10 else 1)
    rest = start + len(head)
    if not (format := _format(head)):
        head = head.lstrip(b"\0")  # taggers leave these before an MP3's first frame
        format = _format(head)
    if format == "WAV":
        head = _with_open_length(head)
    elif format == "MP3" and _is_layer_3(head) and not _is_counted(head, file, rest - len(head)):
        return Layout(format, _endless_frame(head) + head, rest, is_endless=True)
    return Layout(format, head, rest) if format else None


def _format(head: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head, re.S)), None)


def _is_layer_3(head: bytes) -> bool:
    return head[1] >> 1 & 3 == 1 and head[2] >> 2 & 3 < len(_MP3_RATES)


def _xing_place(head: bytes) -> int:
    """After the frame's header and its side information."""
    is_mpeg1, is_mono = head[1] >> 3 & 3 == 3, head[3] >> 6 == 3
    return 4 + ((32, 17) if is_mpeg1 else (17, 9))[is_mono]


def _is_counted(head: bytes, file: IO[bytes], start: int) -> bool:
    """Whether an MP3's first frame counts the others, as it does not if streamed or joined."""
    at = _xing_place(head)
    name, flags, _, nbytes = struct.unpack_from(">4sIII", head.ljust(at + 16), at)
    if name not in (b"Xing", b"Info") or flags & 3 != 3:
        return False
    file.seek(start + nbytes)
    after = re.sub(rb"(?s)^TAG.{125}", b"", file.read(256))
    return not after.startswith(b"ID3") and _format(after) != "MP3"


def _endless_frame(head: bytes) -> bytes:
    """A first frame with a vast count. Without one, libsndfile stops at a guess from a bit rate."""
    version, rate_index = head[1] >> 3 & 3, head[2] >> 2 & 3
    rate = _MP3_RATES[rate_index] >> (2, 0, 1, 0)[version]
    # The ninth bit rate, with no checksum and no padding.
    header = bytes([0xFF, head[1] | 1, 9 << 4 | rate_index << 2, head[3]])
    length = (144 * 128_000 if version == 3 else 72 * 80_000) // rate
    count = struct.pack(">4sII", b"Xing", 1, 2**30)
    return (header.ljust(_xing_place(head), b"\0") + count).ljust(length, b"\0")


def _with_open_length(head: bytes) -> bytes:
    """A WAV that was written to a pipe may claim no samples. Then they run to the file's end."""
    at = 12
    while at + 8 <= len(head):
        name, size = struct.unpack_from("<4sI", head, at)
        if name == b"data":
            return head if size else head[: at + 4] + b"\xff" * 4 + head[at + 8 :]
        at += 8 + size + size % 2
    return head


class SoundBytes(io.RawIOBase):
    """A file as its layout says to read it. It has its own position, and no name to go by."""

    def __init__(self, file: IO[bytes], layout: Layout) -> None:
        self._shift = layout.rest - len(layout.head)
        self.size = file.seek(0, io.SEEK_END) - self._shift
        self.layout = layout
        self.reached_end = False  # by its latest read
        self._file = file
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self.size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self.layout.head[self._at : self._at + len(buffer)]
        if len(data) < len(buffer) and self._at < self.size:
            self._file.seek(self._shift + self._at + len(data))
            data += self._file.read(len(buffer) - len(data))
        buffer[: len(data)] = data
        self._at += len(data)
        self.reached_end = self._at >= self.size
        return len(data)
