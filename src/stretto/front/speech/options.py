"""What a user may ask of a transcription."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from stretto.errors import refusal
from stretto.front.intake import check_options
from stretto.params import SamplingParams, as_structure


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    language: str | None = None
    task: str = "transcribe"
    prompt: str | None = None
    temperature: float = 0.0
    seed: int | None = None
    structured_outputs: Any = None  # in any form that `SamplingParams` takes
    priority: int = 0
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name in ("language", "prompt"):
            if not isinstance(getattr(self, name), str | None):
                raise refusal(name, "be text", getattr(self, name))
        if self.task not in ("transcribe", "translate"):
            raise refusal("task", 'be "transcribe" or "translate"', self.task)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature <= 1):
            raise refusal("temperature", "be between 0 and 1", self.temperature)
        check_options(SamplingParams(seed=self.seed), self.priority, self.cache_salt)
        object.__setattr__(self, "structured_outputs", as_structure(self.structured_outputs))
