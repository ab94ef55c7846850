"""Whisper."""

from typing import Any

from stretto.models.model import Model, Weights
from stretto.models.settings import Settings


def read_whisper(settings: Settings, max_model_len: int | None) -> Any:
    raise NotImplementedError


def Whisper(config: Any, weights: Weights) -> Model:
    raise NotImplementedError
