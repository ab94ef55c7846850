"""What OpenAI's chat and completion replies share: the envelope, the events and the usage."""

import hashlib
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from stretto.engine.request import AdapterSource
from stretto.front.async_engine import AsyncEngine
from stretto.front.submission import Submission
from stretto.outputs import FinishReason
from stretto.server.generation.params import GenerationBody
from stretto.server.generation.usage import reasoning_tokens, usage
from stretto.server.sending.errors import HTTPError
from stretto.server.sending.events import DONE, KEEP_ALIVE, event, json_line


def finish_fields(reason: FinishReason | None, stop_reason: int | str | None) -> dict[str, Any]:
    """OpenAI has no word for a cancelled answer, and typed clients refuse any but its own.

    They take `length` for an answer that is not whole, so only `stop_reason` says the rest.
    """
    if reason is None:
        return {"finish_reason": None}
    if reason == "abort":
        return {"finish_reason": "length", "stop_reason": reason}
    return {"finish_reason": reason, "stop_reason": stop_reason}


def _fingerprint(engine: AsyncEngine, adapter: AdapterSource | None) -> str:
    intake = engine.intake
    parts = (intake.info.system_fingerprint, intake.codec.digest, adapter and adapter.digest)
    return "fp_" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class OpenAIReply(ABC):
    """A route says what its choices look like, and this does the rest."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    HAS_NULL_USAGE: ClassVar[bool]  # in each chunk before the one that `include_usage` adds

    heartbeat = KEEP_ALIVE

    def __init__(
        self, engine: AsyncEngine, submission: Submission, model_name: str, body: GenerationBody
    ) -> None:
        self.requests = submission.requests
        self.tokenizer = engine.intake.codec.tokenizer
        self._include_usage = body.stream_options.include_usage
        self._envelope = {
            "id": submission.client_id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": _fingerprint(engine, self.requests[0].record.request.adapter),
            "seed": self.requests[0].record.seed,
        }
        # Encoded once and left open, so that a token costs only its own choice.
        self._event_start = b"data: " + json_line(self._envelope)[:-1] + b',"choices":['
        is_null = self._include_usage and self.HAS_NULL_USAGE
        self._event_end = b'],"usage":null}\n\n' if is_null else b"]}\n\n"

    @abstractmethod
    def new_choices(self) -> list[dict[str, Any]]:
        """One choice for each chunk that is now due."""

    @abstractmethod
    def whole_choices(self) -> list[dict[str, Any]]:
        """Every choice of the finished answer."""

    def whole(self) -> dict[str, Any]:
        return self._envelope | {"choices": self.whole_choices(), "usage": self._usage()}

    def events(self) -> bytes:
        events = b""
        for choice in self.new_choices():
            events += b"%b%b%b" % (self._event_start, json_line(choice), self._event_end)
        return events

    def ending(self) -> bytes:
        if not self._include_usage:
            return DONE
        return b'%b],"usage":%b}\n\n%b' % (self._event_start, json_line(self._usage()), DONE)

    def failure(self, error: HTTPError) -> bytes:
        return event(error.body()) + DONE

    def _usage(self) -> dict[str, Any]:
        counts = usage([request.record.metrics() for request in self.requests])
        thought = sum(map(reasoning_tokens, self.requests))
        return counts | {"completion_tokens_details": {"reasoning_tokens": thought}}
