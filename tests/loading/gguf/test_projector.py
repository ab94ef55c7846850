"""A GGUF model with its projector is the model that it was made from, or is refused by name."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from stretto.backends.registry import open_backend
from stretto.config import EngineConfig
from stretto.errors import ConfigError, ModelError
from stretto.loading import hub_client
from stretto.loading.gguf import hub
from stretto.loading.model import load_model
from stretto.loading.source import open_source
from stretto.media.images.gemma4 import Gemma4Images
from stretto.media.images.registry import find_family
from stretto.models.settings import Settings
from tests.loading.gguf.fuzzing import assert_any_value_is_safe
from tests.loading.gguf.projectors import PARTS, SEEING, pair_of
from tests.support.models import random_tokens
from tests.support.vision import (
    build_vision_model,
    stretto_vision_logits,
    varied,
    vision_prompt,
)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return cache(lambda family: build_vision_model(tmp_path_factory.mktemp("m"), SEEING[family]))


class Pair:
    """Contents of its own, for a test to change."""

    def __init__(self, folder, scratch):
        self.folder, self.scratch = folder, scratch
        self.model, self.projector = pair_of(folder, scratch)

    def write(self):
        model = self.model.write(self.scratch / "model.gguf")
        return model, str(self.projector.write(self.scratch / "mmproj.gguf"))

    def logits(self, **options):
        model, mmproj = self.write()
        prompt = vision_prompt(self.folder, PARTS)
        return stretto_vision_logits(model, prompt, mmproj=mmproj, **options)


@pytest.fixture
def pair(seeing, tmp_path):
    return lambda family="idefics3": Pair(seeing(family), tmp_path)


def assert_refused(model, mmproj, cause, named=None):
    """There is no back end, so reaching for one fails the test."""
    with pytest.raises(ModelError, match=cause) as refusal:
        load_model(model, EngineConfig(str(model), mmproj=str(mmproj)), None)
    assert str(named or mmproj) in str(refusal.value)


@pytest.mark.parametrize("device", ["cpu", "torch"])
@pytest.mark.parametrize("family", SEEING)
def test_a_pair_agrees_with_its_safetensors(pair, family, device):
    both = pair(family)
    expected = stretto_vision_logits(both.folder, vision_prompt(both.folder, PARTS))
    np.testing.assert_allclose(both.logits(device=device), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", SEEING)
def test_a_model_without_its_projector_reads_text(pair, family):
    both = pair(family)
    (model, _), prompt = both.write(), vision_prompt(both.folder, [random_tokens(40)])
    expected = stretto_vision_logits(both.folder, prompt)
    logits = stretto_vision_logits(model, prompt._replace(axes=None))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert open_source(model).image_settings() is None


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def test_a_projector_gives_the_image_settings_of_its_original(pair, family):
    both = pair(family)
    if family == "idefics3":
        both.projector.metadata["clip.vision.preproc_image_size"] = 64
    if family.startswith("qwen"):
        both.projector.metadata["clip.vision.image_min_pixels"] = 4 * 36
        both.projector.metadata["clip.vision.image_max_pixels"] = 40 * 36
    source, original = open_source(*both.write()), open_source(both.folder)
    for key, value in original.image_settings().given.items():
        assert source.image_settings().given[key] == pytest.approx(value), key
    assert source.settings().texts("architectures") == original.settings().texts("architectures")


def test_gemma4s_projector_prepares_pictures_as_the_published_processor_does(pair):
    both = pair("gemma4")
    expected = Gemma4Images.read(open_source(both.folder).settings(), Settings({}))
    assert find_family(open_source(*both.write())) == expected


def test_gemma4s_projector_may_hold_an_audio_tower_and_name_no_activation(pair):
    both = pair("gemma4")
    expected = both.logits()
    del both.projector.metadata["clip.use_gelu"]
    both.projector.metadata["clip.audio.projector_type"] = "gemma4a"
    for name in ("a.blk.0.attn_q.weight", "mm.a.input_projection.weight"):
        both.projector.tensors[name] = np.ones((8, 8), np.float32)
    assert np.array_equal(both.logits(), expected)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_any_value_of_a_projectors_key_loads_or_is_refused_in_little_memory(pair, family):
    both = pair(family)
    model, mmproj = both.write()
    assert_any_value_is_safe(both.projector, Path(mmproj), model)


def test_an_older_projector_with_up_and_down_swapped_is_the_same_model(pair):
    both = pair()
    expected, swap = both.logits(), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    both.projector.tensors = {
        ".".join(swap.get(part, part) for part in name.split(".")): values
        for name, values in both.projector.tensors.items()
    }
    assert np.array_equal(both.logits(), expected)


def test_a_quantised_projector_stays_near_its_floats(tmp_path):
    tower = {"hidden_size": 96, "intermediate_size": 64}
    both = Pair(build_vision_model(tmp_path / "m", varied("idefics3", vision=tower)), tmp_path)
    expected = both.logits()
    both.projector = both.projector.stored_as(lambda name: "F32" if "embd" in name else "Q8_0")
    assert 0 < np.median(np.abs(both.logits() - expected)) / np.median(np.abs(expected)) < 0.05
    with pytest.raises(ConfigError, match="already quantised"):
        both.logits(quantize="q4")


def test_the_digest_covers_the_projector(pair):
    def digest(model, mmproj):
        config = EngineConfig(str(model), mmproj=mmproj)
        return load_model(model, config, open_backend("cpu", 1)).digest

    both = pair()
    model, mmproj = both.write()
    digests = {digest(model, None), digest(model, mmproj), digest(model, mmproj)}
    both.projector.tensors["v.post_ln.bias"] = both.projector.tensors["v.post_ln.bias"] + 1
    assert len(digests | {digest(*both.write())}) == 3


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("idefics3", {"projector_type": "pixtral"}, "'pixtral', which is not supported; use one"),
        ("idefics3", {"projector_type": None}, "type None"),
        ("idefics3", {"projector_type": [1, 2]}, "not supported"),
        ("idefics3", {"projector_type": "gemma3"}, "architecture gemma3, but .* is llama"),
        ("idefics3", {"vision.projection_dim": 80}, "model 80 wide, but .* is 72 wide"),
        ("idefics3", {"vision.patch_size": None}, "no clip.vision.patch_size"),
        ("idefics3", {"vision.patch_size": 0}, "clip.vision.patch_size must be"),
        ("idefics3", {"vision.block_count": 2**30}, "no more than the file has tensors for"),
        ("idefics3", {"vision.block_count": 3}, "no tensor v.blk.2"),
        ("idefics3", {"vision.block_count": 1}, "v.blk.1.* has no place"),
        ("idefics3", {"vision.feed_forward_length": 50}, "ffn_up.weight .* has shape"),
        ("idefics3", {"vision.projector.scale_factor": 5}, "mm.model.fc.weight .* has shape"),
        ("idefics3", {"vision.image_mean": [0.5]}, "image_mean must be a list of 3"),
        ("qwen3_vl", {"vision.is_deepstack_layers": None}, "has 0 deepstack layers, but .* 2"),
        ("qwen3_vl", {"vision.is_deepstack_layers": [True]}, "is_deepstack_layers must be"),
        ("gemma4", {"vision.projector.scale_factor": 2**15}, "scale_factor must be at most 8"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused(pair, family, changes, cause):
    both = pair(family)
    metadata = both.projector.metadata | {f"clip.{key}": value for key, value in changes.items()}
    both.projector.metadata = {key: value for key, value in metadata.items() if value is not None}
    assert_refused(*both.write(), cause)


def test_a_file_that_is_no_whole_projector_is_refused(pair, tmp_path):
    model, mmproj = pair().write()
    cut = tmp_path / "cut.gguf"
    cut.write_bytes((tmp_path / "mmproj.gguf").read_bytes()[:-100])
    assert_refused(model, cut, "cut off")
    assert_refused(model, model, "is not a projector")
    assert_refused(model, tmp_path / "config.json", "not a GGUF file")
    assert_refused(model, tmp_path / "absent.gguf", "is not a file")
    assert_refused(model, tmp_path, "is not a file")
    assert_refused(tmp_path / "mmproj.gguf", mmproj, "give this file with --mmproj")


def test_a_projector_is_refused_beside_safetensors(pair):
    both = pair()
    with pytest.raises(ConfigError, match="--mmproj goes with a GGUF model"):
        open_source(both.folder, both.write()[1])


def test_a_projector_on_the_hub_is_fetched_once(monkeypatch, tmp_path):
    from huggingface_hub import constants

    names = ["tiny-F16.gguf", "mmproj-tiny-F16.gguf", "mmproj-tiny-Q8_0.gguf"]
    snapshot, fetched = tmp_path / "models--acme--tiny" / "snapshots" / "abc", []

    def fetch(model, name, revision):
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot / name).unlink(missing_ok=True)
        (snapshot / name).touch()
        fetched.append(name)
        return snapshot

    listing = hub_client.Listing(dict.fromkeys(names, 1), None)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "list_files", lambda *_: listing)
    monkeypatch.setattr(hub_client, "fetch", fetch)
    for tag in ("f16", "F16", names[1]):
        assert hub.resolve_projector(f"acme/tiny:{tag}") == snapshot / names[1]
    assert fetched == [names[1]]
    (snapshot / names[2]).symlink_to(tmp_path / "deleted blob")
    assert hub.resolve_projector("acme/tiny:Q8_0").is_file()
    with pytest.raises(ModelError, match=r"no projector 'Q4_0'.*mmproj-tiny-Q8_0\.gguf"):
        hub.resolve_projector("acme/tiny:Q4_0")
