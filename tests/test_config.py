"""Start-up choices are checked before anything loads."""

import pytest

from stretto.config import EngineConfig, format_bytes, parse_bytes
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
        ("logits_processors", "module:Class"),
    ],
)
def test_a_bad_choice_is_refused_with_its_name_and_value(name, value):
    with pytest.raises(ConfigError, match=f"^{name} must") as caught:
        EngineConfig("model", **{name: value})
    assert str(value) in str(caught.value)


def test_the_cache_size_is_left_to_the_engine_unless_given():
    assert EngineConfig("model").cache_bytes is None
    assert EngineConfig("model", cache_memory="1GiB").cache_bytes == 2**30
