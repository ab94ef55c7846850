"""Moves a window along a recording, and gathers the transcript. Any engine can run its rounds."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from stretto.errors import RequestError
from stretto.front.rounds import Rounds
from stretto.front.speech.reader import Asking, Reader, Reading
from stretto.front.speech.stretches import TICK, Stretch, cut, leading_silence, shorter
from stretto.front.speech.structure import structured_text
from stretto.media.log_mel import HOP, RATE, Samples
from stretto.media.recording import Recording
from stretto.outputs import Transcription, TranscriptionSegment


class Passage(NamedTuple):
    """What one window added."""

    frame: int  # where the window began
    segments: list[TranscriptionSegment]
    text: str


class Transcriber:
    def __init__(self, reader: Reader, recording: Recording) -> None:
        self.recording = recording
        self.passages: list[Passage] = []  # it only grows, so another thread may follow it
        self._reader = reader
        self._language = reader.language
        self._position = 0  # in samples

    @property
    def done_s(self) -> float:
        return self._position / RATE

    def rounds(self) -> Rounds:
        """Holds one window of sound at a time. Making a round decodes, so it takes a while."""
        size = self._reader.dialect.positions * TICK
        held: Samples = np.empty(0, np.float32)
        with closing(self.recording.samples()) as pieces:
            while len(held := _fill(held, pieces, size + 1)):
                window, is_last = held[:size], len(held) <= size
                if used := leading_silence(window):
                    yield []
                elif self._reader.grammar:
                    used = yield from self._read_structured(window, is_last)
                else:
                    used = yield from self._read(window, is_last)
                held = held[used:]
                self._position += used

    def result(self) -> Transcription:
        return Transcription(
            text="".join(passage.text for passage in self.passages),
            language=self._language or "en",  # there was no speech to tell it from
            duration=self.done_s,
            segments=[segment for passage in self.passages for segment in passage.segments],
        )

    def _read(self, window: Samples, is_last: bool) -> Asking[int]:
        """Returns how many of the window's samples are done with."""
        reading = yield from self._reader.read(window, self._position, self._language)
        if reading is None:
            return len(window)
        token_ids, first_id = reading.token_ids, self._reader.dialect.rules.first_id
        if reading.is_cut_short and (part := shorter(token_ids, first_id, window)) is not None:
            return (yield from self._read(part, is_last=False))
        stretches, used = cut(
            token_ids, first_id, window, is_last=is_last, is_cut_short=reading.is_cut_short
        )
        texts = ((each, self._reader.dialect.text(each.token_ids).rstrip()) for each in stretches)
        segments = [self._segment(reading, stretch, text) for stretch, text in texts if text]
        text = "".join(segment.text for segment in segments)
        self._keep(reading, segments, text if self.passages else text.lstrip())
        return used

    def _read_structured(self, window: Samples, is_last: bool) -> Asking[int]:
        """The model sees no other window's text, so one grammar cannot span two."""
        if not is_last:
            raise RequestError(
                f"structured_outputs needs a recording of at most {len(window) / RATE:g} s after "
                "its first sound, and this one is longer. Cut it, or leave that out.",
                "structured_outputs",
            )
        if reading := (yield from self._reader.read(window, self._position, self._language)):
            if reading.is_cut_short:
                raise RequestError(
                    f"The transcript did not complete structured_outputs in "
                    f"{len(reading.token_ids)} tokens. Ask for a shorter text.",
                    "structured_outputs",
                )
            text = structured_text(self._reader.dialect.tokenizer, reading.token_ids)
            whole = Stretch(0, len(window), reading.token_ids)
            self._keep(reading, [self._segment(reading, whole, text)], text)
        return len(window)

    def _segment(self, reading: Reading, stretch: Stretch, text: str) -> TranscriptionSegment:
        return TranscriptionSegment(
            start=(self._position + stretch.start) / RATE,
            end=(self._position + stretch.end) / RATE,
            text=text,
            token_ids=stretch.token_ids,
            temperature=reading.temperature,
            avg_logprob=reading.avg_logprob,
            compression_ratio=reading.compression_ratio,
            no_speech_prob=reading.no_speech_prob,
        )

    def _keep(self, reading: Reading, segments: list[TranscriptionSegment], text: str) -> None:
        if segments:
            self.passages.append(Passage(self._position // HOP, segments, text))
            self._language = reading.language


def _fill(held: Samples, pieces: Iterator[Samples], size: int) -> Samples:
    parts, count = [held], len(held)
    while count < size and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        count += len(piece)
    return np.concatenate(parts)
