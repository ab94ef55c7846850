"""Small random models, built and run by transformers, to hold Stretto's against."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.unscheduled import prompt_logits
from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource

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


_T5 = {"d_model": 72, "d_ff": 100, "d_kv": 10, "num_heads": 5, "num_layers": 3}
_T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0, "relative_attention_max_distance": 50}
_GRANITE = {"mamba_n_heads": 9, "mamba_d_state": 10, "mamba_chunk_size": 32}
_GRANITE |= {"shared_intermediate_size": 44, "embedding_multiplier": 3.0, "logits_scaling": 0.8}
_GRANITE |= {"residual_multiplier": 0.7, "attention_multiplier": 0.2}
_NO_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
_QWEN3_5 = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 40}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_QWEN3_5 |= {"linear_key_head_dim": 11, "linear_value_head_dim": 37}
_QWEN3_5["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0}
_QWEN3_5["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [4, 3, 3]}
_FROM_ONE = {"A_log": 0.01, "_norm.weight": 0.2, "layernorm.weight": 0.2}  # it adds 1 to norms
_GEMMA4 = {"head_dim": 24, "global_head_dim": 40, "sliding_window": 21}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCAB_SIZE, "final_logit_softcapping": 9.0}
_GEMMA4_GAINS = {"embed_tokens.weight": 0.8, "q_norm.weight": 0.4}  # it does not scale its scores
_KINDS = ["sliding_attention", "full_attention"]


@dataclass(frozen=True)
class Recipe:
    """A transformers model type, and where its config differs from the common sizes."""

    model_type: str
    settings: dict[str, Any] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)  # for parameters whose names end so

    def but(self, **settings: Any) -> "Recipe":
        return Recipe(self.model_type, self.settings | settings, self.gains)


# A new family needs only a row here to be held to transformers, and to the exactness suite.
FAMILIES = {
    "llama": Recipe("llama"),
    "mistral": Recipe("mistral", {"head_dim": 32, "sliding_window": 37}),
    "qwen2": Recipe("qwen2", {"tie_word_embeddings": True}),
    "qwen3": Recipe("qwen3", {"head_dim": 40, "num_key_value_heads": 3}),
    "gemma3": Recipe(
        "gemma3_text",
        {
            "num_hidden_layers": 3,
            "head_dim": 24,
            "sliding_window": 21,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 50,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
        {"embed_tokens.weight": 0.5},
    ),
    "mamba": Recipe("mamba", {"state_size": 7}),
    "mamba2": Recipe(
        "mamba2",
        {"state_size": 9, "num_heads": 12, "head_dim": 12, "n_groups": 2, "chunk_size": 32},
    ),
    "granite": Recipe(
        "granitemoehybrid",
        _GRANITE
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
        | {"num_local_experts": 5},
    ),
    "granite_dense": Recipe(
        "granitemoehybrid",
        _GRANITE
        | {"layer_types": ["attention", "mamba"], "position_embedding_type": "rope"}
        | {"num_local_experts": 0},
    ),
    "qwen3_moe": Recipe("qwen3_moe", _EXPERTS | {"head_dim": 20, "norm_topk_prob": True}),
    "qwen3_5": Recipe("qwen3_5_text", _QWEN3_5, _FROM_ONE),
    "qwen3_5_moe": Recipe(
        "qwen3_5_moe_text",
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 20, "linear_num_value_heads": 2},
        _FROM_ONE,
    ),
    "gemma4": Recipe(
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_KINDS * 2]}
        | {
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 10,
        },
        _GEMMA4_GAINS,
    ),
    "gemma4_moe": Recipe(
        "gemma4_text",
        _GEMMA4
        | {"layer_types": _KINDS, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 28},
        _GEMMA4_GAINS,
    ),
    "gpt_oss": Recipe(
        "gpt_oss",
        {"head_dim": 20, "sliding_window": 19, "num_local_experts": 5, "num_experts_per_tok": 2}
        | {"intermediate_size": 36, "max_position_embeddings": 131_072},
        # So that some gates and ups pass their limits, and the sinks take a fair share.
        {"gate_up_proj": 2, "down_proj": 0.1, "sinks": 3},
    ),
    "lfm2": Recipe(
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 20},
        {"conv.in_proj.weight": 0.6},
    ),
    "smollm3": Recipe("smollm3", _NO_IDS | {"no_rope_layer_interval": 2}),
    "phi3": Recipe("phi3", _NO_IDS | {"partial_rotary_factor": 0.5, "sliding_window": 45}),
    "gpt2": Recipe("gpt2", _NO_IDS),
    # T5 leaves the scaling of its scores, and of a tied table, to its weights.
    "t5": Recipe("t5", _T5, {".q.weight": 0.25, "shared.weight": 7}),
    "flan_t5": Recipe(
        "t5",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        {".q.weight": 0.25, "shared.weight": 7},
    ),
}


def randomise(module, seed: int = 0):
    """Draws every parameter anew: fresh ones give flat logits, which hide mistakes."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") else 1))
    return randomise_buffers(module, generator)


