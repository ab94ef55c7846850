"""Holds a model's weights in 8 bits. Each layer's are widened for the moment of its call."""

import re

import torch
from torch import Tensor, nn

from stretto.stages.diffuse.layers import Layer, layers_of

_BLOCK = 32  # weights to a scale, or a whole output channel's if they do not divide into these
# The ways in and out, and the embeddings of time and size: small, and every pixel depends on them.
_SENSITIVE = re.compile(r"^(conv_in|conv_out|proj_in|proj_out|norm_out|lm_head)|time|embed")


class _Quantised(nn.Module):
    codes: Tensor  # int8, in the weight's shape
    scales: Tensor  # [blocks, 1]

    @property
    def weight(self) -> Tensor:
        weight = self.codes.to(self.scales.dtype)
        weight.view(len(self.scales), -1).mul_(self.scales)
        return weight


class _Linear(_Quantised, nn.Linear):  # type: ignore[override]
    pass


class _Conv2d(_Quantised, nn.Conv2d):  # type: ignore[override]
    pass


def quantise(model: nn.Module) -> None:
    for name, layer in layers_of(model).items():
        if not _SENSITIVE.search(name):
            _quantise_layer(layer)


def _quantise_layer(layer: Layer) -> None:
    weight = layer.weight.detach()
    inputs = weight[0].numel()
    blocks = weight.reshape(-1, inputs if inputs % _BLOCK else _BLOCK)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    codes = (blocks / scales.where(scales > 0, 1)).round_().to(torch.int8)
    del layer.weight
    layer.register_buffer("codes", codes.view(weight.shape))
    layer.register_buffer("scales", scales)
    layer.__class__ = _Linear if isinstance(layer, nn.Linear) else _Conv2d
