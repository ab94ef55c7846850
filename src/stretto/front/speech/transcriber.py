"""Moves a window along a recording, and gathers the transcript. Any engine can run its rounds."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from stretto.front.rounds import Rounds
from stretto.front.speech.reader import Reader, Reading
from stretto.front.speech.stretches import TICK, cut, leading_silence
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
                else:
                    reading = yield from self._reader.read(window, self._position, self._language)
                    used = self._keep(reading, window, is_last) if reading else len(window)
                held = held[used:]
                self._position += used

    def result(self) -> Transcription:
        return Transcription(
            text="".join(passage.text for passage in self.passages),
            language=self._language or "en",  # there was no speech to tell it from
            duration=self.done_s,
            segments=[segment for passage in self.passages for segment in passage.segments],
        )

    def _keep(self, reading: Reading, window: Samples, is_last: bool) -> int:
        """Returns how many of the window's samples are done with."""
        dialect = self._reader.dialect
        stretches, used = cut(reading.token_ids, dialect.rules.first_id, window, is_last)
        segments = [
            TranscriptionSegment(
                start=(self._position + start) / RATE,
                end=(self._position + end) / RATE,
                text=text,
                token_ids=token_ids,
                temperature=reading.temperature,
                avg_logprob=reading.avg_logprob,
                compression_ratio=reading.compression_ratio,
                no_speech_prob=reading.no_speech_prob,
            )
            for start, end, token_ids in stretches
            if (text := dialect.text(token_ids).rstrip())
        ]
        if segments:
            text = "".join(segment.text for segment in segments)
            text = text if self.passages else text.lstrip()
            self.passages.append(Passage(self._position // HOP, segments, text))
            self._language = reading.language
        return used


def _fill(held: Samples, pieces: Iterator[Samples], size: int) -> Samples:
    parts, count = [held], len(held)
    while count < size and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        count += len(piece)
    return np.concatenate(parts)
