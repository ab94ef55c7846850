"""What OpenAI's chat and completion replies share: the envelope, the events and the usage."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from stretto.engine.request import AdapterSource
from stretto.front.async_engine import AsyncEngine
from stretto.front.submission import Submission
from stretto.outputs import RequestMetrics
from stretto.server.reading.fields import GenerationBody
from stretto.server.sending.errors import HTTPError
from stretto.server.sending.events import DONE, KEEP_ALIVE, event, json_line


def usage(counts: Sequence[RequestMetrics]) -> dict[str, Any]:
    prompt_tokens = sum(count.input_tokens for count in counts)
    completion_tokens = sum(count.output_tokens for count in counts)
    drafts = sum(count.draft_tokens for count in counts)
    guesses = {"draft_tokens": drafts, "accepted_tokens": sum(c.accepted_tokens for c in counts)}
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in counts)},
        **({"completion_tokens_details": guesses} if drafts else {}),
    }


def _fingerprint(engine: AsyncEngine, adapter: AdapterSource | None) -> str:
    intake = engine.intake
    parts = (intake.info.system_fingerprint, intake.codec.digest, adapter and adapter.digest)
    return "fp_" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class OpenAIReply(ABC):
    """A route says what its choices look like, and this does the rest."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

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
            events += b"%b%b]}\n\n" % (self._event_start, json_line(choice))
        return events

    def ending(self) -> bytes:
        if not self._include_usage:
            return DONE
        return b'%b],"usage":%b}\n\n%b' % (self._event_start, json_line(self._usage()), DONE)

    def failure(self, error: HTTPError) -> bytes:
        return event(error.body()) + DONE

    def _usage(self) -> dict[str, Any]:
        return usage([request.record.metrics() for request in self.requests])
