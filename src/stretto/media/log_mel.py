"""Whisper's spectrogram. It makes no matrix product: BLAS's threads would fight the model's."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

RATE = 16_000  # samples a second
HOP = 160  # samples from one frame to the next
_FRAME = 400
_LEAST_POWER = 1e-10
_DECADES = 8  # of power below the loudest, to which the rest is raised
_BLOCK_FRAMES = 256  # at a time, to stay in the processor's cache

Samples = NDArray[np.float32]


def log_mel(samples: Samples, frames: int, mels: int) -> NDArray[np.float32]:
    """Returns `[frames, mels]`, for at most `frames * HOP` samples and silence after them."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), _FRAME // 2, "reflect")
    sounding = min(frames, (len(samples) + _FRAME // 2) // HOP + 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::HOP][:sounding]
    taper = np.hanning(_FRAME + 1)[:-1].astype(np.float32)
    power = np.zeros((_FRAME // 2 + 1, frames), np.float32)
    for start in range(0, sounding, _BLOCK_FRAMES):
        spectra = np.fft.rfft(windows[start : start + _BLOCK_FRAMES] * taper)
        power[:, start : start + len(spectra)] = (spectra.real**2 + spectra.imag**2).T
    bands = [np.einsum("b,bf->f", weights, power[bins]) for bins, weights in _filters(mels)]
    levels = np.log10(np.maximum(bands, np.float32(_LEAST_POWER)))
    return np.ascontiguousarray((np.maximum(levels, levels.max() - _DECADES).T + 4) / 4)


@cache
def _filters(mels: int) -> list[tuple[slice, NDArray[np.float32]]]:
    """Triangles of equal area on Slaney's scale, each with the few bins that it covers."""
    # The scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for a factor of 6.4.
    step = np.log(6.4) / 27
    marks = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, mels + 2)
    edges = np.where(marks < 15, marks * 1000 / 15, 1000 * np.exp((marks - 15) * step))
    hertz = np.fft.rfftfreq(_FRAME, 1 / RATE)
    filters = []
    for low, middle, high in np.lib.stride_tricks.sliding_window_view(edges, 3):
        bins = slice(*np.searchsorted(hertz, [low, high]))
        weights = np.interp(hertz[bins], [low, middle, high], [0, 2 / (high - low), 0])
        filters.append((bins, weights.astype(np.float32)))
    return filters
