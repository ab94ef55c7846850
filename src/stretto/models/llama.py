"""Llama, which SmolLM and Mistral share, and the decoder that its close relatives configure."""

from dataclasses import dataclass, replace

from stretto.backends.ops import Ops, T
from stretto.backends.weights import Activation, Rotary
from stretto.models.attention import Attention, AttentionConfig, read_attention, read_windows
from stretto.models.model import Model, Weights
from stretto.models.rope import Rope, read_rope
from stretto.models.settings import Settings


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    width: int
    inner_width: int
    windows: tuple[int | None, ...]  # one for each layer
    attention: AttentionConfig
    activation: Activation
    norm_eps: float
    rope: Rope
    tied: bool
    mlp_bias: bool

    @property
    def layer_weights(self) -> int:
        """In all of its layers: the multiplications that a token takes, less attention."""
        heads = 2 * (self.attention.heads + self.attention.kv_heads) * self.attention.head_dim
        return len(self.windows) * self.width * (heads + 3 * self.inner_width)


def text_settings(settings: Settings) -> Settings:
    """Those of the language model in a larger one, which has the last word on tying the head."""
    return settings.with_section("text_config", keeping="tie_word_embeddings")


def read_llama(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    attention = read_attention(settings)
    return LlamaConfig(
        vocab_size=settings.count("vocab_size"),
        width=attention.width,
        inner_width=settings.count("intermediate_size"),
        windows=(None,) * settings.count("num_hidden_layers"),
        attention=attention,
        activation=settings.activation("hidden_act", "silu"),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=read_rope(settings, attention.head_dim, max_model_len),
        tied=settings.flag("tie_word_embeddings", False),
        mlp_bias=settings.flag("mlp_bias", False),
    )


def read_mistral(settings: Settings, max_model_len: int | None) -> LlamaConfig:
    settings = settings.with_defaults(sliding_window=4096, num_key_value_heads=8)
    config = read_llama(settings, max_model_len)
    return replace(config, windows=read_windows(settings, [True] * len(config.windows)))


class Layer:
    def __init__(
        self, c: LlamaConfig, weights: Weights, name: str, index: int, rotary: Rotary
    ) -> None:
        self.attention_norm = weights.norm(f"{name}.input_layernorm", c.width, c.norm_eps)
        self.attention = Attention(c.attention, weights, f"{name}.self_attn", index, rotary)
        self.mlp_norm = weights.norm(f"{name}.post_attention_layernorm", c.width, c.norm_eps)
        *gate_up, down = (f"{name}.mlp.{part}_proj" for part in ("gate", "up", "down"))
        self.mlp = weights.gated_mlp(
            gate_up, down, c.width, c.inner_width, bias=c.mlp_bias, activation=c.activation
        )

    def __call__(self, ops: Ops[T], x: T) -> T:
        x = ops.add(x, self.attention(ops, ops.norm(x, self.attention_norm)))
        return ops.add(x, ops.gated_mlp(ops.norm(x, self.mlp_norm), self.mlp))


class Llama(Model):
    def __init__(self, c: LlamaConfig, weights: Weights, root: str = "model") -> None:
        self.vocab_size = c.vocab_size
        self.width = c.width
        self.context_length = c.rope.context_length
        self.state = [c.attention.state(window) for window in c.windows]
        self.embedding, self.output = weights.vocabulary(
            f"{root}.embed_tokens", "lm_head", c.vocab_size, c.width, tied=c.tied
        )
        rotary = c.rope.rotary(weights)
        self.layers = [
            Layer(c, weights, f"{root}.layers.{index}", index, rotary)
            for index in range(len(c.windows))
        ]
        self.norm = weights.norm(f"{root}.norm", c.width, c.norm_eps)

    def decoder(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            x = layer(ops, self.before_layer(ops, x, index))
        return x

    def before_layer(self, ops: Ops[T], x: T, layer: int) -> T:
        """Where a model with an encoder splices its results in."""
        return x

    def head(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(ops.norm(hidden, self.norm), self.output)
