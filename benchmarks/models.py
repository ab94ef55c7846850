"""Provides the two models that are measured: a small real one, and a larger random one."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import cached

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT_FILES = (
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SHAPE_1B = {
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
_SEED_1B = 0


@dataclass(frozen=True)
class Model:
    title: str
    source: str  # what a user would give to `stretto serve`
    folder: Path  # its name changes whenever the weights do
    trained: bool  # False if its text is noise


def smollm2() -> Model:
    """Shows overheads and attention."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", *_TEXT_FILES]
    folder = Path(snapshot_download(_SMOLLM2, allow_patterns=files))
    return Model("SmolLM2-135M-Instruct", _SMOLLM2, folder, trained=True)


def shape_1b() -> Model:
    """Shows the matrix kernels and memory: a Llama of 1B random weights, SmolLM2's tokenizer."""
    folder = cached(f"models/llama-1b-seed{_SEED_1B}", _write_1b)
    return Model("The 1B shape", str(folder), folder, trained=False)


MODELS: dict[str, Callable[[], Model]] = {"smollm2": smollm2, "1b": shape_1b}


def _write_1b(folder: Path) -> None:
    from benchmarks.random_llama import write_random_llama  # imports torch, which is slow

    donor = smollm2().folder
    config = json.loads((donor / "config.json").read_text()) | _SHAPE_1B
    write_random_llama(folder, config, _SEED_1B)
    for name in _TEXT_FILES:
        shutil.copyfile(donor / name, folder / name)
