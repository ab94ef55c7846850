"""The causal self-attention layer that most families share."""

from dataclasses import dataclass

from stretto.backends.ops import Ops, T
from stretto.backends.state import Paged
from stretto.backends.weights import Norm, Rotary
from stretto.errors import ModelError
from stretto.models.model import Weights
from stretto.models.settings import Settings


@dataclass(frozen=True)
class AttentionConfig:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool
    output_bias: bool
    norm_eps: float | None = None  # if each q and k head is normalised
    norm_offset: float = 0

    def state(self, window: int | None = None) -> Paged:
        return Paged(self.kv_heads, self.head_dim, window)


def read_attention(settings: Settings) -> AttentionConfig:
    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"The model's {heads} heads cannot share its {kv_heads} key-value heads.")
    head_dim = settings.count("head_dim", width // heads)
    bias = settings.flag("attention_bias", False)
    return AttentionConfig(width, heads, kv_heads, head_dim, head_dim**-0.5, bias, bias)


def read_windows(settings: Settings, windowed: list[bool]) -> tuple[int | None, ...]:
    """Each layer's window. `windowed` says which have one, unless `layer_types` does."""
    if "layer_types" in settings:
        kinds = settings.choices(
            "layer_types", len(windowed), "sliding_attention", "full_attention"
        )
        windowed = [kind == "sliding_attention" for kind in kinds]
    window = settings.count("sliding_window") if "sliding_window" in settings else None
    return tuple(window if has_one else None for has_one in windowed)


class Attention:
    def __init__(
        self, c: AttentionConfig, weights: Weights, name: str, layer: int, rotary: Rotary | None
    ) -> None:
        self.layer = layer
        self.scale = c.scale
        self.rotary = rotary
        self.widths = [heads * c.head_dim for heads in (c.heads, c.kv_heads, c.kv_heads)]
        outputs = {f"{name}.{x}_proj": width for x, width in zip("qkv", self.widths, strict=True)}
        self.qkv = weights.linear(outputs, c.width, bias=c.qkv_bias)
        self.output = weights.linear(
            {f"{name}.o_proj": c.width}, self.widths[0], bias=c.output_bias
        )
        self.norms: list[Norm] = []
        if c.norm_eps is not None:
            self.norms = [
                weights.norm(f"{name}.{x}_norm", c.head_dim, c.norm_eps, offset=c.norm_offset)
                for x in "qk"
            ]

    def __call__(self, ops: Ops[T], x: T) -> T:
        q, k, v = ops.split(ops.linear(x, self.qkv), self.widths)
        if self.norms:
            q, k = ops.norm(q, self.norms[0]), ops.norm(k, self.norms[1])
        if self.rotary:
            q, k = ops.rope(q, self.rotary), ops.rope(k, self.rotary)
        return ops.linear(ops.attention(q, k, v, layer=self.layer, scale=self.scale), self.output)
