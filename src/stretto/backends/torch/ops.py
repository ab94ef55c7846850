"""Each op as its equation, on one step's batch."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from stretto.backends.backend import Batch
from stretto.backends.state import locate_layer
from stretto.backends.torch.state import TorchBlockStore
from stretto.backends.torch.weights import TorchMatrix, round_activations
from stretto.backends.weights import GatedMLP, Linear, Matrix, Norm, Rotary


class TorchOps:
    def __init__(self, batch: Batch, stores: Sequence[TorchBlockStore]) -> None:
        self._batch = batch
        self._stores = stores
        spans = zip(batch.starts, batch.counts, strict=True)
        self._positions = torch.tensor([p for start, n in spans for p in range(start, start + n)])

    def embed(self, table: Matrix) -> Tensor:
        return cast(TorchMatrix, table).values[self._batch.token_ids]

    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        matrix = cast(TorchMatrix, weights.matrix)
        if matrix.bits is not None:
            x = round_activations(x, matrix.bits)
        return torch.nn.functional.linear(x, matrix.values, weights.bias)

    def gated_mlp(self, x: Tensor, weights: GatedMLP) -> Tensor:
        gate, up = self.linear(x, weights.gate_up).chunk(2, dim=1)
        return self.linear(torch.nn.functional.silu(gate) * up, weights.down)

    def norm(self, x: Tensor, weights: Norm) -> Tensor:
        runs = x.reshape(len(x), -1, len(weights.weight))
        scale = torch.rsqrt(runs.square().mean(-1, keepdim=True) + weights.eps)
        return torch.flatten(runs * scale * weights.weight, 1)

    def rope(self, x: Tensor, rotary: Rotary) -> Tensor:
        angles = self._positions[:, None, None].float() * rotary.frequencies
        cos, sin = angles.cos() * rotary.magnitude, angles.sin() * rotary.magnitude
        a, b = x.reshape(len(x), -1, 2, len(rotary.frequencies)).unbind(2)
        return torch.stack((a * cos - b * sin, b * cos + a * sin), dim=2).flatten(1)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float) -> Tensor:
        group, index = locate_layer([store.group for store in self._stores], layer)
        store = self._stores[group]
        heads, dim = store.group.spec.heads, store.group.spec.dim
        queries = q.reshape(len(q), heads, -1, dim)
        keys_values = torch.stack((k, v), dim=1).reshape(len(q), 2, heads, dim)
        batch, outputs, row = self._batch, [], 0
        for start, count, tables in zip(batch.starts, batch.counts, batch.tables, strict=True):
            rows = slice(row, row + count)
            store.write(index, tables[group], start, keys_values[rows])
            keys, values = store.read(index, tables[group], start + count).unbind(1)
            scores = torch.einsum("thgd,phd->hgtp", queries[rows], keys) * scale
            future = torch.arange(start + count) > self._positions[rows, None]
            weights = scores.masked_fill(future, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hgtp,phd->thgd", weights, values).flatten(1))
            row += count
        return torch.cat(outputs)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return list(torch.split(x, list(widths), dim=1))
