"""Start-up choices are checked before anything loads."""

import pytest

from stretto.config import EngineConfig, format_bytes, parse_bytes, parse_lora
from stretto.errors import ConfigError


@pytest.mark.parametrize(
    ("size", "count"),
    [(4096, 4096), ("10B", 10), ("512MB", 512_000_000), (" 1.5 gib ", 3 * 2**29), ("2Ki", 2048)],
)
def test_a_size_is_read_in_decimal_or_binary_units(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize("size", ["", "GiB", "-1GiB", "1,5GB", "2 gallons", True])
def test_anything_else_is_not_a_size(size):
    with pytest.raises(ConfigError, match="is not a size"):
        parse_bytes(size)


@pytest.mark.parametrize("size", ["1023 B", "1.0 KiB", "1.5 MiB", "2048.0 GiB"])
def test_a_size_is_written_as_it_is_read(size):
    assert format_bytes(parse_bytes(size)) == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantize", "q3"),
        ("kv_cache_dtype", "f64"),
        ("policy", "fastest"),
        ("device", "abacus"),
        ("threads", 0),
        ("threads", 10**6),
        ("threads", True),
        ("max_model_len", -1),
        ("max_num_seqs", "8"),
        ("max_num_batched_tokens", 0),
        ("cache_memory", "0GiB"),
        ("pause_timeout", 0),
        ("pause_timeout", float("nan")),
        ("pause_timeout", "60"),
        ("logits_processors", "module:Class"),
    ],
)
def test_a_bad_choice_is_refused_with_its_name_and_value(name, value):
    with pytest.raises(ConfigError, match=f"^{name} must") as caught:
        EngineConfig("model", **{name: value})
    assert str(value) in str(caught.value)


def test_adapters_are_named_by_a_mapping_or_by_strings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = {"a": "runs/r=8", "b": str(tmp_path)}
    assert parse_lora(["a=runs/r=8", "b=~"]) == expected
    assert parse_lora({"a": "runs/r=8", "b": tmp_path}) == expected


@pytest.mark.parametrize("given", [["path"], ["=path"], ["a="], ["a=x", "a=y"], {"a": None}, 5])
def test_an_adapter_needs_a_folder_and_a_name_of_its_own(given):
    with pytest.raises(ConfigError, match=r"^lora"):
        parse_lora(given)


def test_the_cache_size_is_left_to_the_engine_unless_given():
    assert EngineConfig("model").cache_bytes is None
    assert EngineConfig("model", cache_memory="1GiB").cache_bytes == 2**30


@pytest.mark.parametrize("name", ["enable_prefix_caching", "trust_control_tokens"])
def test_a_switch_given_as_text_is_refused(name):
    with pytest.raises(ConfigError, match=f"{name} must be True or False"):
        EngineConfig("model", **{name: "false"})
