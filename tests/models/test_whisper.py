"""Whisper's logits against transformers', on both back ends."""

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration

from stretto.config import EngineConfig
from stretto.errors import ModelError
from stretto.stages.inspect import prompt_logits
from tests.support.models import edit_config, random_tokens
from tests.support.speech import MELS, build_whisper, random_window

TOKENS = random_tokens(150)


def logits_of(folder, window, device="cpu"):
    config = EngineConfig(
        str(folder), device=device, kv_cache_dtype="f32", threads=1, cache_memory="8MiB"
    )
    return prompt_logits(config, TOKENS, media=[window])[0]


@pytest.mark.parametrize("device", ["cpu", "torch"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_mel_bins": 128, "decoder_layers": 1, "dtype": "float16"},
        {"tie_word_embeddings": False, "activation_function": "relu", "scale_embedding": True},
    ],
    ids=["plain", "like large-v3-turbo", "untied"],
)
def test_logits_agree_with_transformers(tmp_path, settings, device):
    folder = build_whisper(tmp_path, **settings)
    window = random_window(mels=settings.get("num_mel_bins", MELS))
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        features = torch.tensor(window.data.T[None])
        expected = model(features, decoder_input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    assert expected.std() >= 1
    assert np.abs(logits_of(folder, window, device) - expected).max() < 1e-3


def test_heads_that_do_not_divide_the_width_are_refused(tmp_path):
    edit_config(build_whisper(tmp_path), decoder_attention_heads=7)
    with pytest.raises(ModelError, match="decoder_attention_heads must be a divisor"):
        logits_of(tmp_path, random_window())
