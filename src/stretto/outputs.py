"""What a request gets back, under vLLM's names."""

import enum
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

_Pooled = TypeVar("_Pooled")

FinishReason = Literal["stop", "length", "abort", "error"]


class RequestStatus(enum.StrEnum):
    """Where a request is in its life."""

    QUEUED = "queued"
    PREFILL = "prefill"
    DECODE = "decode"
    PAUSED = "paused"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's log-probability under the raw logits. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True, slots=True)
class RequestMetrics:
    """A request's times and counts so far. A time is `None` until its event has happened."""

    queue_ms: float | None  # from arrival to its first step
    prefill_ms: float | None  # from its first step to its first token
    ttft_ms: float | None  # from arrival to its first token
    decode_ms: float | None  # from its first token to its latest
    itl_avg_ms: float | None  # the mean gap between a choice's tokens
    e2e_ms: float  # from arrival to this output
    input_tokens: int
    prefill_tokens: int  # actually computed, again after a pause if they were evicted
    cached_tokens: int  # of the prompt, found in the prefix cache at its first step
    output_tokens: int
    pauses: int


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One choice of a request. `logprobs` has an entry for each token, keyed by token id."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop string or stop token; None for an end token
    multimodal_output: dict[str, Any] = field(default_factory=dict)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """The state of one request, or with `RequestOutputKind.DELTA` what is new in it."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    status: RequestStatus
    metrics: RequestMetrics
    num_cached_tokens: int
    seed: int
    error: str | None = None  # why it failed
    encoder_prompt_token_ids: list[int] | None = None
    kv_transfer_params: dict[str, Any] | None = None
    multimodal_output: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, slots=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, slots=True)
class PoolingRequestOutput(Generic[_Pooled]):
    """One text's embedding, or one document's score."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: _Pooled
    metrics: RequestMetrics


@dataclass(frozen=True, slots=True)
class TranscriptionSegment:
    """A stretch of speech. Times are seconds from the start of the recording."""

    start: float
    end: float
    text: str
    token_ids: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True, slots=True)
class Transcription:
    text: str
    language: str  # a code, such as "en"
    duration: float  # seconds
    segments: list[TranscriptionSegment]
