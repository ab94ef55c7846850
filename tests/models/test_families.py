"""Each family's logits against transformers', on both back ends."""

import re
import shutil
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.prose import prose_text
from stretto.backends.torch.ops import TorchOps
from stretto.engine.request import AdapterSource
from stretto.errors import ModelError
from stretto.loading.adapter import read_adapter
from stretto.loading.hub import resolve_model
from stretto.models import registry
from stretto.text.tokenizer import Tokenizer
from tests.support.adapters import adapters_for
from tests.support.isas import keep_inputs_in_float32
from tests.support.models import (
    FAMILIES,
    Recipe,
    build_model,
    edit_config,
    random_tokens,
    reference_logits,
    reference_model,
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
    "mistral with a window of one block": Recipe("mistral", {"sliding_window": 16}),
    "mistral with a window of two": Recipe("mistral", {"sliding_window": 2}),
    "qwen2 untied": Recipe("qwen2"),
    "qwen3 with biases": Recipe("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "gemma3 untied": FAMILIES["gemma3"].but(tie_word_embeddings=False, attention_bias=True),
    "mamba with biases": FAMILIES["mamba"].but(use_bias=True, use_conv_bias=False, conv_kernel=3),
    "mamba2 with one group": FAMILIES["mamba2"].but(n_groups=1, use_bias=True),
    "mamba2 with limited steps": FAMILIES["mamba2"].but(time_step_limit=[0.3, 1.1]),
    "granite in groups": FAMILIES["granite"].but(mamba_n_groups=3, mamba_proj_bias=True),
    "granite with three experts a token": FAMILIES["granite"].but(num_experts_per_tok=3),
    "granite with no attention": FAMILIES["granite"].but(layer_types=["mamba"] * 3),
    "qwen3_moe with a dense layer": FAMILIES["qwen3_moe"].but(mlp_only_layers=[0]),
    "qwen3_moe weighed among all": FAMILIES["qwen3_moe"].but(norm_topk_prob=False),
    "lfm2 with biases": FAMILIES["lfm2"].but(conv_bias=True, conv_L_cache=4),
    "smollm3 with windows": FAMILIES["smollm3"].but(use_sliding_window=True, sliding_window=20),
    "gpt2 untied": FAMILIES["gpt2"].but(tie_word_embeddings=False, n_inner=50),
    "t5 with few buckets": FAMILIES["t5"].but(relative_attention_num_buckets=10, num_layers=1),
    "t5 gated by silu": FAMILIES["flan_t5"].but(feed_forward_proj="gated-silu"),
}
ROTATING = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "granite_dense"]
ROTATING += ["qwen3_5", "gemma4", "gpt_oss", "lfm2", "smollm3", "phi3"]
GATED = ["mamba", "mamba2", "granite", "granite_dense"]


