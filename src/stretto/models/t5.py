"""T5 and Flan-T5: an encoder and a decoder, with a learned bias in place of positions."""

import math
from dataclasses import dataclass

import numpy as np

from stretto.backends.ops import Ops, T
from stretto.backends.state import Cross, Paged
from stretto.backends.weights import MLP, Activation, DistanceBias, GatedMLP, Linear, Matrix, Norm
from stretto.errors import ModelError
from stretto.models.encoder import Encoder, EncoderInput, EncoderPass, Encoding, Feed
from stretto.models.model import Model, Weights
from stretto.models.settings import Settings

_DEFAULT_CONTEXT = 2048  # nothing in the model limits it, so `max_model_len` may raise it


@dataclass(frozen=True)
class T5Config:
    vocab_size: int
    width: int
    inner_width: int
    heads: int
    head_dim: int
    encoder_layers: int
    decoder_layers: int
    buckets: int
    max_distance: int
    norm_eps: float
    gated: bool
    activation: Activation
    scales_output: bool
    start_id: int
    context_length: int


def read_t5(settings: Settings, max_model_len: int | None) -> T5Config:
    kind = settings.text("feed_forward_proj", "relu")
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    layers = settings.count("num_layers")
    config = T5Config(
        vocab_size=settings.count("vocab_size"),
        width=settings.count("d_model"),
        inner_width=settings.count("d_ff"),
        heads=settings.count("num_heads"),
        head_dim=settings.count("d_kv"),
        encoder_layers=layers,
        decoder_layers=settings.count("num_decoder_layers", layers),
        buckets=settings.count("relative_attention_num_buckets", 32),
        max_distance=settings.count("relative_attention_max_distance", 128),
        norm_eps=settings.number("layer_norm_epsilon", 1e-6),
        gated=kind.startswith("gated-"),
        activation=settings.activation("dense_act_fn", name),
        scales_output=settings.flag(
            "scale_decoder_outputs", settings.flag("tie_word_embeddings", True)
        ),
        start_id=int(settings.number("decoder_start_token_id", settings.number("pad_token_id", 0))),
        context_length=max_model_len or _DEFAULT_CONTEXT,
    )
    if not 2 <= config.buckets // 2 < config.max_distance:
        raise ModelError(
            f"The model's {config.buckets} position buckets cannot span {config.max_distance}."
        )
    if config.start_id >= config.vocab_size:
        raise ModelError(f"The model's start token {config.start_id} is not in its vocabulary.")
    return config


def _distance_bias(c: T5Config, weights: Weights, stack: str) -> DistanceBias:
    """Near distances have a bucket each, and far ones share by their logarithm, in float32."""
    distances = np.arange(-c.max_distance, c.max_distance + 1)
    if stack == "encoder":
        count, sizes = c.buckets // 2, np.abs(distances)
        first = np.where(distances > 0, count, 0)
    else:
        count, sizes, first = c.buckets, np.maximum(-distances, 0), np.zeros_like(distances)
    near = count // 2
    logs = np.log(np.maximum(sizes, near).astype(np.float32) / near, dtype=np.float64).astype(
        np.float32
    )
    far = near + (logs / math.log(c.max_distance / near) * (count - near)).astype(np.int64)
    buckets = first + np.where(sizes < near, sizes, np.minimum(far, count - 1))
    name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    table = weights.tensor(name, c.buckets, c.heads)[buckets].T
    return DistanceBias(weights.constant(table), c.max_distance)


class Projections:
    """What an attention block holds. Its inputs are projected by the groups of letters given."""

    def __init__(self, c: T5Config, weights: Weights, name: str, kind: str, *groups: str) -> None:
        self.inner = c.heads * c.head_dim
        self.norm: Norm = weights.norm(f"{name}.layer_norm", c.width, c.norm_eps)
        self.inputs: list[Linear] = [
            weights.linear({f"{name}.{kind}.{x}": self.inner for x in group}, c.width)
            for group in groups
        ]
        self.output = weights.linear({f"{name}.{kind}.o": c.width}, self.inner)

    def project(self, ops: Ops[T], x: T, count: int) -> list[T]:
        return ops.split(ops.linear(ops.norm(x, self.norm), self.inputs[0]), [self.inner] * count)


class FeedForward:
    mlp: MLP | GatedMLP

    def __init__(self, c: T5Config, weights: Weights, name: str) -> None:
        self.norm = weights.norm(f"{name}.layer_norm", c.width, c.norm_eps)
        up, down = f"{name}.DenseReluDense.wi", f"{name}.DenseReluDense.wo"
        if c.gated:
            self.mlp = weights.gated_mlp(
                [f"{up}_0", f"{up}_1"], down, c.width, c.inner_width, activation=c.activation
            )
        else:
            self.mlp = MLP(
                weights.linear({up: c.inner_width}, c.width),
                weights.linear({down: c.width}, c.inner_width),
                c.activation,
            )

    def __call__(self, ops: Ops[T], x: T) -> T:
        normed, mlp = ops.norm(x, self.norm), self.mlp
        return ops.add(
            x, ops.mlp(normed, mlp) if isinstance(mlp, MLP) else ops.gated_mlp(normed, mlp)
        )


