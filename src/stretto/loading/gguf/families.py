"""The architectures that Stretto runs from GGUF, by the name in `general.architecture`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stretto.errors import ModelError
from stretto.loading.gguf import implied, tensors
from stretto.loading.gguf.file import GGUFFile
from stretto.models.settings import Settings


@dataclass(frozen=True)
class Family:
    architecture: str  # as transformers names it
    keys: Mapping[str, str]  # from config.json's to the file's, less the family's name
    places: tuple[tensors.Place, ...]
    # Each gives further settings, from the file and the settings so far.
    rules: tuple[Callable[[GGUFFile, Settings], dict[str, Any]], ...]
    refused: Mapping[str, Any] = field(default_factory=dict)  # keys, unless they have this value


_COMMON = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_DECODER = _COMMON | {
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rotary_dim": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    # `implied.rope` gathers these.
    "scaling_type": "rope.scaling.type",
    "scaling_factor": "rope.scaling.factor",
    "older_scaling_factor": "rope.scale_linear",
    "scaling_magnitude": "rope.scaling.attn_factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_GEMMA3 = _DECODER | {
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "rope_local_base_freq": "rope.freq_base_swa",
}
_QWEN3_VL = _DECODER | {
    "mrope_sections": "rope.dimension_sections",
    "deepstack_layers": "n_deepstack_layers",
}
_MAMBA = _COMMON | {
    "intermediate_size": "ssm.inner_size",
    "state_size": "ssm.state_size",
    "conv_kernel": "ssm.conv_kernel",
}
_MAMBA1 = _MAMBA | {"time_step_rank": "ssm.time_step_rank"}
_MAMBA2 = _MAMBA | {"num_heads": "ssm.time_step_rank", "n_groups": "ssm.group_count"}
_GRANITE = _DECODER | {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "rotates": "rope.scaling.finetuned",
    "mamba_inner_size": "ssm.inner_size",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
}

_ATTENDS = (implied.attention, implied.rope)
_PLAIN = {"attention.causal": True, "rope.scaling.yarn_log_multiplier": 0}
_DENSE = _PLAIN | {"expert_count": 0}
_UNCAPPED = _DENSE | {"final_logit_softcapping": 0, "attn_logit_softcapping": 0}
_granite = Family(
    "GraniteMoeHybridForCausalLM", _GRANITE, tensors.GRANITE, (*_ATTENDS, implied.granite), _PLAIN
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _DECODER, tensors.LLAMA, _ATTENDS, _DENSE),
    "qwen2": Family("Qwen2ForCausalLM", _DECODER, tensors.QWEN, _ATTENDS, _DENSE),
    "qwen3": Family("Qwen3ForCausalLM", _DECODER, tensors.QWEN, _ATTENDS, _DENSE),
    # Without its projector: text has the same place on every axis.
    "qwen3vl": Family(
        "Qwen3ForCausalLM", _QWEN3_VL, tensors.QWEN, (*_ATTENDS, implied.qwen3_vl), _DENSE
    ),
    "gemma3": Family(
        "Gemma3ForCausalLM", _GEMMA3, tensors.GEMMA3, (*_ATTENDS, implied.gemma3), _UNCAPPED
    ),
    "mamba": Family(
        "MambaForCausalLM", _MAMBA1, tensors.MAMBA, (implied.mamba,), {"ssm.dt_b_c_rms": False}
    ),
    "mamba2": Family("Mamba2ForCausalLM", _MAMBA2, tensors.MAMBA, (implied.mamba,)),
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite,
}


def find_family(model: object, name: object) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(
            f"{model} has the architecture {name!r:.60}, which is not supported from GGUF; "
            f"use a model that is one of {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]
