"""Writes a Llama checkpoint of any shape, with tied embeddings and bf16 weights from a seed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

_WEIGHT_STD = 0.02


def write_random_llama(folder: Path, config: dict[str, Any], seed: int) -> None:
    """`config` is the content of `config.json`, and gives the shape."""
    generator = torch.Generator().manual_seed(seed)

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:  # a norm's gains
            return torch.ones(shape)
        return torch.empty(shape).normal_(std=_WEIGHT_STD, generator=generator)

    weights = {
        f"model.{name}.weight": draw(shape).bfloat16() for name, shape in llama_shapes(config)
    }
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def llama_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each module's name, with the shape of its weight."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "embed_tokens", (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            yield f"layers.{index}.{name}", shape
    yield "norm", (width,)
