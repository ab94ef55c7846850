"""Building a model from its folder: what is refused, and what is the same model."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stretto.backends.registry import open_backend
from stretto.config import EngineConfig
from stretto.errors import ModelError
from stretto.loading.model import load_model
from tests.support.models import edit_config, random_tokens, reference_logits, stretto_logits

TOKENS = random_tokens(20)


@pytest.fixture
def folder(small_model, tmp_path):
    return shutil.copytree(small_model("qwen2"), tmp_path / "model")


def load(folder, **options):
    return load_model(folder, EngineConfig(str(folder), **options), open_backend("cpu", 1))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MptForCausalLM"]}, "'MptForCausalLM' is not supported; use .*Llama"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Classification' is not supported"),
        ({"architectures": None, "model_type": "bloom"}, "'bloom' is not supported"),
        ({"architectures": "Qwen2ForCausalLM"}, "architectures must be a list"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by 'hqq'"),
        ({"hidden_act": "mish"}, "'mish' is not implemented"),
        ({"hidden_size": None}, "no hidden_size in the model's config.json"),
        ({"hidden_size": "72"}, "hidden_size must be a whole number above zero, not '72'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ({"num_attention_heads": True}, "num_attention_heads must be"),
        ({"num_key_value_heads": 4}, "6 heads cannot share its 4"),
        ({"rms_norm_eps": -1}, "rms_norm_eps must be"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"tie_word_embeddings": "yes"}, "tie_word_embeddings must be true or false"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"vocab_size": 200}, r"embed_tokens.weight .* \(203, 72\), but .* \(200, 72\)"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_with_its_cause(folder, changes, cause):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=cause):
        load(folder)


def test_the_model_type_stands_in_for_a_missing_architecture(folder):
    expected = stretto_logits(folder, TOKENS)
    edit_config(folder, "architectures")
    assert np.array_equal(stretto_logits(folder, TOKENS), expected)


def test_a_tied_table_is_found_under_the_name_of_the_head(folder):
    expected = stretto_logits(folder, TOKENS)
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert np.array_equal(stretto_logits(folder, TOKENS), expected)


def test_a_head_that_differs_from_the_table_is_not_tied_whatever_the_config_says(folder):
    tied_bytes, table = load(folder).weight_bytes, "model.embed_tokens.weight"
    edit_weights(folder, lambda t: t.update({"lm_head.weight": t[table].copy()}))
    assert load(folder).weight_bytes == tied_bytes
    edit_weights(folder, lambda t: t.update({"lm_head.weight": np.roll(t[table], 1, axis=0)}))
    expected = reference_logits(folder, TOKENS)
    np.testing.assert_allclose(stretto_logits(folder, TOKENS), expected, rtol=0, atol=1e-3)


def test_fused_tensors_may_differ_in_type(folder):
    def halve(tensors):
        for name in tensors:
            if "k_proj" in name or "up_proj" in name:
                tensors[name] = tensors[name].astype(np.float16)

    edit_weights(folder, halve)
    expected = reference_logits(folder, TOKENS)
    np.testing.assert_allclose(stretto_logits(folder, TOKENS), expected, rtol=0, atol=1e-3)


def test_the_digest_follows_the_model_and_not_its_folder(small_model, folder):
    digests = [load(folder).digest]
    assert load(small_model("qwen2")).digest == digests[0]
    digests.append(load(folder, quantize="q8").digest)
    edit_config(folder, rms_norm_eps=0.1)
    digests.append(load(folder).digest)
    edit_weights(folder, lambda t: t.update({"model.norm.weight": t["model.norm.weight"] * 2}))
    digests.append(load(folder).digest)
    assert len(set(digests)) == 4