def randomise_buffers(module, generator):
    """Gemma 4 keeps some trained values as buffers."""
    import torch

    means = {"layer_scalar": 1, "std_scale": 1, "std_bias": 0, "_min": -2, "_max": 2}
    for name, buffer in module.named_buffers():
        for mean in (mean for end, mean in means.items() if name.endswith(end)):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.2 + mean)
    return module


def build_model(folder: Path, recipe: Recipe, dtype: str = "float32", seed: int = 0) -> Path:
    import torch
    from transformers import AutoConfig

    sizes = {"vocab_size": VOCAB_SIZE} if recipe.model_type == "t5" else _SIZES
    # A copy, because transformers writes into the nested settings that it is given.
    settings = json.loads(json.dumps(sizes | recipe.settings))
    config = AutoConfig.for_model(recipe.model_type, **settings)
    model = _auto_class(config.is_encoder_decoder).from_config(config)
    if settings.get("tie_word_embeddings") is False:  # transformers ties every new T5
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    randomise(model, seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= next((g for end, g in recipe.gains.items() if name.endswith(end)), 1)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def _auto_class(encodes: bool):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM if encodes else AutoModelForCausalLM


def has_encoder(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and json.loads(config.read_text()).get("is_encoder_decoder", False)


def encoder_input(folder: Path, count: int = 83, seed: int = 9) -> list[int]:
    """Empty for a model with no encoder."""
    return random_tokens(count, seed) if has_encoder(folder) else []


def edit_config(folder: Path, *dropped: str, **changes: Any) -> None:
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(kept | changes))


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(VOCAB_SIZE, size=count).tolist()


def reference_model(folder: Path):
    import torch
    import transformers

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def reference_logits(
    folder: Path, token_ids: list[int], adapter: AdapterSource | None = None
) -> np.ndarray:
    """By transformers and peft, in float32. An encoder reads `encoder_input(folder)`."""
    import torch

    model, inputs = reference_model(folder), {"input_ids": token_ids}
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter.folder)
    if has_encoder(folder):
        inputs = {"input_ids": encoder_input(folder), "decoder_input_ids": token_ids}
    with torch.inference_mode():
        tensors = {name: torch.tensor([ids]) for name, ids in inputs.items()}
        return model(**tensors, use_cache=False).logits[0].numpy()


def stretto_logits(
    folder: Path, token_ids: list[int], adapter: AdapterSource | None = None, **options: Any
) -> np.ndarray:
    options = {"kv_cache_dtype": "f32", "threads": 1, "cache_memory": "8MiB"} | options
    config = EngineConfig(str(folder), **options)
    return prompt_logits(config, token_ids, encoder_input(folder), adapter)[0]
