"""An adapter is read as PEFT applies it, or it is refused."""

import dataclasses
import json

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

from stretto.errors import ModelError
from stretto.loading.adapter import read_adapter
from tests.peft_folders import adaptable, save_adapter

WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def read(folder):
    return read_adapter(folder, adaptable())


def set_options(folder, **options):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def set_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: data for name, data in tensors.items() if data is not None}, folder / WEIGHTS)


@pytest.fixture
def folder(tmp_path):
    save_adapter(tmp_path)
    return tmp_path


@pytest.mark.filterwarnings("ignore:.*did not match any")
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_alpha": 5, "lora_dropout": 0.5, "dtype": torch.bfloat16},
        {
            # The first match wins, and a part of a word is no match.
            "rank_pattern": {"proj": 7, "layers.0.self_attn.q_proj": 3, "q_proj": 2},
            "alpha_pattern": {r"^model\.layers\.1\..*": 32, "^up_proj": 9, "(up|down)_proj": 1.5},
            "use_rslora": True,
        },
        {"target_modules": r".*\.1\.mlp\.(up|gate)_proj", "dtype": torch.float16},
        {"target_modules": ["k_proj", "v_proj"], "layers_to_transform": 0},
        {"target_modules": None, "exclude_modules": ["1.self_attn.v_proj"]},
        *({"init_lora_weights": way} for way in (False, "gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_each_module_adds_what_it_adds_in_peft(tmp_path, options):
    model = save_adapter(tmp_path, **options).float().base_model.model
    expected = {
        name: layer.get_delta_weight("default").detach().numpy()
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }
    modules = read(tmp_path).modules
    assert {module.name for module in modules} == set(expected)
    for module in modules:
        delta = module.scale * module.b.to_float32() @ module.a.to_float32()
        np.testing.assert_allclose(delta, expected[module.name], atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": [], "target_parameters": ["up_proj.weight"]}, "target_parameters"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [(0, 1), (0, 1)]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(tmp_path, options, cause):
    save_adapter(tmp_path, **options)
    with pytest.raises(ModelError, match=cause):
        read(tmp_path)


def test_every_variant_that_peft_knows_is_refused_even_with_an_empty_config(folder):
    fields = dataclasses.fields(peft.LoraConfig)
    variants = [field.name for field in fields if field.metadata.get("is_lora_variant")]
    assert "kasa_config" in variants
    for name in [*variants, "an_option_of_the_future"]:
        set_options(folder, **{name: {}})
        with pytest.raises(ModelError, match=name):
            read(folder)
        set_options(folder, **{name: None})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"r": 8}, r"shape \(4, 96\).*imply \(8, 96\)"),
        ({"r": 0}, "no valid"),
        ({"lora_alpha": "16"}, "no valid"),
        ({"lora_alpha": float("nan")}, "no valid"),
        ({"rank_pattern": {"(": 2}}, "no valid"),
        ({"target_modules": ["c_attn"]}, "leave out"),
        ({"exclude_modules": ".*q_proj"}, "q_proj.*leave out"),
        ({"target_modules": ["mlp.down_proj"], "layers_to_transform": [1]}, "0.mlp.down_proj"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(folder, options, cause):
    set_options(folder, **options)
    with pytest.raises(ModelError, match=cause):
        read(folder)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        (f"{Q_PROJ}.lora_B.weight", None, "lora_B is missing"),
        (f"{Q_PROJ}.lora_B.weight", np.zeros((32, 4), "f4"), "has shape"),
        (f"{Q_PROJ}.lora_A.weight", np.full((4, 64), np.inf, "f2"), "NaN or infinity"),
        (f"{Q_PROJ}.lora_A.weight", np.zeros((4, 64), "i1"), "is I8"),
        (f"{Q_PROJ}.base_layer.weight", np.zeros((64, 64), "f4"), "base_layer"),
        (f"{Q_PROJ.replace('0', '2')}.lora_A.weight", np.zeros((4, 64), "f4"), "layers.2"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused(folder, name, data, cause):
    set_tensors(folder, {name: data})
    with pytest.raises(ModelError, match=cause):
        read(folder)


def test_weights_that_are_cut_off_empty_or_pickled_are_refused(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut off"):
        read(folder)
    save_file({}, folder / WEIGHTS)
    with pytest.raises(ModelError, match="no module matches"):
        read(folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(ModelError, match=f"has no {WEIGHTS}"):
        read(folder)


def test_the_digest_follows_weights_and_scales_and_nothing_else(folder):
    digests = [read(folder).digest]
    set_options(folder, lora_dropout=0.1, base_model_name_or_path="elsewhere")
    assert read(folder).digest == digests[0]
    set_options(folder, lora_alpha=9)
    digests.append(read(folder).digest)
    weight = load_file(folder / WEIGHTS)[f"{Q_PROJ}.lora_B.weight"].copy()
    weight[-1, -1] += 1e-3
    set_tensors(folder, {f"{Q_PROJ}.lora_B.weight": weight})
    assert len({*digests, read(folder).digest}) == 3


def test_what_was_read_outlives_its_file(folder):
    module = read(folder).modules[0]
    expected = module.a.to_float32()
    (folder / WEIGHTS).write_bytes(bytes((folder / WEIGHTS).stat().st_size))
    np.testing.assert_array_equal(module.a.data, expected)


def test_a_fused_layer_cannot_be_adapted_both_whole_and_in_part(folder):
    """nomic-embed's checkpoint has one layer for what transformers holds as three."""
    whole, part = "encoder.layers.0.attn.Wqkv", "layers.0.self_attn.k_proj"
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')

    def read_with(outputs):
        shapes = {f"{name}.lora_A.weight": (2, 8) for name in outputs}
        shapes |= {f"{name}.lora_B.weight": (count, 2) for name, count in outputs.items()}
        save_file({name: np.ones(shape, "f4") for name, shape in shapes.items()}, folder / WEIGHTS)
        return [(m.name, m.first_output) for m in read_adapter(folder, {whole: (24, 8)}).modules]

    assert (read_with({whole: 24}), read_with({part: 8})) == ([(whole, 0)], [(whole, 8)])
    with pytest.raises(ModelError, match="one layer of this model"):
        read_with({whole: 24, part: 8})
