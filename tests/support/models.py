"""Small random models, built and run by transformers, to hold Stretto's against."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stretto.config import EngineConfig
from stretto.stages.inspect import prompt_logits

VOCAB_SIZE = 203
# No size is a multiple of the vector width, so every kernel's tail is run.
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


@dataclass(frozen=True)
class Recipe:
    """A transformers model type, and where its config differs from the common sizes."""

    model_type: str
    settings: dict[str, Any] = field(default_factory=dict)


# A new family needs only a row here to be held to transformers, and to the exactness suite.
FAMILIES = {
    "llama": Recipe("llama"),
    "mistral": Recipe("mistral", {"head_dim": 32, "sliding_window": 400}),
    "qwen2": Recipe("qwen2", {"tie_word_embeddings": True}),
    "qwen3": Recipe("qwen3", {"head_dim": 40, "num_key_value_heads": 3}),
}


def build_model(folder: Path, recipe: Recipe, dtype: str = "float32", seed: int = 0) -> Path:
    """Randomises every parameter: fresh ones give flat logits, which hide mistakes."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    # A copy, because transformers writes into the nested settings that it is given.
    settings = json.loads(json.dumps(_SIZES | recipe.settings))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(recipe.model_type, **settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") else 1))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def edit_config(folder: Path, *dropped: str, **changes: Any) -> None:
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(kept | changes))


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(VOCAB_SIZE, size=count).tolist()


def reference_logits(folder: Path, token_ids: list[int]) -> np.ndarray:
    """By transformers, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([token_ids])).logits[0].numpy()


def stretto_logits(folder: Path, token_ids: list[int], **options: Any) -> np.ndarray:
    options = {"kv_cache_dtype": "f32", "threads": 1, "cache_memory": "8MiB"} | options
    return prompt_logits(EngineConfig(str(folder), **options), token_ids)[0]
