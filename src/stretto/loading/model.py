"""Builds a model from its folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from stretto.backends.backend import Backend
from stretto.config import EngineConfig
from stretto.errors import ModelError
from stretto.loading.folder import read_json
from stretto.loading.safetensors import Checkpoint
from stretto.loading.weights import CheckpointWeights, ModulePlace
from stretto.models.model import Model
from stretto.models.registry import find_architecture
from stretto.models.settings import Settings


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    weight_bytes: int
    digest: str  # of its weights and of everything that decides how they are read
    adaptable: dict[str, ModulePlace]


def check_architecture(folder: Path) -> None:
    """Refuses, from `config.json` alone, a model that Stretto could not run."""
    settings = Settings(read_json(folder / "config.json"))
    find_architecture(settings)
    if "quantization_config" in settings:
        raise ModelError(
            "The model is stored already quantised, which is not supported; "
            "use its float weights with --quantize q8 or q4."
        )


def load_model(folder: Path, config: EngineConfig, backend: Backend) -> LoadedModel:
    check_architecture(folder)
    values = read_json(folder / "config.json")
    architecture = find_architecture(Settings(values))
    model_config = architecture.read_config(Settings(values), config.max_model_len)
    checkpoint = Checkpoint(folder)
    weights = CheckpointWeights(checkpoint, backend, config.quantize)
    model = architecture.build(model_config, weights)
    # The context length stands for the one choice that `max_model_len` makes: LongRoPE's factors.
    facts = [values, checkpoint.digest(), config.quantize, model.context_length]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    return LoadedModel(model, weights.nbytes, digest, weights.adaptable)
