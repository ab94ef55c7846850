"""Reading tensors in place, against the files that the safetensors package writes."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from stretto.errors import ModelError
from stretto.loading.safetensors import SafetensorsCheckpoint
from tests.support.models import random_tokens, stretto_logits

ONES = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def write_raw(folder, header, padding=0):
    text = json.dumps(header).encode() + b" " * padding
    data = np.ones(2, np.float32).tobytes()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_every_float_type_is_read_as_it_was_written(tmp_path):
    values = torch.randn((37, 61), generator=torch.Generator().manual_seed(0))
    tensors = {"f32": values, "f16": values.half(), "bf16": values.bfloat16()}
    save_file(tensors | {"empty": torch.ones(0)}, tmp_path / "model.safetensors", {"format": "pt"})
    checkpoint = SafetensorsCheckpoint(tmp_path)
    for name, tensor in tensors.items():
        stored = checkpoint.read(name, (37, 61))
        assert stored.format == name
        assert np.array_equal(stored.to_float32(), tensor.float().numpy())


@pytest.mark.parametrize("padding", range(4))
def test_a_tensor_at_any_offset_comes_back_aligned(tmp_path, padding):
    write_raw(tmp_path, {"w": ONES}, padding)
    data = SafetensorsCheckpoint(tmp_path).read("w", (2,)).data
    assert (data.tolist(), data.flags.aligned) == ([1, 1], True)


def test_shards_with_stray_files_beside_them_are_the_same_model(small_model, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(small_model())
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    save_file({"model.norm.weight": torch.zeros(72)}, tmp_path / "model.safetensors")
    (tmp_path / "consolidated.safetensors").write_bytes(b"not even safetensors")
    tokens = random_tokens(20)
    assert np.array_equal(stretto_logits(tmp_path, tokens), stretto_logits(small_model(), tokens))


def test_the_index_decides_which_shard_a_tensor_comes_from(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        tensors = {key: torch.tensor([value]) for key in "xy"}
        save_file(tensors, tmp_path / f"{name}.safetensors")
    write_index(tmp_path, {"x": "b.safetensors", "y": "a.safetensors", "z": "a.safetensors"})
    checkpoint = SafetensorsCheckpoint(tmp_path)
    assert [checkpoint.read(name, (1,)).data.item() for name in "xy"] == [2, 1]
    with pytest.raises(ModelError, match="no tensor z"):
        checkpoint.read("z", (1,))


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"w": "gone.safetensors"}, "Cannot read .*gone.safetensors"),
        ({"w": "../model.safetensors"}, "files in its folder"),
        ({"w": 3}, "files in its folder"),
        (None, "files in its folder"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, weight_map, cause):
    write_index(tmp_path, weight_map)
    with pytest.raises(ModelError, match=cause):
        SafetensorsCheckpoint(tmp_path)


def test_a_file_cut_off_anywhere_is_refused_by_name(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": torch.ones(4)}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match=r"model\.safetensors is cut off"):
            SafetensorsCheckpoint(tmp_path)


def test_a_pointer_left_by_git_is_refused_with_the_cure(tmp_path):
    (tmp_path / "model.safetensors").write_text("version 1\noid sha256:0123\nsize 269060552\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        SafetensorsCheckpoint(tmp_path)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"v": ONES}, "no tensor w"),
        ({"w": ONES | {"shape": [1, 2]}}, r"tensor w .* shape \(1, 2\), but .* \(2,\)"),
        ({"w": ONES | {"dtype": "I32"}}, "tensor w .* is I32"),
        ({"w": ONES | {"shape": [3]}}, "tensor w .* does not fill its shape"),
        ({"w": ONES | {"data_offsets": [-4, 4]}}, "not a safetensors file"),
        ({"w": ONES | {"data_offsets": [0, float("inf")]}}, "not a safetensors file"),
        ({"w": {}}, "not a safetensors file"),
        ([], "not a safetensors file"),
    ],
)
def test_a_tensor_that_is_not_as_expected_is_refused(tmp_path, header, cause):
    write_raw(tmp_path, header)
    with pytest.raises(ModelError, match=cause):
        SafetensorsCheckpoint(tmp_path).read("w", (2,))


def at(start, end):
    return {"dtype": "F32", "shape": [(end - start) // 4], "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"w": at(0, 8), "v": at(4, 8)}, "the tensor 'v' starts at byte"),
        ({"w": at(4, 8)}, "the tensor 'w' starts at byte"),
        ({"w": at(0, 4)}, "4 bytes after its last tensor"),
        ({"w": ONES | {"shape": [-1, -2]}}, "not a safetensors file"),
        ({"w": ONES | {"shape": "2"}}, "not a safetensors file"),
        ({"w": ONES | {"data_offsets": [0.5, 8]}}, "not a safetensors file"),
    ],
)
def test_a_layout_that_the_library_refuses_is_refused(tmp_path, header, cause):
    write_raw(tmp_path, header)
    with pytest.raises(SafetensorError):
        load_file(tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        SafetensorsCheckpoint(tmp_path)


def test_scalars_empty_tensors_and_any_order_are_read_as_the_library_reads_them(tmp_path):
    write_raw(tmp_path, {"w": at(4, 8) | {"shape": []}, "empty": at(4, 4), "v": at(0, 4)})
    theirs, ours = load_file(tmp_path / "model.safetensors"), SafetensorsCheckpoint(tmp_path)
    for name in "wv":
        assert np.array_equal(ours.read(name, theirs[name].shape).data, theirs[name].numpy())


def test_a_tensor_that_the_index_omits_or_misplaces_is_found_in_its_shard(tmp_path):
    save_file({"x": torch.tensor([1.0]), "y": torch.tensor([2.0])}, tmp_path / "a.safetensors")
    save_file({"z": torch.tensor([3.0])}, tmp_path / "b.safetensors")
    write_index(tmp_path, {"x": "b.safetensors", "z": "a.safetensors"})
    checkpoint = SafetensorsCheckpoint(tmp_path)
    assert [checkpoint.read(name, (1,)).data.item() for name in "xyz"] == [1, 2, 3]


def test_an_index_without_any_of_its_shards_gives_way_to_the_single_file(small_model, tmp_path):
    from transformers import AutoModelForCausalLM

    shutil.copytree(small_model(), tmp_path, dirs_exist_ok=True)
    write_index(tmp_path, {"model.norm.weight": "model-00001-of-00002.safetensors"})
    norm = AutoModelForCausalLM.from_pretrained(tmp_path).model.norm.weight.detach().numpy()
    stored = SafetensorsCheckpoint(tmp_path).read("model.norm.weight", norm.shape)
    assert np.array_equal(stored.to_float32(), norm)


@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_prevail(small_model, tmp_path, name):
    from transformers import AutoModelForCausalLM

    shutil.copytree(small_model(), tmp_path, dirs_exist_ok=True)
    tuned = {key: value + 1 for key, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(tuned, tmp_path / "tuned.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tuned, "tuned.safetensors")}
    (tmp_path / "tuned.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))
    norm = AutoModelForCausalLM.from_pretrained(tmp_path).model.norm.weight.detach().numpy()
    stored = SafetensorsCheckpoint(tmp_path).read("model.norm.weight", norm.shape)
    assert np.array_equal(stored.to_float32(), norm)
    assert np.array_equal(norm, tuned["model.norm.weight"].float())


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "model.bin", 5])
def test_a_config_may_name_only_safetensors_in_its_folder(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": name}))
    with pytest.raises(ModelError, match="transformers_weights is"):
        SafetensorsCheckpoint(tmp_path)
