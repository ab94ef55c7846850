"""Each family that sees against transformers, on both back ends."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from stretto.backends.torch.ops import TorchOps
from stretto.engine.request import AdapterSource
from stretto.errors import ModelError
from stretto.loading.adapter import read_adapter
from stretto.loading.source import open_source
from stretto.models.encoder import EncoderInput
from stretto.models.idefics3 import read_idefics3
from stretto.models.qwen3_vl import Qwen3VLTower, read_qwen3_vl
from stretto.models.settings import Settings
from tests.support.isas import keep_inputs_in_float32
from tests.support.models import FAMILIES, Recipe, edit_config, random_tokens
from tests.support.vision import (
    LEVELS,
    VISION_FAMILIES,
    Picture,
    build_vision_model,
    reference_vision_logits,
    reference_vision_model,
    rename_tensors,
    stretto_vision_logits,
    varied,
    vision_prompt,
)

PARTS = [random_tokens(7), Picture(1), [5], Picture(2), random_tokens(30, 1)]
PARTS += [Picture(3, (1, 13)), [6], Picture(4, (7, 1)), random_tokens(9, 2)]
VARIANTS = {
    "smolvlm": Recipe("smolvlm", VISION_FAMILIES["idefics3"].settings),
    "qwen3_5_moe": replace(
        varied("qwen3_5", FAMILIES["qwen3_5_moe"].settings), model_type="qwen3_5_moe"
    ),
    "idefics3 tied": varied("idefics3", tie_word_embeddings=True),
    "idefics3 with one layer": varied("idefics3", vision={"num_hidden_layers": 1}),
    # The sides of SmolVLM-2.2B and of Idefics3-8B.
    "idefics3 of 27 patches": varied("idefics3", vision={"image_size": 81}, scale_factor=3),
    "idefics3 of 26 patches": varied("idefics3", vision={"image_size": 78}, scale_factor=13),
    "gemma3 by nines": varied("gemma3", vision={"image_size": 45, "hidden_act": "gelu"}),
    "gemma3 with a long window": varied("gemma3", {"sliding_window": 40}),
    # Published towers have heads of 72.
    "gemma3 with wide heads": varied("gemma3", vision={"hidden_size": 216}),
    "qwen3_vl with wide heads": varied("qwen3_vl", vision={"hidden_size": 216}),
    "qwen3_vl tied": varied("qwen3_vl", tie_word_embeddings=True),
    "qwen3_vl with no taps": varied("qwen3_vl", vision={"deepstack_visual_indexes": []}),
    "qwen3_vl tapped last": varied("qwen3_vl", vision={"deepstack_visual_indexes": [3]}),
    "qwen3_vl by nines": varied(
        "qwen3_vl", vision={"spatial_merge_size": 3, "temporal_patch_size": 1}
    ),
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    @cache
    def folder(family, dtype="float32"):
        return build_vision_model(tmp_path_factory.mktemp(family), VISION_FAMILIES[family], dtype)

    return folder


@pytest.fixture
def copy_of(seeing, tmp_path):
    return lambda family: shutil.copytree(seeing(family), tmp_path / family)


def expected_of(folder, parts=PARTS, adapter=None):
    return reference_vision_logits(folder, vision_prompt(folder, parts), adapter)


def logits_of(folder, parts=PARTS, adapter=None, **options):
    return stretto_vision_logits(folder, vision_prompt(folder, parts), adapter, **options)


def assert_agrees(folder, parts=PARTS, adapter=None, expected=None):
    if expected is None:
        expected = expected_of(folder, parts, adapter)
    assert expected.std() >= 1
    for device in ("torch", "cpu"):
        logits = logits_of(folder, parts, adapter, device=device)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3, err_msg=device)


def edit_section(folder, section, *dropped, **changes):
    values = json.loads((folder / "config.json").read_text())[section]
    kept = {key: value for key, value in values.items() if key not in dropped}
    edit_config(folder, **{section: kept | changes})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_agrees_with_transformers_in_any_stored_type(seeing, monkeypatch, family, dtype):
    keep_inputs_in_float32(monkeypatch)
    assert_agrees(seeing(family, dtype))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_family_agrees_on_text_alone_and_on_a_picture_alone(seeing, family):
    assert_agrees(seeing(family), [random_tokens(40)])
    assert_agrees(seeing(family), [Picture(0)])


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_agrees_with_transformers(tmp_path, variant):
    assert_agrees(build_vision_model(tmp_path, VARIANTS[variant]), PARTS[:5])


def without(op, keep):
    """The op, switched off where `keep` does not hold of its arguments."""
    return lambda ops, x, *a, **k: op(ops, x, *a, **k) if keep(*a, **k) else x


@pytest.mark.parametrize(
    ("family", "op", "keep"),
    [
        *((family, "splice", lambda **_: False) for family in VISION_FAMILIES),
        *(
            (family, "layer_norm", lambda _: False)
            for family in VISION_FAMILIES
            if "gemma4" not in family
        ),
        ("gemma4", "limit", lambda least, most: False),
        ("gemma4", "rope", lambda rotary: rotary.first == 0),
        ("qwen3_vl", "splice", lambda column, add: not add),
        ("qwen3_vl", "splice", lambda column, add: column < 2 * 72),
        ("qwen3_vl", "rope", lambda rotary: 2 in rotary.axes),  # the decoder's alone
    ],
)
def test_the_comparison_would_notice_an_op_switched_off(seeing, monkeypatch, family, op, keep):
    monkeypatch.setattr(TorchOps, op, without(getattr(TorchOps, op), keep))
    folder = seeing(family)
    assert np.abs(logits_of(folder, device="torch") - expected_of(folder)).max() > 0.5


def test_the_comparison_would_notice_qwen3_vl_without_its_axes_or_its_table(seeing, monkeypatch):
    folder = seeing("qwen3_vl")
    prompt, expected = vision_prompt(folder, PARTS), expected_of(folder)
    for axes in (None, np.ascontiguousarray(prompt.axes[:, [0, 2, 1]])):
        errors = np.abs(stretto_vision_logits(folder, prompt._replace(axes=axes)) - expected)
        assert errors[:7].max() < 1e-3
        assert errors.max() > 0.5
    positions = Qwen3VLTower._positions
    monkeypatch.setattr(Qwen3VLTower, "_positions", lambda *a: positions(*a)[::-1].copy())
    assert np.abs(logits_of(folder) - expected).max() > 0.1


def test_the_comparison_would_notice_gemma3_reading_a_picture_causally(seeing, monkeypatch):
    start = TorchOps.__init__
    monkeypatch.setattr(
        TorchOps, "__init__", lambda ops, batch, *a: start(ops, batch._replace(atomic=()), *a)
    )
    folder = seeing("gemma3")
    errors = np.abs(logits_of(folder, device="torch") - expected_of(folder))
    assert errors[:7].max() < 1e-3
    assert errors.max() > 0.5


@pytest.mark.parametrize(("quantize", "most_error"), [("q8", 0.1), ("q4", 0.75)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_quantised_family_stays_near_its_floats(seeing, family, quantize, most_error):
    expected = logits_of(seeing(family))
    for device in ("cpu", "torch"):
        logits = logits_of(seeing(family), device=device, quantize=quantize)
        error = np.median(np.abs(logits - expected)) / np.median(np.abs(expected))
        assert 0 < error < most_error, device


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_an_adapter_on_the_tower_and_the_decoder_agrees_with_peft(seeing, tmp_path, family):
    import torch
    from peft import LoraConfig, get_peft_model

    model = reference_vision_model(seeing(family))
    shapes = {
        name: tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=2, target_modules=list(shapes), init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(tmp_path)
    adapter = AdapterSource(str(tmp_path), read_adapter(tmp_path, shapes).digest)
    assert_agrees(seeing(family), adapter=adapter)
    assert (
        np.abs(logits_of(seeing(family), adapter=adapter) - logits_of(seeing(family))).max() > 0.5
    )


@pytest.mark.parametrize("outer", ["", "model."])
@pytest.mark.parametrize("inner", ["", "vision_model."])
def test_gemma3_finds_its_tower_under_each_name_that_it_has_had(copy_of, outer, inner):
    def rename(name):
        name = name.removeprefix("model.").replace("vision_model.", "")
        name = name.replace("language_model.model.", "language_model.")
        name = name.replace("language_model.", "language_model." + ("" if outer else "model."))
        return outer + name.replace("vision_tower.", f"vision_tower.{inner}")

    folder = copy_of("gemma3")
    expected = expected_of(folder)
    rename_tensors(folder, rename)
    np.testing.assert_allclose(logits_of(folder), expected, rtol=0, atol=1e-3)
    assert open_source(folder).image_settings() is not None


def test_qwen3_5_may_have_the_names_that_some_releases_of_transformers_saved(copy_of):
    def rename(name):
        name = name.replace("language_model.", "language_model." * 3)
        return name.replace("model.visual.", "model.language_model.visual.")

    folder = copy_of("qwen3_5")
    expected = expected_of(folder)
    rename_tensors(folder, rename)
    np.testing.assert_allclose(logits_of(folder), expected, rtol=0, atol=1e-3)
    assert open_source(folder).image_settings() is not None


def test_qwen3_5_under_the_names_of_mlx_is_refused_since_its_norms_differ_too(copy_of):
    folder = copy_of("qwen3_5")
    rename_tensors(folder, lambda n: n.replace("model.language_model.", "language_model.model."))
    with pytest.raises(ModelError, match=r"have language_model\.model\.embed_tokens.* MLX"):
        logits_of(folder)


def test_gemma3_without_its_tower_is_a_text_model(copy_of):
    folder, parts = copy_of("gemma3"), [random_tokens(40)]
    prompt, expected = vision_prompt(folder, parts), expected_of(folder, parts)
    rename_tensors(folder, lambda name: name if "language_model" in name else None)
    edit_config(folder, vision_config={"model_type": "siglip_vision_model"})
    np.testing.assert_allclose(stretto_vision_logits(folder, prompt), expected, rtol=0, atol=1e-3)
    assert open_source(folder).image_settings() is None


def test_qwen3_vl_reads_its_rotations_in_the_published_form(copy_of):
    folder = copy_of("qwen3_vl")
    expected = expected_of(folder)
    scaling = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [9, 6, 5]}
    edit_section(folder, "text_config", "rope_parameters", rope_scaling=scaling, rope_theta=100)
    edit_section(folder, "vision_config", "rope_parameters", model_type="qwen3_vl")
    np.testing.assert_allclose(logits_of(folder), expected, rtol=0, atol=1e-3)


def test_what_a_config_leaves_out_is_as_transformers_has_it():
    from transformers import Idefics3Config, Qwen3VLConfig

    theirs = Idefics3Config(text_config={"model_type": "llama"}, vision_config={"image_size": 64})
    brief = {"text_config": {}, "vision_config": {"image_size": 64}}
    ours, whole = (read_idefics3(Settings(each), None) for each in (brief, theirs.to_dict()))
    assert ours.vision == whole.vision
    assert replace(ours.text, rope=None, norm_eps=0) == replace(whole.text, rope=None, norm_eps=0)
    whole = Qwen3VLConfig().to_dict()
    ours, whole = (read_qwen3_vl(Settings(whole | c), None) for c in ({"vision_config": {}}, {}))
    assert replace(ours, text=None) == replace(whole, text=None)


def test_a_tile_of_smolvlm_costs_about_a_thousand_tokens():
    """Its tower does 106 billion multiplications on one, and its decoder 106 million a token."""
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    text |= {"num_attention_heads": 9, "num_key_value_heads": 3}
    vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    settings = Settings({"text_config": text, "vision_config": vision, "scale_factor": 4})
    config = read_idefics3(settings, None)
    assert 950 < config.vision.tower.cost(EncoderInput("", None, 64), config.text) < 1050


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_tower_refuses_a_picture_that_is_not_its_tokens(seeing, family):
    prompt = vision_prompt(seeing(family), [Picture(0)])
    (source,) = prompt.media
    for data, tokens in ((source.data[1:], source.tokens), (source.data, source.tokens - 1)):
        media = [EncoderInput.of(data, tokens, 0, LEVELS)]
        with pytest.raises(ValueError, match="tokens of"):
            stretto_vision_logits(seeing(family), prompt._replace(media=media))


def test_image_settings_come_from_either_file(copy_of, small_model):
    folder = copy_of("idefics3")
    assert open_source(folder).image_settings().given["size"] == {"longest_edge": 64}
    newer = {"image_seq_len": 9, "image_processor": {"size": {"longest_edge": 96}}}
    (folder / "processor_config.json").write_text(json.dumps(newer))
    settings = open_source(folder).image_settings()
    assert (settings.count("image_seq_len"), settings.given["size"]) == (9, {"longest_edge": 96})
    assert open_source(small_model("llama")).image_settings() is None


@pytest.mark.parametrize(
    ("family", "section", "changes", "cause"),
    [
        ("idefics3", "text_config", {"model_type": "phi3"}, "must be llama"),
        ("idefics3", "vision_config", {"num_attention_heads": 5}, "cannot form 5 heads"),
        ("idefics3", "vision_config", {"image_size": 33}, "11 by 11 patches cannot form squares"),
        ("idefics3", "vision_config", {"image_size": 2}, "0 by 0 patches"),
        ("idefics3", "vision_config", {"num_hidden_layers": 3}, "no tensor .*encoder.layers.2"),
        ("idefics3", "vision_config", {"hidden_act": "quick_gelu"}, "not implemented"),
        ("gemma3", "vision_config", {"image_size": 36}, "cannot form 25 tokens"),
        ("qwen3_vl", "vision_config", {"num_heads": 6}, "cannot turn on two axes"),
        ("qwen3_vl", "vision_config", {"num_position_embeddings": 80}, "must be a square"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [0, 4]}, "rising layers"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": 1}, "rising layers"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [0, 1, 2]}, "fewer than"),
        ("qwen3_vl", "text_config", {"rope_scaling": {"mrope_section": [1]}}, "mrope_section"),
    ],
)
def test_a_family_refuses_a_config_that_it_cannot_run(copy_of, family, section, changes, cause):
    folder = copy_of(family)
    prompt = vision_prompt(folder, [[1]])
    edit_section(folder, section, **changes)
    with pytest.raises(ModelError, match=cause):
        stretto_vision_logits(folder, prompt)
