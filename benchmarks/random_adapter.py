"""Writes a LoRA adapter for every projection of a Llama, in PEFT's format, from a seed."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.random_llama import llama_shapes

_B_STD = 0.05  # enough to change a trained model's answers, and too little to spoil them


def write_random_adapter(folder: Path, base_config: dict[str, Any], rank: int, seed: int) -> None:
    """`base_config` is the content of the base model's `config.json`. The weights are float32."""
    generator = torch.Generator().manual_seed(seed)
    projections = {name: shape for name, shape in llama_shapes(base_config) if "_proj" in name}
    weights = {}
    for name, (outputs, inputs) in projections.items():
        a = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
        b = torch.randn(outputs, rank, generator=generator) * _B_STD
        weights[f"base_model.model.model.{name}.lora_A.weight"] = a
        weights[f"base_model.model.model.{name}.lora_B.weight"] = b
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in projections}),
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
