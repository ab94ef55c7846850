"""Runs those of a decoder's convolutions that gain by it as the core's eight-bit products."""

import threading

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stretto.backends.native import _core
from stretto.backends.native.device import open_device
from stretto.stages.speak.layers import Layer, Signal

# Without VNNI, the products save too little to be sure of paying for the rounding of their inputs.
FAST_ISAS = ("avx_vnni", "avx512_vnni", "avx512_bf16", "amx")

# An input is copied and rounded once for each tap, which takes this many outputs to pay for.
_FEWEST_CHANNELS = 128
_ROWS = 256  # so that their windows stay in the cache


def is_worth_quantising(layer: Layer) -> bool:
    """The upsamplings are little of the work, and would add more noise than all the rest."""
    return layer.factor == 1 and min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS


class ThreadDevice(threading.local):
    """A device runs one program at a time, so each thread has its own."""

    def __init__(self, isa: str) -> None:
        self.device = open_device(isa, 1)


class _ThreadProduct(threading.local):
    """Each thread's program reads the same matrix."""

    def __init__(self, own: ThreadDevice, matrix: _core.Matrix, bias: list[float]) -> None:
        self.program = _core.Program(own.device, [matrix.inputs, matrix.outputs], 1, [])
        x, out = _core.View(0, 0, matrix.inputs), _core.View(1, 0, matrix.outputs)
        self.program.linear(out=out, x=x, matrix=matrix, bias=bias)  # type: ignore[attr-defined]


class QuantisedFilter:
    """Stands in for `_core.Filter`. `weight` is [outputs, inputs, taps].

    Each position's inputs have their own scales. So the noise falls with the sound, in a pause,
    and a result does not depend on where its tile begins.
    """

    def __init__(
        self,
        own: ThreadDevice,
        weight: NDArray[np.float32],
        bias: list[float],
        dilation: int,
        slope: float,
    ) -> None:
        flat = np.ascontiguousarray(weight.transpose(0, 2, 1)).reshape(len(weight), -1)
        parts = [(flat, _core.Format.f32, False)]
        matrix = own.device.matrix(parts, flat.shape[1], _core.Format.q8, False)
        self._product = _ThreadProduct(own, matrix, bias)
        self._outputs, self._dilation, self._slope = len(weight), dilation, np.float32(slope)
        self._pad = (weight.shape[2] - 1) * dilation // 2

    def apply(self, x: Signal, addends: list[Signal]) -> Signal:
        padded = np.zeros((len(x) + 2 * self._pad, x.shape[1]), np.float32)
        inside = padded[self._pad :][: len(x)]
        np.maximum(np.multiply(x, self._slope, out=inside), x, out=inside)
        spans = sliding_window_view(padded, 2 * self._pad + 1, axis=0)
        windows = spans[:, :, :: self._dilation].transpose(0, 2, 1)
        y = np.empty((len(x), self._outputs), np.float32)
        for first in range(0, len(x), _ROWS):
            rows = slice(first, first + _ROWS)
            inputs = windows[rows].copy().reshape(len(y[rows]), -1)
            self._product.program.run(y[rows], [inputs], [], [], [], [])
        for addend in addends:
            y += addend
        return y
