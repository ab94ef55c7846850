"""Whisper's logits against transformers', on both back ends."""

import numpy as np
import peft
import pytest
import torch
from transformers import WhisperForConditionalGeneration

from benchmarks.unscheduled import prompt_logits
from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource
from stretto.errors import ModelError
from stretto.loading.adapter import read_adapter
from tests.support.models import edit_config, random_tokens
from tests.support.speech import MELS, build_whisper, random_window
from tests.support.stages import open_stage

TOKENS = random_tokens(150)


def logits_of(folder, window, device="cpu", adapter=None):
    config = EngineConfig(
        str(folder), device=device, kv_cache_dtype="f32", threads=1, cache_memory="8MiB"
    )
    return prompt_logits(config, TOKENS, adapter=adapter, media=[window])[0]


@torch.inference_mode()
def reference(model, window):
    features, token_ids = torch.tensor(window.data.T[None]), torch.tensor([TOKENS])
    return model(input_features=features, decoder_input_ids=token_ids).logits[0].numpy()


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
    expected = reference(model, window)
    assert expected.std() >= 1
    assert np.abs(logits_of(folder, window, device) - expected).max() < 1e-3


def test_an_adapter_agrees_with_peft(tmp_path):
    folder, window, saved = build_whisper(tmp_path / "model"), random_window(), tmp_path / "lora"
    modules = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    config = peft.LoraConfig(r=3, lora_alpha=3, target_modules=modules, init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(WhisperForConditionalGeneration.from_pretrained(folder), config)
    model.save_pretrained(saved)
    digest = read_adapter(saved, open_stage(folder).info.adaptable).digest
    logits = logits_of(folder, window, adapter=AdapterSource(str(saved), digest))
    assert np.abs(logits - reference(model, window)).max() < 1e-3
    assert np.abs(logits - logits_of(folder, window)).max() > 0.1


def test_heads_that_do_not_divide_the_width_are_refused(tmp_path):
    edit_config(build_whisper(tmp_path), decoder_attention_heads=7)
    with pytest.raises(ModelError, match="decoder_attention_heads must be a divisor"):
        logits_of(tmp_path, random_window())
