"""A recording from any source, checked against the limits and read as mono sound at 16 kHz."""

import io
import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import numpy as np

from stretto.config import format_bytes
from stretto.errors import RequestError
from stretto.media.log_mel import RATE, Samples
from stretto.media.sound_decoders import Decoding, Piece, SoundError, decode
from stretto.media.sound_file import FORMATS, SoundBytes, recognise

MAX_BYTES = 4 * 2**30  # all that a WAV can hold
MAX_HOURS = 24
_RATES = range(4_000, 768_001)
_MOST_CHANNELS = 64  # of an array. More means that its axes are the other way round.
_LOUDEST = 1e9  # far beyond any real sample, and its power still fits float32
_LOUDEST_MEAN = 2  # single samples may pass 1, after a lossy codec or a mix
_PIECE_FRAMES = 2**16
_COPY_BYTES = 2**20


class Recording:
    """Takes a path, bytes, an open file or `(samples, rate)`, and reads no more than a header.

    An open file is read from where it stands, and is left open there.
    """

    def __init__(self, source: Any, field: str) -> None:
        self._field = field
        self._name = field
        self._source = source
        self._start = 0
        with self._refusing():
            if isinstance(source, str | os.PathLike):
                self._source = Path(source)
                self._name = f"{field} ({str(source)!r:.200})"
                if self._source.is_fifo():
                    with self._source.open("rb") as pipe:
                        self._source = self._spool(pipe)
            elif isinstance(source, bytes | bytearray | memoryview):
                self._source = io.BytesIO(source)
            elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
                if hasattr(source, "seekable") and source.seekable():
                    self._start = source.tell()
                else:
                    self._source = self._spool(source)
            elif not (isinstance(source, tuple) and len(source) == 2):
                raise SoundError(
                    "must be a path, bytes, a file opened for bytes or (samples, rate), but is "
                    f"{source!r:.80}."
                )
            with self._open() as decoding:
                self.duration_s = decoding.duration_s  # by the header, which may be wrong
                _check_duration(self.duration_s or 0)

    def samples(self) -> Generator[Samples, None, None]:
        """In pieces of a few seconds at most."""
        import soxr

        seconds = 0.0
        with self._refusing(), self._open() as decoding:
            for rate, pieces in groupby(decoding.pieces, lambda piece: piece.rate):
                _check_rate(rate)
                resampler = None if rate == RATE else soxr.ResampleStream(rate, RATE, 1)
                for piece in pieces:
                    seconds += len(piece.values) / rate
                    _check_duration(seconds)
                    mono = _mix_down(piece)
                    yield resampler.resample_chunk(mono) if resampler else mono
                if resampler:
                    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
            if not seconds:
                raise SoundError("holds no samples. Send a recording that is not empty.")

    @contextmanager
    def _open(self) -> Iterator[Decoding]:
        source = self._source
        if isinstance(source, tuple):
            yield _from_array(*source)
            return
        with ExitStack() as stack:
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            stack.callback(file.seek, self._start)
            nbytes = file.seek(0, io.SEEK_END) - self._start
            _check_bytes(nbytes)
            if nbytes <= 0:
                raise SoundError("is empty. Send a recording.")
            if not (layout := recognise(file, self._start)):
                raise SoundError(f"is not a sound file. Use one of {', '.join(FORMATS)}.")
            yield stack.enter_context(decode(SoundBytes(file, layout)))

    def _spool(self, pipe: IO[bytes]) -> IO[bytes]:
        """Decoders must seek. The file has no name, so it goes when this recording does."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        while data := pipe.read(_COPY_BYTES):
            _check_bytes(file.tell() + len(data))
            file.write(data)
        return file

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except SoundError as error:
            raise RequestError(f"{self._name} {error}", self._field) from error
        except (OSError, ValueError) as error:  # such as a closed file, or rows of unlike lengths
            cause = getattr(error, "strerror", None) or str(error).rstrip(".")
            raise RequestError(
                f"{self._name} cannot be read ({cause:.200}). Check it, and try again.", self._field
            ) from error


def _from_array(samples: Any, rate: Any) -> Decoding:
    values = np.asarray(samples)
    values = values[:, None] if values.ndim == 1 else values
    fits = values.ndim == 2 and 0 < values.shape[1] <= _MOST_CHANNELS
    if not fits or not (values.dtype.kind == "f" or values.dtype in ("u1", "i2", "i4")):
        raise SoundError(
            f"has samples of {values.dtype} in the shape {values.shape}. Give floats, int16 or "
            "int32, as [frames] or [frames, channels]."
        )
    _check_rate(rate)
    starts = range(0, len(values), _PIECE_FRAMES)
    pieces = (Piece(values[at : at + _PIECE_FRAMES], int(rate)) for at in starts)
    return Decoding(len(values) / rate, pieces)


def _mix_down(piece: Piece) -> Samples:
    values = piece.values
    if values.dtype.kind != "f":
        half = 2.0 ** (8 * values.itemsize - 1)
        values = values / half - (values.dtype.kind == "u")
    sizes = np.abs(values)
    if not (peak := float(sizes.max(initial=0))) < _LOUDEST:
        raise SoundError("holds samples that are NaN or infinite. Export it again.")
    if peak > _LOUDEST_MEAN and sizes.mean() > _LOUDEST_MEAN:
        raise SoundError(
            f"has floats up to {peak:.0f}, where 1 is the loudest. If they came from int16, divide "
            "them by 32768."
        )
    channels = values.T.astype(np.float32, order="C")
    mono: Samples = channels.mean(axis=0)
    return mono


def _check_bytes(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise SoundError(
            f"is larger than the limit of {format_bytes(MAX_BYTES)}. Compress it, or cut it into "
            "parts."
        )


def _check_rate(rate: object) -> None:
    if not (isinstance(rate, Integral) and int(rate) in _RATES):
        raise SoundError(
            f"has a rate of {rate!r:.40} samples a second. Use a whole number from "
            f"{_RATES[0]} to {_RATES[-1]}."
        )


def _check_duration(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise SoundError(f"is longer than the limit of {MAX_HOURS} hours. Cut it into parts.")
