"""Where llama.cpp's converter puts each of transformers' tensors, and how it changes them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stretto.backends.weights import Stored
from stretto.models.settings import Settings

Undo = Callable[[Stored, Settings], Stored]


@dataclass(frozen=True)
class Place:
    """A name is a tensor's, or a module's, which then stands for its `.weight` and its `.bias`.

    `{}` is the layer. Of several places for one name, the first that the file has is used.
    """

    name: str
    stored_name: str
    undo: Undo | None = None  # raises `ValueError` for values that the converter cannot have made
    second_half: str | None = None  # if the converter cut it in two
    axis: int = -2  # along which it was cut
    any_shape: bool = False


def _unpair(tensor: Stored, settings: Settings) -> Stored:
    """llama.cpp rotates neighbours, so each head's two halves were interleaved.

    Blocks lie within rows, so quantised rows move like any others.
    """
    data = tensor.data
    pairs = data.reshape(-1, settings.count("head_dim") // 2, 2, *data.shape[1:])
    return Stored(tensor.format, pairs.swapaxes(1, 2).reshape(data.shape))


def _less_one(tensor: Stored, settings: Settings) -> Stored:
    return Stored("f32", tensor.to_float32() - 1)


def _log_of_negative(tensor: Stored, settings: Settings) -> Stored:
    values = tensor.to_float32()
    if not (values <= 0).all():
        raise ValueError("holds rates of decay that are not negative")
    with np.errstate(divide="ignore"):
        return Stored("f32", np.log(-values))


def under(root: str, places: tuple[Place, ...]) -> tuple[Place, ...]:
    """A language model's places, when it is a part of a larger model."""
    return tuple(replace(p, name=re.sub(r"^model(?=\.)", root, p.name)) for p in places)


def _within(prefix: str, *places: Place, stored: str = "blk.{}") -> tuple[Place, ...]:
    return tuple(
        replace(
            place,
            name=f"{prefix}.{place.name}",
            stored_name=f"{stored}.{place.stored_name}",
            second_half=place.second_half and f"{stored}.{place.second_half}",
        )
        for place in places
    )


def _decoder(
    *layer: Place, norms: Undo | None = None, pairs: Undo | None = None
) -> tuple[Place, ...]:
    return (
        Place("model.embed_tokens", "token_embd"),
        Place("model.norm", "output_norm", norms),
        Place("lm_head", "output"),
        *_within(
            "model.layers.{}",
            Place("input_layernorm", "attn_norm", norms),
            Place("self_attn.q_proj", "attn_q", pairs),
            Place("self_attn.k_proj", "attn_k", pairs),
            Place("self_attn.v_proj", "attn_v"),
            Place("self_attn.o_proj", "attn_output"),
            Place("self_attn.q_norm", "attn_q_norm", norms),
            Place("self_attn.k_norm", "attn_k_norm", norms),
            *layer,
        ),
    )


_MLP_NORM = Place("post_attention_layernorm", "ffn_norm")
_MLP = tuple(Place(f"mlp.{part}_proj", f"ffn_{part}") for part in ("gate", "up", "down"))
_MIXER = (
    Place("in_proj", "ssm_in"),
    Place("conv1d", "ssm_conv1d"),
    Place("x_proj", "ssm_x"),
    Place("dt_proj", "ssm_dt"),
    Place("dt_bias", "ssm_dt.bias"),
    Place("A_log", "ssm_a", _log_of_negative),
    Place("D", "ssm_d"),
    Place("norm", "ssm_norm", any_shape=True),  # it has a row for each group
    Place("out_proj", "ssm_out"),
)

LLAMA = _decoder(_MLP_NORM, *_MLP, pairs=_unpair)
QWEN = _decoder(_MLP_NORM, *_MLP)
GEMMA3 = _decoder(
    Place("post_attention_layernorm", "post_attention_norm", _less_one),
    Place("pre_feedforward_layernorm", "ffn_norm", _less_one),
    Place("post_feedforward_layernorm", "post_ffw_norm", _less_one),
    *_MLP,
    norms=_less_one,
)
MAMBA = (
    Place("backbone.embeddings", "token_embd"),
    Place("backbone.norm_f", "output_norm"),
    Place("lm_head", "output"),
    *_within("backbone.layers.{}", Place("norm", "attn_norm")),
    *_within("backbone.layers.{}.mixer", *_MIXER),
)
GRANITE = (
    *_decoder(
        _MLP_NORM,
        Place("shared_mlp.input_linear", "ffn_gate_shexp", second_half="ffn_up_shexp"),
        Place("shared_mlp.input_linear", "ffn_gate", second_half="ffn_up"),
        Place("shared_mlp.output_linear", "ffn_down_shexp"),
        Place("shared_mlp.output_linear", "ffn_down"),
        Place("block_sparse_moe.router.layer", "ffn_gate_inp"),
        Place("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
        Place("block_sparse_moe.input_linear", "ffn_gate_exps", second_half="ffn_up_exps"),
        Place("block_sparse_moe.output_linear", "ffn_down_exps"),
        pairs=_unpair,
    ),
    *_within("model.layers.{}.mamba", *_MIXER),
)


def _siglip(root: str) -> tuple[Place, ...]:
    return (
        Place(f"{root}.embeddings.patch_embedding", "v.patch_embd"),
        Place(f"{root}.embeddings.position_embedding", "v.position_embd"),
        Place(f"{root}.post_layernorm", "v.post_ln"),
        *_within(
            f"{root}.encoder.layers.{{}}",
            *(Place(f"layer_norm{n}", f"ln{n}") for n in "12"),
            *(Place(f"self_attn.{x}_proj", f"attn_{x}") for x in ("q", "k", "v", "out")),
            Place("mlp.fc1", "ffn_up"),
            Place("mlp.fc2", "ffn_down"),
            stored="v.blk.{}",
        ),
    )


IDEFICS3_TOWER = (
    *_siglip("model.vision_model"),
    Place("model.connector.modality_projection.proj", "mm.model.fc"),
)
GEMMA3_TOWER = (
    *_siglip("model.vision_tower"),
    Place("model.multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", _less_one),
    Place("model.multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight"),
)
QWEN3_VL_TOWER = (
    Place(
        "model.visual.patch_embed.proj.weight",
        "v.patch_embd.weight",
        second_half="v.patch_embd.weight.1",
        axis=-3,
    ),
    Place("model.visual.patch_embed.proj.bias", "v.patch_embd.bias"),
    Place("model.visual.pos_embed", "v.position_embd"),
    Place("model.visual.merger.norm", "v.post_ln"),
    Place("model.visual.merger.linear_fc1", "mm.0"),
    Place("model.visual.merger.linear_fc2", "mm.2"),
    *_within(
        "model.visual.blocks.{}",
        *(Place(f"norm{n}", f"ln{n}") for n in "12"),
        Place("attn.qkv", "attn_qkv"),
        Place("attn.proj", "attn_out"),
        Place("mlp.linear_fc1", "ffn_up"),
        Place("mlp.linear_fc2", "ffn_down"),
        stored="v.blk.{}",
    ),
    *_within(
        "model.visual.deepstack_merger_list.{}",
        Place("norm", "norm"),
        *(Place(f"linear_fc{n}", f"fc{n}") for n in "12"),
        stored="v.merger.{}",
    ),
)
