"""What a model's layers keep for each sequence, and how equal layers form groups."""

from collections.abc import Sequence
from dataclasses import dataclass

BLOCK_TOKENS = 16  # one native vector of positions


@dataclass(frozen=True)
class Paged:
    """Keys and values for every position, in blocks."""

    heads: int
    dim: int


@dataclass(frozen=True)
class StateGroup:
    """Layers with equal specs. They share a pool, and one block covers all of them."""

    spec: Paged
    layers: tuple[int, ...]


def group_layers(specs: Sequence[Paged]) -> list[StateGroup]:
    """Takes one spec a layer. Groups come in the order of their first layers."""
    return [
        StateGroup(spec, tuple(layer for layer, other in enumerate(specs) if other == spec))
        for spec in dict.fromkeys(specs)
    ]


def locate_layer(groups: Sequence[StateGroup], layer: int) -> tuple[int, int]:
    """Returns the index of the layer's group, and the layer's index within it."""
    for index, group in enumerate(groups):
        if layer in group.layers:
            return index, group.layers.index(layer)
    raise ValueError(f"layer {layer} uses state but declares none")
