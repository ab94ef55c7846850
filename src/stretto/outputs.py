"""What a request gets back, under vLLM's names.

Fields are given by keyword, so that their order is no promise.
"""

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

if TYPE_CHECKING:
    from PIL.Image import Image

_Field = TypeVar("_Field")
_Pooled = TypeVar("_Pooled")

FinishReason = Literal["stop", "length", "tool_calls", "abort", "error"]
FinalOutputType = Literal["text", "image", "audio", "latents"]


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


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestMetrics:
    """A request's times and counts so far. A time is `None` until its event has happened."""

    queue_ms: float | None = None  # from arrival to its first step
    prefill_ms: float | None = None  # from its first step to its first token
    ttft_ms: float | None = None  # from arrival to its first token
    decode_ms: float | None = None  # from its first token to its latest
    itl_avg_ms: float | None = None  # the mean gap between a choice's tokens
    e2e_ms: float  # from arrival to this output
    input_tokens: int = 0
    prefill_tokens: int = 0  # actually computed, again after a pause if they were evicted
    cached_tokens: int = 0  # of the prompt, found in the prefix cache at its first step
    output_tokens: int = 0
    pauses: int = 0
    draft_tokens: int = 0  # guessed by speculation, and checked
    accepted_tokens: int = 0  # those of them that were right


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """With `RequestOutputKind.DELTA`, `arguments` is what is new, and the rest is repeated."""

    index: int  # among its choice's calls
    id: str
    name: str
    arguments: str  # JSON, or a custom tool's text
    type: Literal["function", "custom"] = "function"


@dataclass(frozen=True, slots=True, kw_only=True)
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
    reasoning: str | None = None  # a chat's thinking, which is not in `text`
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(frozen=True, slots=True, kw_only=True)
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
    kv_transfer_params: dict[str, Any] | None = field(default=None, repr=False)  # megabytes
    multimodal_output: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, repr=False)
class OmniRequestOutput:
    """What a final stage of a pipeline made for one request, or a streamed piece of that."""

    request_id: str = ""
    finished: bool = True
    stage_id: str | int | None = None  # a pipeline gives the stage's name
    final_output_type: FinalOutputType = "text"
    request_output: RequestOutput | list[RequestOutput] | None = None
    images: "list[Image]" = field(default_factory=list)
    prompt: str | None = None
    latents: Any = None
    metrics: dict[str, Any] = field(default_factory=dict)
    _multimodal_output: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_pipeline(
        cls,
        stage_id: str | int,
        final_output_type: FinalOutputType,
        request_output: RequestOutput | list[RequestOutput],
    ) -> Self:
        first = next(iter(_listed(request_output)), None)
        request_id = getattr(first, "request_id", "")
        return cls(request_id, True, stage_id, final_output_type, request_output)

    @classmethod
    def from_diffusion(
        cls,
        request_id: str,
        images: "list[Image]",
        prompt: str | None = None,
        metrics: dict[str, Any] | None = None,
        latents: Any = None,
        multimodal_output: dict[str, Any] | None = None,
        final_output_type: FinalOutputType = "image",
    ) -> Self:
        return cls(
            request_id,
            final_output_type=final_output_type,
            images=images,
            prompt=prompt,
            latents=latents,
            metrics=metrics or {},
            _multimodal_output=multimodal_output or {},
        )

    @property
    def multimodal_output(self) -> dict[str, Any]:
        holders = (*self.outputs, *_listed(self.request_output))
        found = (getattr(holder, "multimodal_output", None) for holder in holders)
        return next(filter(None, found), self._multimodal_output)

    @property
    def outputs(self) -> list[CompletionOutput]:
        """With several inner outputs, these are all of theirs, and the rest are the first one's."""
        inner = _listed(self.request_output)
        return [completion for each in inner for completion in getattr(each, "outputs", ())]

    @property
    def prompt_token_ids(self) -> list[int] | None:
        return self._inner("prompt_token_ids")

    @property
    def encoder_prompt_token_ids(self) -> list[int] | None:
        return self._inner("encoder_prompt_token_ids")

    @property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        return self._inner("prompt_logprobs")

    @property
    def num_cached_tokens(self) -> int | None:
        return self._inner("num_cached_tokens")

    @property
    def kv_transfer_params(self) -> dict[str, Any] | None:
        return self._inner("kv_transfer_params")

    @property
    def num_images(self) -> int:
        return len(self.images)

    @property
    def is_diffusion_output(self) -> bool:
        return bool(self.images) or self.final_output_type == "image"

    @property
    def is_pipeline_output(self) -> bool:
        return self.stage_id is not None and self.request_output is not None

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        names = ["request_id", "finished", "final_output_type"]
        if self.is_diffusion_output:
            names += ["num_images", "prompt", "metrics"]
        if self.is_pipeline_output:
            names.append("stage_id")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        names = ("request_id", "finished", "stage_id", "final_output_type", "request_output")
        parts = [f"{name}={getattr(self, name)!r}" for name in names]
        latents = getattr(self.latents, "shape", self.latents)
        return (
            f"OmniRequestOutput({', '.join(parts)}, images=[{self.num_images} images], "
            f"prompt={self.prompt!r}, latents={latents!r}, metrics={self.metrics!r})"
        )

    def _inner(self, name: str) -> _Field | None:
        return getattr(next(iter(_listed(self.request_output)), None), name, None)


def _listed(given: RequestOutput | list[RequestOutput] | None) -> list[RequestOutput]:
    if given is None:
        return []
    return given if isinstance(given, list) else [given]


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, slots=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRequestOutput(Generic[_Pooled]):
    """One text's embedding, or one document's score."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: _Pooled
    metrics: RequestMetrics


@dataclass(frozen=True, slots=True, kw_only=True)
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


@dataclass(frozen=True, slots=True, kw_only=True)
class Transcription:
    text: str
    language: str  # a code, such as "en"
    duration: float  # seconds
    segments: list[TranscriptionSegment]
