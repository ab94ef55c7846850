"""Qwen3-VL."""

from typing import Any

from stretto.models.model import Model, Weights
from stretto.models.settings import Settings


def read_qwen3_vl(settings: Settings, max_model_len: int | None) -> Any:
    raise NotImplementedError


def Qwen3VL(config: Any, weights: Weights) -> Model:
    raise NotImplementedError
