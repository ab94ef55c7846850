"""A model's small files are read however they were saved, and a bad one is named."""

import json

import pytest

from stretto.errors import ModelError
from stretto.loading.folder import GenerationDefaults, read_generation_defaults, read_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_with_or_without_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"é":\r\n 1}', encoding)
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("data", "reason"),
    [(None, "missing"), (b'{"a":', "valid JSON"), (b"[]", "JSON object"), (b"\xe9", "UTF-8")],
)
def test_a_bad_file_is_named(tmp_path, data, reason):
    if data is not None:
        (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(ModelError, match=rf"a\.json .*{reason}"):
        read_json(tmp_path / "a.json")


@pytest.fixture
def defaults(tmp_path):
    def read(config, generation=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return read_generation_defaults(tmp_path)

    return read


def test_sampling_defaults_come_from_the_generation_config_whatever_do_sample_says(defaults):
    generation = {"do_sample": False, "temperature": 0.6, "top_k": 20.0, "top_p": None}
    assert defaults({"min_p": 0.1}, generation) == GenerationDefaults(temperature=0.6, top_k=20)


def test_the_config_stands_in_for_a_missing_generation_config(defaults):
    assert defaults({"repetition_penalty": 1.1}) == GenerationDefaults(repetition_penalty=1.1)


def test_every_end_token_that_is_named_counts(defaults):
    config = {"eos_token_id": 0, "text_config": {"eos_token_id": 5}}
    assert defaults(config, {"eos_token_id": [2, 7, -1]}).end_token_ids == {0, 2, 5, 7}


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_p", 7), ("eos_token_id", "</s>"), ("suppress_tokens", 3), ("suppress_tokens", ["a"])],
)
def test_a_bad_default_is_blamed_on_the_file_and_not_on_a_request(defaults, name, value):
    with pytest.raises(ModelError, match=rf"generation_config\.json, {name}"):
        defaults({}, {name: value})
