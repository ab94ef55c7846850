"""Each RoPE scaling type against transformers, wherever the config keeps it."""

import shutil

import numpy as np
import pytest

from stretto.errors import ModelError
from tests.support.models import edit_config, random_tokens, reference_logits, stretto_logits
from tests.support.stages import open_stage

TOKENS = random_tokens(100)
THETA = {"rope_theta": 500.0}
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 16).tolist(),
    "long_factor": np.linspace(1.5, 9, 16).tolist(),
    **ORIGINAL,
}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": LLAMA3 | ORIGINAL,
    "yarn": YARN,
    "yarn with its own ramp": YARN | {"beta_fast": 6.0, "beta_slow": 0.5, "truncate": False},
    "yarn with a magnitude": YARN | {"attention_factor": 0.8},
    "yarn with mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "longrope": LONGROPE,
    "longrope with a factor": LONGROPE | {"factor": 2.0},
}


@pytest.fixture
def folder(small_model, tmp_path):
    shutil.copytree(small_model("mistral"), tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, "rope_parameters", sliding_window=None)
    return tmp_path


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", SCALINGS)
def test_a_scaling_gives_the_same_model_in_every_place(folder, name):
    scaling = SCALINGS[name]
    unscaled = stretto_logits(folder, TOKENS)
    edit_config(folder, rope_parameters=scaling | THETA)
    expected = reference_logits(folder, TOKENS)
    assert np.abs(expected - unscaled).max() > 0.5
    assert_close(stretto_logits(folder, TOKENS, max_model_len=100, device="torch"), expected)
    logits = stretto_logits(folder, TOKENS, max_model_len=100)
    assert_close(logits, expected)

    older = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    for place in ({"rope_scaling": scaling}, {"rope_scaling": older}, scaling):
        edit_config(folder, "rope_parameters", "rope_scaling", **THETA, **place)
        assert np.array_equal(stretto_logits(folder, TOKENS, max_model_len=100), logits)


def test_an_original_context_at_the_top_level_wins_as_in_transformers(folder):
    edit_config(folder, rope_parameters=YARN | THETA, original_max_position_embeddings=16)
    assert_close(stretto_logits(folder, TOKENS), reference_logits(folder, TOKENS))


def test_longrope_takes_its_long_factors_only_for_a_longer_context(folder):
    edit_config(folder, rope_parameters=LONGROPE | THETA)
    # transformers chooses by the length of its input.
    short, long = reference_logits(folder, TOKENS[:60]), reference_logits(folder, TOKENS)[:60]
    assert np.abs(short - long).max() > 0.5
    for asked, expected in ((None, short), (64, short), (65, long)):
        assert_close(stretto_logits(folder, TOKENS[:60], max_model_len=asked), expected)
    default, same, longer = (open_stage(folder, max_model_len=n).info for n in (None, 64, 65))
    assert default.max_model_len == 64
    assert default.system_fingerprint == same.system_fingerprint != longer.system_fingerprint


def test_yarn_extends_the_context(folder):
    edit_config(folder, rope_scaling=YARN | {"original_max_position_embeddings": 512})
    assert open_stage(folder).info.max_model_len == 8 * 512


@pytest.mark.parametrize("place", ["rope_parameters", "rope_scaling", None])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, "'dynamic' is not implemented"),
        ({"type": "mrope"}, "'mrope' is not implemented"),
        ({"partial_rotary_factor": 0.5}, "only part of each head"),
        ({"rope_type": "linear"}, "is no factor"),
        ({"rope_type": "linear", "factor": 0}, "factor must be"),
        (LLAMA3 | {"factor": 0}, "factor must be"),
        (YARN | {"factor": 0}, "factor must be"),
        (YARN | {"beta_fast": 0}, "beta_fast must be"),
        (YARN | {"rope_theta": 1}, "rope_theta must be"),
        ({"rope_theta": 0}, "rope_theta must be"),
        (LONGROPE | {"short_factor": [1.0]}, "short_factor must be a list of 16"),
        (LONGROPE | {"short_factor": [0.0] * 16}, "short_factor must be"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(folder, place, settings, cause):
    edit_config(folder, **({place: settings} if place else settings))
    with pytest.raises(ModelError, match=cause):
        open_stage(folder)
