"""Builds a model from its files."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from stretto.backends.backend import Backend
from stretto.config import EngineConfig
from stretto.errors import ModelError
from stretto.loading.source import open_source
from stretto.loading.weights import CheckpointWeights, ModulePlace
from stretto.models.model import Model
from stretto.models.registry import Architecture, find_architecture
from stretto.models.settings import Settings


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    weight_bytes: int
    digest: str  # of its weights and of everything that decides how they are read
    adaptable: dict[str, ModulePlace]


def check_architecture(path: Path) -> None:
    """Refuses, without reading a weight, a model that Stretto could not run."""
    _architecture(open_source(path).settings())


def _architecture(settings: Settings) -> Architecture:
    architecture = find_architecture(settings)
    if "quantization_config" in settings:
        raise ModelError(
            "The model is stored already quantised, which is not supported; "
            "use its float weights with --quantize q8 or q4."
        )
    return architecture


def load_model(path: Path, config: EngineConfig, backend: Backend) -> LoadedModel:
    source = open_source(path)
    settings = source.settings()
    architecture = _architecture(settings)
    model_config = architecture.read_config(settings, config.max_model_len)
    checkpoint = source.checkpoint()
    weights = CheckpointWeights(checkpoint, backend, config.quantize)
    model = architecture.build(model_config, weights)
    # The context length stands for the one choice that `max_model_len` makes: LongRoPE's factors.
    facts = [settings.given, checkpoint.digest(), config.quantize, model.context_length]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return LoadedModel(model, weights.nbytes, digest, weights.adaptable)
