"""Writes the small random models as GGUF, with the gguf package's writer and its table of names.

The slow tests hold these conventions against llama.cpp's own converter.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from tests.support.models import FAMILIES, Recipe

_ALL_ATTENDING = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
# llama.cpp takes the width of a dense Granite's MLP from that of an expert.
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 100}
# The families, less what GGUF has no key for: Mistral's window, and Gemma's own scale and pattern.
GGUF_FAMILIES = {
    "llama": FAMILIES["llama"],
    "mistral": FAMILIES["mistral"].but(sliding_window=None),
    "qwen2": FAMILIES["qwen2"],
    "qwen3": FAMILIES["qwen3"],
    "gemma3": FAMILIES["gemma3"].but(
        num_hidden_layers=7,
        sliding_window_pattern=6,
        query_pre_attn_scalar=24,
        rope_local_base_freq=70.0,
    ),
    "mamba": FAMILIES["mamba"].but(intermediate_size=144),
    "mamba2": FAMILIES["mamba2"].but(intermediate_size=144),
    "granite": FAMILIES["granite"],
    "granite_dense": FAMILIES["granite"].but(**_DENSE),
    "granite_attending": FAMILIES["granite_dense"].but(**_ALL_ATTENDING, **_DENSE),
    "granite_attending_moe": FAMILIES["granite_dense"].but(**_ALL_ATTENDING, num_local_experts=5),
}
# Rows of whole blocks, for any type. Outputs still end inside a panel.
BLOCKED = Recipe(
    "llama",
    {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "head_dim": 32},
)

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "granitemoehybrid": "granitehybrid"}
_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    **dict.fromkeys(["state_size", "mamba_d_state"], "ssm.state_size"),
    **dict.fromkeys(["conv_kernel", "mamba_d_conv"], "ssm.conv_kernel"),
    **dict.fromkeys(["n_groups", "mamba_n_groups"], "ssm.group_count"),
    **dict.fromkeys(["time_step_rank", "num_heads", "mamba_n_heads"], "ssm.time_step_rank"),
    "rope_theta": "rope.freq_base",
}
_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}


@dataclass
class Contents:
    """What a file will hold. A tensor is an array of floats, or a type and its bytes."""

    metadata: dict[str, Any]
    tensors: dict[str, Any]

    def stored_as(self, choose: Callable[[str], str]) -> "Contents":
        """Gives each projection and table the type that `choose` picks by its name."""
        tensors = {
            name: _encode(values, Type[choose(name)]) if _is_matrix(name, values) else values
            for name, values in self.tensors.items()
        }
        return Contents(dict(self.metadata), tensors)

    def decoded(self) -> "Contents":
        tensors = {
            name: gguf.dequantize(t[1], t[0]) if isinstance(t, tuple) else t.astype(np.float32)
            for name, t in self.tensors.items()
        }
        return Contents(dict(self.metadata), tensors)

    def write(self, path: Path, **options: Any) -> Path:
        """Returns the first part, if `options` has the writer split the file."""
        writer = start_writer(path, self.metadata, **options)
        for name, tensor in self.tensors.items():
            kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def start_writer(path: Path, metadata: dict[str, Any], **options: Any) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "", **options)
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    return writer


def like_q4_k_m(name: str, layers: int = 2) -> str:
    """llama-quantize gives six bits to the head, and to V and down in about half of the layers."""
    if name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, eighth = int(name.split(".")[1]), layers // 8
        if not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2:
            return "Q6_K"
    return "Q6_K" if name == "output.weight" else "Q4_K"


def random_blocks(kind: Type, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """For types that only llama.cpp can make: random bytes, kept if they decode to fit weights."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(256, size=(8192, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        distance = np.abs(np.log(np.sqrt(np.mean(values**2, axis=1) * shape[-1])))
    best = blocks[np.argsort(np.nan_to_num(distance, nan=np.inf))[:32]]
    picks = rng.integers(len(best), size=(*shape[:-1], shape[-1] // weights))
    return best[picks].reshape(*shape[:-1], -1)


def contents_of(folder: Path) -> Contents:
    """Of a float32 model that `build_model` made."""
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    if architecture == "granitehybrid" and all(_attending(config)):
        architecture = "granitemoe" if config["num_local_experts"] else "granite"
    keys = {f"{architecture}.{key}": value for key, value in _keys(config).items()}
    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        values = _converted(name, values, architecture, config)
        tensors |= _renamed(name, values, names, config)
    return Contents({"general.architecture": architecture} | keys, tensors)


def _attending(config: dict[str, Any]) -> list[bool]:
    return [kind in ("attention", "full_attention") for kind in config["layer_types"]]


def _keys(config: dict[str, Any]) -> dict[str, Any]:
    ropes = config.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    values = config | rope
    keys = {key: values[name] for name, key in _KEYS.items() if values.get(name) is not None}
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {key: rope[name] for name, key in _SCALING_KEYS.items() if name in rope}
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = 2 * config["hidden_size"]
    if config["model_type"] == "granitemoehybrid":
        keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
        keys["attention.head_count_kv"] = [
            config["num_key_value_heads"] * attends for attends in _attending(config)
        ]
    return keys


def _converted(name: str, values: np.ndarray, architecture: str, config: dict) -> np.ndarray:
    if architecture.startswith(("llama", "granite")) and ("q_proj" in name or "k_proj" in name):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        first, second = np.split(np.arange(len(values)).reshape(heads, -1), 2, axis=1)
        return values[np.stack([first, second], axis=-1).flatten()]
    if architecture == "gemma3" and name.endswith("norm.weight"):
        return values + 1
    if name.endswith("conv1d.weight"):
        return values[:, 0]
    if name.endswith(("mixer.norm.weight", "mamba.norm.weight")):
        return values.reshape(config.get("n_groups") or config["mamba_n_groups"], -1)
    if name.endswith((".A_log", ".D")) and architecture != "mamba":
        values = values[:, None]
    return -np.exp(values) if name.endswith(".A_log") else values


def _renamed(name: str, values: np.ndarray, names: gguf.TensorNameMap, config: dict) -> dict:
    if name.endswith(("input_linear.weight", "output_linear.weight")):
        shared = "_shexp" if config["num_local_experts"] else ""
        layer, suffix = name.split(".")[2], shared if "shared_mlp" in name else "_exps"
        parts = ["gate", "up"] if "input_linear" in name else ["down"]
        pieces = zip(parts, np.split(values, len(parts), axis=-2), strict=True)
        return {f"blk.{layer}.ffn_{part}{suffix}.weight": piece for part, piece in pieces}
    name = name.replace(".dt_bias", ".dt_proj.bias")
    return {names.get_name(name, try_suffixes=(".weight", ".bias")): values}


def _is_matrix(name: str, values: np.ndarray) -> bool:
    small = ("norm", "conv1d", "gate_inp", "ssm_dt", "ssm_x")
    return name.endswith(".weight") and values.ndim > 1 and not any(s in name for s in small)


def _encode(values: np.ndarray, kind: Type) -> Any:
    if kind in (Type.F32, Type.F16):
        return values.astype(np.float32 if kind == Type.F32 else np.float16)
    try:
        return kind, gguf.quantize(values, kind)
    except NotImplementedError:
        return kind, random_blocks(kind, values.shape, seed=int(abs(values.flat[0]) * 1e6))
