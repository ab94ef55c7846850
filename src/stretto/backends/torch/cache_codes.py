"""Keys and values in q8: for each head of each position, int8 codes and then a float32 scale."""

import torch
from torch import Tensor

SCALE_BYTES = 4
_LANES = 16


def encode(k: Tensor, v: Tensor) -> Tensor:
    """From two `[positions, heads, dim]` to int8 `[positions, 2, heads, dim + SCALE_BYTES]`."""
    entries = torch.stack((_mix_channels(k), v), dim=1)
    scales = entries.abs().amax(-1, keepdim=True).clamp(min=2**-100) / 127
    codes = (entries / scales).round().to(torch.int8)
    return torch.cat((codes, scales.view(torch.int8)), dim=-1)


def decode(entries: Tensor) -> tuple[Tensor, Tensor]:
    scales = entries[..., -SCALE_BYTES:].contiguous().view(torch.float32)
    k, v = (entries[..., :-SCALE_BYTES] * scales).unbind(1)
    return _mix_channels(k) / _mixed_run(k.shape[-1]), v


def _mixed_run(dim: int) -> int:
    return 1 if dim % _LANES else dim & -dim


def _mix_channels(x: Tensor) -> Tensor:
    """Multiplies each run by a Hadamard matrix, so that no outlying channel sets the scale alone.

    Doing it twice multiplies by the run.
    """
    for stage in range(_mixed_run(x.shape[-1]).bit_length() - 1):
        a, b = torch.unflatten(x, -1, (-1, 2, 2**stage)).unbind(-2)
        x = torch.stack((a + b, a - b), dim=-2).flatten(-3)
    return x
