"""The spectrogram against transformers'."""

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from benchmarks.speech import prompts
from stretto.media.log_mel import RATE, log_mel


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("length", [1, 5 * RATE + 77, 30 * RATE - 150, 30 * RATE])
def test_it_equals_transformers(mels, length):
    samples = prompts(31, seed=0).samples[RATE // 2 :][:length]
    (expected,) = WhisperFeatureExtractor(mels)(samples, sampling_rate=RATE).input_features
    result = log_mel(samples, 3000, mels)
    assert result.dtype == np.float32
    assert np.abs(result - expected.T).max() < 2e-4
