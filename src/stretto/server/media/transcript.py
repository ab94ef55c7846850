"""A transcript in each of OpenAI's formats, and as its stream of events."""

import math
from typing import Any, Literal

from stretto.front.speech.languages import LANGUAGES
from stretto.front.speech.subtitles import srt, vtt
from stretto.front.speech.transcriber import Transcriber
from stretto.outputs import TranscriptionSegment
from stretto.server.sending.errors import HTTPError
from stretto.server.sending.events import DONE, KEEP_ALIVE, event

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]


class TranscriptReply:
    heartbeat = KEEP_ALIVE

    def __init__(self, transcriber: Transcriber, task: str, format: Format) -> None:
        self._transcriber = transcriber
        self._task = task
        self._format = format
        self._sent = 0  # passages

    def whole(self) -> dict[str, Any] | str:
        result = self._transcriber.result()
        usage = {"type": "duration", "seconds": math.ceil(result.duration)}
        match self._format:
            case "json":
                return {"text": result.text, "usage": usage}
            case "text":
                return result.text + "\n"
            case "srt":
                return srt(result.segments)
            case "vtt":
                return vtt(result.segments)
        placed = ((p.frame, segment) for p in self._transcriber.passages for segment in p.segments)
        return {
            "task": self._task,
            "language": LANGUAGES["en" if self._task == "translate" else result.language],
            "duration": result.duration,
            "text": result.text,
            "segments": [_segment(index, *each) for index, each in enumerate(placed)],
            "usage": usage,
        }

    def events(self) -> bytes:
        """Text is sent a window at a time, since until then a fallback may replace it."""
        passages = self._transcriber.passages[self._sent :]
        self._sent += len(passages)
        return b"".join(event({"type": "transcript.text.delta", "delta": p.text}) for p in passages)

    def ending(self) -> bytes:
        text = self._transcriber.result().text
        return event({"type": "transcript.text.done", "text": text}) + DONE

    def failure(self, error: HTTPError) -> bytes:
        return self.events() + event(error.body()) + DONE


def _segment(index: int, frame: int, segment: TranscriptionSegment) -> dict[str, Any]:
    return {
        "id": index,
        "seek": frame,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }
