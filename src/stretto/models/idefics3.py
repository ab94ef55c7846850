"""SmolVLM and Idefics3."""

from typing import Any

from stretto.models.model import Model, Weights
from stretto.models.settings import Settings


def read_idefics3(settings: Settings, max_model_len: int | None) -> Any:
    raise NotImplementedError


def Idefics3(config: Any, weights: Weights) -> Model:
    raise NotImplementedError
