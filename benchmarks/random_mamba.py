"""Writes a Mamba-2 checkpoint of any shape, with tied embeddings and bf16 weights from a seed."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

_WEIGHT_STD = 0.02


def write_random_mamba2(folder: Path, config: dict[str, Any], seed: int) -> None:
    """`config` is the content of `config.json`, and gives the shape."""
    generator = torch.Generator().manual_seed(seed)
    width, heads = config["hidden_size"], config["num_heads"]
    inner = config["expand"] * width
    convolved = inner + 2 * config["n_groups"] * config["state_size"]

    def normal(*shape: int) -> torch.Tensor:
        return torch.empty(shape).normal_(std=_WEIGHT_STD, generator=generator)

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.empty(shape).uniform_(low, high, generator=generator)

    weights = {
        "embeddings.weight": normal(config["vocab_size"], width),
        "norm_f.weight": torch.ones(width),
    }
    for index in range(config["num_hidden_layers"]):
        layer = {
            "norm.weight": torch.ones(width),
            "mixer.in_proj.weight": normal(inner + convolved + heads, width),
            "mixer.conv1d.weight": uniform(-0.5, 0.5, convolved, 1, config["conv_kernel"]),
            "mixer.conv1d.bias": normal(convolved),
            # Decays and steps in the ranges that training starts from, so the state stays bounded.
            "mixer.A_log": uniform(1, 16, heads).log(),
            "mixer.dt_bias": uniform(-7, -2, heads),
            "mixer.D": torch.ones(heads),
            "mixer.norm.weight": torch.ones(inner),
            "mixer.out_proj.weight": normal(width, inner),
        }
        weights |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    stored = {f"backbone.{name}": tensor.bfloat16() for name, tensor in weights.items()}
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
