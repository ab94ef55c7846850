"""Whisper: an encoder of spectrograms, and a decoder that writes what was said."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.backends.arrays import fold_rows
from stretto.backends.ops import Ops, T
from stretto.backends.state import Cross, Paged
from stretto.backends.weights import Activation
from stretto.models.encoder import Encoder, EncoderInput, EncoderPass, Encoding, Feed
from stretto.models.model import Model, Weights
from stretto.models.settings import Settings

FRAMES_PER_POSITION = 2  # the stride of the second convolution
_TAPS = 3
_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Stack:
    """The sizes of the encoder or of the decoder."""

    layers: int
    heads: int
    head_dim: int
    inner_width: int
    positions: int


@dataclass(frozen=True)
class WhisperConfig:
    vocab_size: int
    width: int
    mels: int
    activation: Activation
    tied: bool
    encoder: Stack
    decoder: Stack


def read_whisper(settings: Settings, max_model_len: int | None) -> WhisperConfig:
    width = settings.count("d_model")

    def stack(name: str, positions: int) -> Stack:
        heads = settings.count(f"{name}_attention_heads")
        if width % heads:
            raise settings.refuse(f"{name}_attention_heads", f"a divisor of d_model ({width})")
        layers, inner = settings.count(f"{name}_layers"), settings.count(f"{name}_ffn_dim")
        return Stack(layers, heads, width // heads, inner, positions)

    return WhisperConfig(
        vocab_size=settings.count("vocab_size"),
        width=width,
        mels=settings.count("num_mel_bins", 80),
        activation=settings.activation("activation_function", "gelu"),
        tied=settings.flag("tie_word_embeddings", True),
        encoder=stack("encoder", settings.count("max_source_positions", 1500)),
        decoder=stack("decoder", settings.count("max_target_positions", 448)),
    )


class Projections:
    """What an attention block holds. Its inputs are projected by the groups of letters given."""

    def __init__(self, c: WhisperConfig, weights: Weights, name: str, *groups: str) -> None:
        self.width = c.width
        self.norm = weights.layer_norm(f"{name}_layer_norm", c.width, _NORM_EPS)
        biased = (f"{name}.q_proj", f"{name}.v_proj")
        self.inputs = [
            weights.linear({f"{name}.{x}_proj": c.width for x in group}, c.width, bias=biased)
            for group in groups
        ]
        self.output = weights.linear({f"{name}.out_proj": c.width}, c.width, bias=True)

    def project(self, ops: Ops[T], x: T, count: int) -> list[T]:
        projected = ops.linear(ops.layer_norm(x, self.norm), self.inputs[0])
        return ops.split(projected, [self.width] * count)


class FeedForward:
    def __init__(self, c: WhisperConfig, weights: Weights, name: str, inner: int) -> None:
        self.norm = weights.layer_norm(f"{name}.final_layer_norm", c.width, _NORM_EPS)
        self.mlp = weights.mlp(f"{name}.fc1", f"{name}.fc2", c.width, inner, c.activation)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.add(x, ops.mlp(ops.layer_norm(x, self.norm), self.mlp))


class EncoderLayer:
    def __init__(self, c: WhisperConfig, weights: Weights, index: int) -> None:
        name = f"model.encoder.layers.{index}"
        self.dim = c.encoder.head_dim
        self.own = Projections(c, weights, f"{name}.self_attn", "qkv")
        self.feed_forward = FeedForward(c, weights, name, c.encoder.inner_width)

    def __call__(self, ops: Ops[T], x: T) -> T:
        q, k, v = self.own.project(ops, x, 3)
        attended = ops.encoder_attention(q, k, v, dim=self.dim, scale=self.dim**-0.5)
        return self.feed_forward(ops, ops.add(x, ops.linear(attended, self.own.output)))


class DecoderLayer:
    def __init__(self, c: WhisperConfig, weights: Weights, index: int) -> None:
        name = f"model.decoder.layers.{index}"
        self.own_layer, self.cross_layer = 2 * index, 2 * index + 1
        self.scale = c.decoder.head_dim**-0.5
        self.own = Projections(c, weights, f"{name}.self_attn", "qkv")
        self.cross = Projections(c, weights, f"{name}.encoder_attn", "q", "kv")
        self.feed_forward = FeedForward(c, weights, name, c.decoder.inner_width)

    def remember(self, ops: Ops[T], encoded: T) -> None:
        k, v = ops.split(ops.linear(encoded, self.cross.inputs[1]), [self.cross.width] * 2)
        ops.remember(k, v, layer=self.cross_layer)

    def __call__(self, ops: Ops[T], x: T) -> T:
        q, k, v = self.own.project(ops, x, 3)
        attended = ops.attention(q, k, v, layer=self.own_layer, scale=self.scale)
        x = ops.add(x, ops.linear(attended, self.own.output))
        (q,) = self.cross.project(ops, x, 1)
        attended = ops.cross_attention(q, layer=self.cross_layer, scale=self.scale)
        return self.feed_forward(ops, ops.add(x, ops.linear(attended, self.cross.output)))


class WhisperEncoder(Encoder):
    """Takes `[frames, mels]`. A convolution is a product with neighbouring rows side by side."""

    def __init__(self, c: WhisperConfig, weights: Weights, readers: list[DecoderLayer]) -> None:
        name, stack = "model.encoder", c.encoder
        self.readers = readers
        self.first = weights.convolution(f"{name}.conv1", c.width, c.mels, _TAPS)
        self.second = weights.convolution(f"{name}.conv2", c.width, c.width, _TAPS)
        self.positions = weights.table(f"{name}.embed_positions", stack.positions, c.width)
        self.layers = [EncoderLayer(c, weights, index) for index in range(stack.layers)]
        self.norm = weights.layer_norm(f"{name}.layer_norm", c.width, _NORM_EPS)
        self.passes = [
            EncoderPass(self.convolve, [_TAPS * c.mels]),
            EncoderPass(self.halve, [_TAPS * c.width]),
            *(EncoderPass(layer, [c.width]) for layer in self.layers),
            EncoderPass(self.end, [c.width]),
        ]

    def cost(self, source: EncoderInput) -> int:
        return source.tokens * len(self.layers) // len(self.readers)

    def run(self, source: EncoderInput) -> Encoding:
        rows = _neighbours(len(source.data))
        hidden = yield Feed([fold_rows(source.data, rows)])
        hidden = yield Feed([fold_rows(hidden, rows[::FRAMES_PER_POSITION])])
        for _ in self.passes[2:]:
            hidden = yield Feed([hidden])
        return hidden

    def convolve(self, ops: Ops[T], frames: T) -> T:
        return ops.linear(frames, self.first, "gelu_erf")

    def halve(self, ops: Ops[T], frames: T) -> T:
        return ops.add(ops.linear(frames, self.second, "gelu_erf"), ops.look_up(self.positions))

    def end(self, ops: Ops[T], hidden: T) -> T:
        encoded = ops.layer_norm(hidden, self.norm)
        for layer in self.readers:
            layer.remember(ops, encoded)
        return encoded


def _neighbours(frames: int) -> NDArray[np.intp]:
    rows = np.arange(frames)[:, None] + np.arange(_TAPS) - _TAPS // 2
    return np.where(rows < frames, rows, -1)


class Whisper(Model):
    task = "transcribe"

    def __init__(self, c: WhisperConfig, weights: Weights) -> None:
        name, stack = "model.decoder", c.decoder
        self.vocab_size = c.vocab_size
        self.width = c.width
        self.context_length = stack.positions
        cross = Cross(stack.heads, stack.head_dim, length=c.encoder.positions)
        self.state = [Paged(stack.heads, stack.head_dim), cross] * stack.layers

        self.embedding, self.output = weights.vocabulary(
            f"{name}.embed_tokens", "proj_out", c.vocab_size, c.width, tied=c.tied
        )
        self.positions = weights.table(f"{name}.embed_positions", stack.positions, c.width)
        self.layers = [DecoderLayer(c, weights, index) for index in range(stack.layers)]
        self.norm = weights.layer_norm(f"{name}.layer_norm", c.width, _NORM_EPS)
        self.encoder = WhisperEncoder(c, weights, self.layers)

    def decoder(self, ops: Ops[T]) -> T:
        x = ops.add(ops.embed(self.embedding), ops.look_up(self.positions))
        for layer in self.layers:
            x = layer(ops, x)
        return x

    def head(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(ops.layer_norm(hidden, self.norm), self.output)
