"""Applies LoRA adapters by hooks, so that each row of a batch can have its own."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from stretto.stages.diffuse.adapter_files import Factors, read_adapter
from stretto.stages.diffuse.layers import Layer
from stretto.stages.diffuse.load import Pipeline

_T = TypeVar("_T")
_current = threading.local()  # a fiber keeps its own while others run


def attach_adapters(pipeline: Pipeline, paths: Mapping[str, str]) -> None:
    by_layer: dict[Layer, dict[str | None, Factors]] = {}
    for name, path in paths.items():
        for layer, factors in read_adapter(Path(path), pipeline).items():
            by_layer.setdefault(layer, {})[name] = factors
    for layer, adapters in by_layer.items():
        layer.register_forward_hook(partial(_add_products, adapters))


def adapted(rows: Sequence[str | None], call: Callable[..., _T], *arguments: Any) -> _T:
    """Makes the call with the adapter that is named for each row of its batch, or one for all."""
    before = getattr(_current, "rows", ())
    _current.rows = rows[:1] if len(set(rows)) == 1 else rows
    try:
        return call(*arguments)
    finally:
        _current.rows = before


def _add_products(
    adapters: dict[str | None, Factors], layer: Layer, inputs: tuple[Tensor, ...], output: Tensor
) -> None:
    rows = getattr(_current, "rows", ())
    for index, name in enumerate(rows):
        if factors := adapters.get(name):
            # A model may fold heads or patches into its batch, and so has several for each row.
            given, made = (
                torch.unflatten(each, 0, (len(rows), -1))[index] for each in (inputs[0], output)
            )
            if isinstance(layer, nn.Conv2d):
                made += functional.conv2d(layer._conv_forward(given, factors.a, None), factors.b)
            else:
                made += functional.linear(functional.linear(given, factors.a), factors.b)