class EncoderLayer:
    def __init__(self, c: T5Config, weights: Weights, index: int, bias: DistanceBias) -> None:
        name = f"encoder.block.{index}.layer"
        self.dim, self.bias = c.head_dim, bias
        self.own = Projections(c, weights, f"{name}.0", "SelfAttention", "qkv")
        self.feed_forward = FeedForward(c, weights, f"{name}.1")

    def __call__(self, ops: Ops[T], x: T) -> T:
        q, k, v = self.own.project(ops, x, 3)
        attended = ops.encoder_attention(q, k, v, dim=self.dim, scale=1, bias=self.bias)
        return self.feed_forward(ops, ops.add(x, ops.linear(attended, self.own.output)))


class DecoderLayer:
    def __init__(self, c: T5Config, weights: Weights, index: int, bias: DistanceBias) -> None:
        name = f"decoder.block.{index}.layer"
        self.own_layer, self.cross_layer, self.bias = 2 * index, 2 * index + 1, bias
        self.own = Projections(c, weights, f"{name}.0", "SelfAttention", "qkv")
        self.cross = Projections(c, weights, f"{name}.1", "EncDecAttention", "q", "kv")
        self.feed_forward = FeedForward(c, weights, f"{name}.2")

    def remember(self, ops: Ops[T], encoded: T) -> None:
        k, v = ops.split(ops.linear(encoded, self.cross.inputs[1]), [self.cross.inner] * 2)
        ops.remember(k, v, layer=self.cross_layer)

    def __call__(self, ops: Ops[T], x: T) -> T:
        q, k, v = self.own.project(ops, x, 3)
        attended = ops.attention(q, k, v, layer=self.own_layer, scale=1, bias=self.bias)
        x = ops.add(x, ops.linear(attended, self.own.output))
        (q,) = self.cross.project(ops, x, 1)
        attended = ops.cross_attention(q, layer=self.cross_layer, scale=1)
        return self.feed_forward(ops, ops.add(x, ops.linear(attended, self.cross.output)))


class T5Encoder(Encoder):
    def __init__(
        self, c: T5Config, weights: Weights, embedding: Matrix, readers: list[DecoderLayer]
    ) -> None:
        self.embedding, self.readers = embedding, readers
        bias = _distance_bias(c, weights, "encoder")
        self.first, *rest = (EncoderLayer(c, weights, i, bias) for i in range(c.encoder_layers))
        self.norm = weights.norm("encoder.final_layer_norm", c.width, c.norm_eps)
        layers = (EncoderPass(layer, [c.width]) for layer in rest)
        self.passes = [EncoderPass(self.begin), *layers, EncoderPass(self.end, [c.width])]

    def cost(self, source: EncoderInput) -> int:
        return source.tokens

    def run(self, source: EncoderInput) -> Encoding:
        hidden = yield Feed(token_ids=source.data.tolist())
        for _ in self.passes[1:]:
            hidden = yield Feed([hidden])
        return hidden

    def begin(self, ops: Ops[T]) -> T:
        return self.first(ops, ops.embed(self.embedding))

    def end(self, ops: Ops[T], hidden: T) -> T:
        encoded = ops.norm(hidden, self.norm)
        for layer in self.readers:
            layer.remember(ops, encoded)
        return encoded


class T5(Model):
    def __init__(self, c: T5Config, weights: Weights) -> None:
        self.vocab_size = c.vocab_size
        self.width = c.width
        self.context_length = c.context_length
        self.decoder_start_id = c.start_id
        self.state = [Paged(c.heads, c.head_dim), Cross(c.heads, c.head_dim)] * c.decoder_layers
        self.output_factor = c.width**-0.5 if c.scales_output else 1

        bias = _distance_bias(c, weights, "decoder")
        self.layers = [DecoderLayer(c, weights, i, bias) for i in range(c.decoder_layers)]
        self.norm = weights.norm("decoder.final_layer_norm", c.width, c.norm_eps)
        # Newer configs call every T5 tied, so only the file can tell.
        tied = "lm_head.weight" not in weights
        self.embedding, self.output = weights.vocabulary(
            "shared", "lm_head", c.vocab_size, c.width, tied=tied
        )
        self.encoder = T5Encoder(c, weights, self.embedding, self.layers)

    def decoder(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        for layer in self.layers:
            x = layer(ops, x)
        return x

    def head(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(ops.scale(ops.norm(hidden, self.norm), self.output_factor), self.output)
