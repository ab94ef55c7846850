"""Llama, which SmolLM and Mistral share, and the decoder that its close relatives configure."""

from dataclasses import dataclass, replace

import numpy as np

from stretto.backends.ops import Ops, T
from stretto.backends.state import Paged
from stretto.backends.weights import Rotary
from stretto.errors import ModelError
from stretto.models.model import Weights
from stretto.models.rope import Rope, read_rope
from stretto.models.settings import Settings


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool = False
    window: int | None = None


def read_llama(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    if (activation := settings.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"The model's activation {activation!r} is not implemented; silu is.")
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"The model's {heads} heads cannot share its {kv_heads} key-value heads.")
    head_dim = settings.count("head_dim", width // heads)
    return LlamaConfig(
        vocab_size=settings.count("vocab_size"),
        width=width,
        inner_width=settings.count("intermediate_size"),
        layers=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=read_rope(settings, head_dim, max_model_len),
        tied=settings.flag("tie_word_embeddings", False),
        qkv_bias=settings.flag("attention_bias", False),
        output_bias=settings.flag("attention_bias", False),
        mlp_bias=settings.flag("mlp_bias", False),
    )


def read_mistral(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    window = settings.count("sliding_window") if "sliding_window" in settings else None
    return replace(read_llama(settings, max_model_len), window=window)


class Attention:
    def __init__(self, c: LlamaConfig, weights: Weights, name: str, layer: int) -> None:
        self.layer = layer
        self.scale = c.head_dim**-0.5
        self.widths = [heads * c.head_dim for heads in (c.heads, c.kv_heads, c.kv_heads)]
        outputs = {f"{name}.{x}_proj": width for x, width in zip("qkv", self.widths, strict=True)}
        self.qkv = weights.linear(outputs, c.width, bias=c.qkv_bias)
        self.output = weights.linear(
            {f"{name}.o_proj": c.width}, self.widths[0], bias=c.output_bias
        )
        self.q_norm = weights.norm(f"{name}.q_norm", c.head_dim, c.norm_eps) if c.qk_norm else None
        self.k_norm = weights.norm(f"{name}.k_norm", c.head_dim, c.norm_eps) if c.qk_norm else None

    def __call__(self, ops: Ops[T], x: T, rotary: Rotary) -> T:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.widths)
        if self.q_norm and self.k_norm:
            q, k = ops.norm(q, self.q_norm), ops.norm(k, self.k_norm)
        q, k = ops.rope(q, rotary), ops.rope(k, rotary)
        return ops.linear(ops.attention(q, k, v, layer=self.layer, scale=self.scale), self.output)


class Layer:
    def __init__(self, c: LlamaConfig, weights: Weights, index: int) -> None:
        name = f"model.layers.{index}"
        self.attention_norm = weights.norm(f"{name}.input_layernorm", c.width, c.norm_eps)
        self.attention = Attention(c, weights, f"{name}.self_attn", index)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", c.width, c.norm_eps)
        gate, up, down = (f"{name}.mlp.{part}_proj" for part in ("gate", "up", "down"))
        self.mlp = weights.gated_mlp(gate, up, down, c.width, c.inner_width, bias=c.mlp_bias)

    def __call__(self, ops: Ops[T], x: T, rotary: Rotary) -> T:
        x = ops.add(x, self.attention(ops, ops.norm(x, self.attention_norm), rotary))
        return ops.add(x, ops.gated_mlp(ops.norm(x, self.mlp_norm), self.mlp))


class Llama:
    def __init__(self, c: LlamaConfig, weights: Weights) -> None:
        self.vocab_size = c.vocab_size
        self.width = c.width
        # Up to its window, a windowed model attends to everything.
        self.context_length = min(c.rope.context_length, c.window or c.rope.context_length)
        self.state = [Paged(c.kv_heads, c.head_dim)] * c.layers
        frequencies = weights.constant(c.rope.frequencies.astype(np.float32))
        self.rotary = Rotary(frequencies, c.rope.magnitude)
        self.layers = [Layer(c, weights, index) for index in range(c.layers)]
        self.norm = weights.norm("model.norm", c.width, c.norm_eps)
        self.embedding, self.output = weights.vocabulary(
            "model.embed_tokens", "lm_head", c.vocab_size, c.width, tied=c.tied
        )

    def decoder(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        for layer in self.layers:
            x = layer(ops, x, self.rotary)
        return x

    def head(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(ops.norm(hidden, self.norm), self.output)
