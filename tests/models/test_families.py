"""Each family's logits against transformers', on both back ends."""

import shutil

import numpy as np
import pytest

from stretto.backends.torch.ops import TorchOps
from stretto.errors import ConfigError
from tests.support.models import (
    FAMILIES,
    Recipe,
    build_model,
    edit_config,
    random_tokens,
    reference_logits,
    stretto_logits,
)
from tests.support.stages import open_stage

TOKENS = random_tokens(150)
VARIANTS = {
    "llama with biases": Recipe("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama tied": Recipe("llama", {"tie_word_embeddings": True}),
    "llama with a key head for each": Recipe("llama", {"num_key_value_heads": 6}),
    "llama with one key head": Recipe("llama", {"num_key_value_heads": 1}),
    "llama with head_dim": Recipe("llama", {"head_dim": 22, "rms_norm_eps": 0.05}),
    "mistral with no window": Recipe("mistral", {"sliding_window": None}),
    "qwen2 untied": Recipe("qwen2"),
    "qwen3 with biases": Recipe("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
}


def assert_agrees(folder):
    expected = reference_logits(folder, TOKENS)
    assert expected.std() >= 1
    for device in ("cpu", "torch"):
        logits = stretto_logits(folder, TOKENS, device=device)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3, err_msg=device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers_in_any_stored_type(small_model, family, dtype):
    assert_agrees(small_model(family, dtype))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_agrees_with_transformers(tmp_path, variant):
    assert_agrees(build_model(tmp_path, VARIANTS[variant]))


@pytest.mark.parametrize("op", ["rope", "norm"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_comparison_would_notice_an_op_switched_off(small_model, monkeypatch, family, op):
    monkeypatch.setattr(TorchOps, op, lambda ops, x, weights: x)
    folder = small_model(family)
    logits = stretto_logits(folder, TOKENS, device="torch")
    assert np.abs(logits - reference_logits(folder, TOKENS)).max() > 0.5


def test_the_comparison_would_notice_qwen3_without_its_head_norms(small_model, tmp_path):
    shutil.copytree(small_model("qwen3"), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    expected = reference_logits(small_model("qwen3"), TOKENS)
    assert np.abs(stretto_logits(tmp_path, TOKENS) - expected).max() > 0.5


def test_a_windowed_model_is_right_up_to_its_window_and_refuses_more(tmp_path):
    build_model(tmp_path, Recipe("mistral", {"sliding_window": len(TOKENS)}))
    assert_agrees(tmp_path)
    assert open_stage(tmp_path).info.max_model_len == len(TOKENS)
    with pytest.raises(ConfigError, match="151, but this model takes at most 150"):
        open_stage(tmp_path, max_model_len=151)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize(("used", "context"), [(True, 100), (False, 512)])
def test_a_qwen_window_counts_only_if_it_is_used(small_model, tmp_path, family, used, context):
    shutil.copytree(small_model(family), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, sliding_window=100, use_sliding_window=used)
    assert open_stage(tmp_path).info.max_model_len == context
