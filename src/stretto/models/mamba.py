"""Mamba and Mamba-2: recurrent layers alone."""

import math
from dataclasses import dataclass, replace

from stretto.backends.ops import Ops, T
from stretto.models.mixers import Mamba2Mixer, MambaMixer, MixerConfig
from stretto.models.model import Model, Weights
from stretto.models.settings import Settings

_DEFAULT_CONTEXT = 131_072  # nothing in the model limits it, so `max_model_len` may raise it


@dataclass(frozen=True)
class MambaConfig:
    vocab_size: int
    layers: int
    context_length: int
    tied: bool
    mixer: MixerConfig
    mixer_class: type[MambaMixer] | type[Mamba2Mixer]


def read_mamba(settings: Settings, max_model_len: int | None) -> MambaConfig:
    settings.activation("hidden_act", "silu", only="silu")
    width = settings.count("hidden_size")
    return MambaConfig(
        vocab_size=settings.count("vocab_size"),
        layers=settings.count("num_hidden_layers"),
        context_length=max_model_len or _DEFAULT_CONTEXT,
        tied=settings.flag("tie_word_embeddings", True),
        mixer=MixerConfig(
            width=width,
            inner_width=settings.count(
                "intermediate_size", int(settings.number_above(0, "expand", 2) * width)
            ),
            state_size=settings.count("state_size", 16),
            taps=settings.count("conv_kernel", 4),
            bias=settings.flag("use_bias", False),
            conv_bias=settings.flag("use_conv_bias", True),
            norm_eps=settings.number("layer_norm_epsilon", 1e-5),
            step_rank=settings.count("time_step_rank", math.ceil(width / 16)),
        ),
        mixer_class=MambaMixer,
    )


def read_mamba2(settings: Settings, max_model_len: int | None) -> MambaConfig:
    settings = settings.with_defaults(state_size=128, tie_word_embeddings=False)
    config = read_mamba(settings.with_values(intermediate_size=None), max_model_len)
    mixer = replace(
        config.mixer,
        heads=settings.count("num_heads", 128),
        groups=settings.count("n_groups", 8),
        step_limits=settings.limits("time_step_limit"),
    )
    return replace(config, mixer=mixer, mixer_class=Mamba2Mixer)


class Mamba(Model):
    def __init__(self, c: MambaConfig, weights: Weights) -> None:
        width, eps = c.mixer.width, c.mixer.norm_eps
        self.vocab_size = c.vocab_size
        self.width = width
        self.context_length = c.context_length
        self.embedding, self.output = weights.vocabulary(
            "backbone.embeddings", "lm_head", c.vocab_size, width, tied=c.tied
        )
        names = [f"backbone.layers.{index}" for index in range(c.layers)]
        self.norms = [weights.norm(f"{name}.norm", width, eps) for name in names]
        self.mixers = [
            c.mixer_class(c.mixer, weights, f"{name}.mixer", index)
            for index, name in enumerate(names)
        ]
        self.state = [mixer.state for mixer in self.mixers]
        self.norm = weights.norm("backbone.norm_f", width, eps)

    def decoder(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = ops.add(x, mixer(ops, ops.norm(x, norm)))
        return x

    def head(self, ops: Ops[T], hidden: T) -> T:
        return ops.linear(ops.norm(hidden, self.norm), self.output)