def assert_agrees(folder, adapter=None, expected=None):
    if expected is None:
        expected = reference_logits(folder, TOKENS, adapter)
    assert expected.std() >= 1
    for device in ("cpu", "torch"):
        logits = stretto_logits(folder, TOKENS, adapter, device=device)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3, err_msg=device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers_in_any_stored_type(
    small_model, monkeypatch, family, dtype
):
    """The oracle computes in float32, and so must the kernels. Those that round their inputs to
    bfloat16 are held to that arithmetic in `test_linear`, and to a real model in `test_quality`.
    """
    keep_inputs_in_float32(monkeypatch)
    assert_agrees(small_model(family, dtype))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_agrees_with_transformers(tmp_path, variant):
    assert_agrees(build_model(tmp_path, VARIANTS[variant]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_with_an_adapter_agrees_with_peft(small_model, family):
    folder = small_model(family)
    for adapter in adapters_for(folder):
        assert_agrees(folder, adapter)
        change = stretto_logits(folder, TOKENS, adapter) - stretto_logits(folder, TOKENS)
        assert np.abs(change).max() > 0.5


@pytest.mark.parametrize(("quantize", "most_error"), [("q8", 0.1), ("q4", 0.75)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_family_stays_near_its_floats(small_model, family, quantize, most_error):
    """By the median, since a token may change experts. Unrelated logits would give 1.4."""
    folder = small_model(family)
    for adapter in (None, adapters_for(folder)[1]):
        expected = stretto_logits(folder, TOKENS, adapter)
        for device in ("cpu", "torch"):
            logits = stretto_logits(folder, TOKENS, adapter, device=device, quantize=quantize)
            assert np.isfinite(logits).all()
            error = np.median(np.abs(logits - expected)) / np.median(np.abs(expected))
            assert 0 < error < most_error, device


def without_bias(op):
    return lambda *arguments, bias, **options: op(*arguments, **options)


def without_sinks(op):
    return lambda *arguments, sinks, **options: op(*arguments, **options)


def unchanged(op):
    return lambda ops, x, *arguments, **options: x


@pytest.mark.parametrize(
    ("family", "op", "switch_off"),
    [
        *((family, "norm", unchanged) for family in FAMILIES if family != "gpt2"),
        ("gpt2", "layer_norm", unchanged),
        *((family, op, unchanged) for family in ("qwen3_5", "lfm2") for op in ("gate", "conv")),
        ("gpt_oss", "attention", without_sinks),
        *((family, "rope", unchanged) for family in ROTATING),
        *((family, op, unchanged) for family in GATED for op in ("gate", "conv", "scan")),
        ("granite", "experts", unchanged),
        ("t5", "cross_attention", unchanged),
        *(
            (family, op, without_bias)
            for family in ("t5", "flan_t5")
            for op in ("attention", "encoder_attention")
        ),
    ],
)
def test_the_comparison_would_notice_an_op_switched_off(
    small_model, monkeypatch, family, op, switch_off
):
    monkeypatch.setattr(TorchOps, op, switch_off(getattr(TorchOps, op)))
    folder = small_model(family)
    logits = stretto_logits(folder, TOKENS, device="torch")
    assert np.nanmax(np.abs(logits - reference_logits(folder, TOKENS))) > 0.5


def test_the_comparison_would_notice_qwen3_without_its_head_norms(small_model, tmp_path):
    shutil.copytree(small_model("qwen3"), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    expected = reference_logits(small_model("qwen3"), TOKENS)
    assert np.abs(stretto_logits(tmp_path, TOKENS) - expected).max() > 0.5


@pytest.fixture
def copy_of(small_model, tmp_path):
    return lambda family: shutil.copytree(small_model(family), tmp_path / family)


@pytest.mark.parametrize(("family", "window"), [("mistral", 37), ("gemma3", 21)])
def test_the_comparison_would_notice_a_window_one_too_wide(copy_of, family, window):
    folder = copy_of(family)
    expected = reference_logits(folder, TOKENS)
    edit_config(folder, sliding_window=window + 1)
    errors = np.abs(stretto_logits(folder, TOKENS) - expected)
    assert errors[:window].max() < 1e-3
    assert errors[window:].max() > 0.5


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.parametrize("used", [True, False])
def test_a_qwen_window_counts_only_if_it_is_used(copy_of, family, used):
    folder = copy_of(family)
    plain = stretto_logits(folder, TOKENS)
    window = {"sliding_window": 30, "use_sliding_window": used, "max_window_layers": 1}
    edit_config(folder, "layer_types", **window)
    assert_agrees(folder)
    assert np.array_equal(stretto_logits(folder, TOKENS), plain) != used


def test_gemma3_reads_its_rotations_and_windows_in_the_older_form_too(copy_of):
    folder = copy_of("gemma3")
    whole = {"rope_type": "linear", "factor": 3.0}
    ropes = {
        "full_attention": whole | {"rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    }
    edit_config(folder, rope_parameters=ropes)
    expected = reference_logits(folder, TOKENS)
    assert_agrees(folder, expected=expected)
    older = {"rope_scaling": whole, "rope_theta": 5000.0, "rope_local_base_freq": 70.0}
    edit_config(folder, "rope_parameters", "layer_types", sliding_window_pattern=2, **older)
    assert_agrees(folder, expected=expected)


def test_gemma3_finds_its_text_model_beside_a_vision_tower(small_model, tmp_path):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = reference_model(small_model("gemma3"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    expected = reference_logits(small_model("gemma3"), TOKENS)
    for published in (True, False):
        whole.save_pretrained(tmp_path / str(published), save_original_format=published)
        assert_agrees(tmp_path / str(published), expected=expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_may_be_stacked_or_each_a_module(small_model, tmp_path, family):
    folder = small_model(family)
    reference_model(folder).save_pretrained(tmp_path, save_original_format=False)
    for files, tensor in ((folder, "0.up_proj.weight"), (tmp_path, "gate_up_proj")):
        assert any(f"experts.{tensor}" in name for name in load_file(files / "model.safetensors"))
    assert_agrees(tmp_path, expected=reference_logits(folder, TOKENS))


@pytest.mark.slow
def test_gpt2_agrees_with_transformers_on_its_real_weights():
    folder = resolve_model("openai-community/gpt2")
    token_ids = Tokenizer.load(folder).encode(prose_text()[:600], add_special_tokens=False)
    logits = stretto_logits(folder, token_ids, cache_memory="128MiB")
    np.testing.assert_allclose(logits, reference_logits(folder, token_ids), rtol=0, atol=1e-3)


def test_gpt2_as_openai_saved_it_takes_an_adapter_that_peft_made(small_model, copy_of):
    folder, (adapter, _) = copy_of("gpt2"), adapters_for(small_model("gpt2"))
    expected = reference_logits(folder, TOKENS, adapter)
    tensors = load_file(folder / "model.safetensors")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    save_file(bare, folder / "model.safetensors")
    digest = read_adapter(Path(adapter.folder), open_stage(folder).info.adaptable).digest
    assert_agrees(folder, AdapterSource(adapter.folder, digest), expected)


def test_the_family_that_the_docs_add_agrees_with_transformers(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    module, row, recipe = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    seed_oss = ModuleType("seed_oss")
    exec(module, vars(seed_oss))
    for name, architecture in eval(f"{{{row}}}", vars(registry) | {"seed_oss": seed_oss}).items():
        monkeypatch.setitem(registry.ARCHITECTURES, name, architecture)
    assert_agrees(build_model(tmp_path, eval(f"{{{recipe}}}")["seed_oss"]))


def test_granite_finds_its_experts_as_published_and_as_renamed(small_model, tmp_path):
    folder = small_model("granite")
    reference_model(folder).save_pretrained(tmp_path, save_original_format=False)
    name = "model.layers.0.block_sparse_moe.{}".format
    assert name("input_linear.weight") in load_file(folder / "model.safetensors")
    assert name("experts.gate_up_proj") in load_file(tmp_path / "model.safetensors")
    assert_agrees(tmp_path, expected=reference_logits(folder, TOKENS))


@pytest.mark.parametrize(
    ("family", "module"), [("mamba", "out_proj"), ("mamba", "dt_proj"), ("mamba2", "out_proj")]
)
def test_an_adapter_that_peft_cannot_run_equals_its_merged_weights(
    copy_of, tmp_path, family, module
):
    folder, name = copy_of(family), f"backbone.layers.0.mixer.{module}"
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    outputs, inputs = shape = tensors[f"{name}.weight"].shape
    a, b = (rng.normal(0, 0.2, size).astype(np.float32) for size in ((8, inputs), (outputs, 8)))
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    pair = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    save_file(pair, tmp_path / "adapter_model.safetensors")
    source = AdapterSource(str(tmp_path), read_adapter(tmp_path, {name: shape}).digest)
    adapted = stretto_logits(folder, TOKENS, source)
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + b @ a
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_allclose(adapted, reference_logits(folder, TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window must be"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types must be a list of 3"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("gemma3", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar must be"),
        ("gemma3", {"text_config": []}, "text_config must be an object"),
        ("mamba", {"hidden_act": "relu"}, "'relu' is not implemented"),
        ("mamba", {"state_size": 8}, "x_proj.weight"),
        ("mamba2", {"num_heads": 7}, "cannot form 7 heads"),
        ("mamba2", {"n_groups": 5}, "in 5 groups"),
        ("mamba2", {"time_step_limit": [2, 1]}, "time_step_limit must be two rising"),
        ("mamba2", {"time_step_limit": 3}, "time_step_limit must be two rising"),
        ("granite", {"num_experts_per_tok": 6}, "6 experts, but has 5"),
        ("granite", {"layer_types": ["mamba", "mlp", "mamba"]}, "layer_types must be"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "cannot share 4 keys"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier layer"),
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit must be 7"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "sets scale_attn_by"),
        ("t5", {"relative_attention_max_distance": 4}, "buckets cannot span 4"),
        ("t5", {"decoder_start_token_id": 203}, "start token 203"),
        ("t5", {"dense_act_fn": "tanh"}, "'tanh' is not implemented"),
        ("flan_t5", {"num_decoder_layers": 3}, "no tensor decoder.block.2"),
    ],
)
def test_a_family_refuses_a_config_that_it_cannot_run(copy_of, family, changes, cause):
    folder = copy_of(family)
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=cause):
        stretto_logits(folder, TOKENS)
