"""BERT and XLM-RoBERTa."""

from typing import Any

from stretto.models.model import Model, Weights
from stretto.models.settings import Settings


def read_bert(settings: Settings, max_model_len: int | None) -> Any:
    raise NotImplementedError


def read_xlm_roberta(settings: Settings, max_model_len: int | None) -> Any:
    raise NotImplementedError


def Bert(config: Any, weights: Weights) -> Model:
    raise NotImplementedError
