"""The profiler names every family's ops, and counts the work that their equations need."""

import math

import pytest

from benchmarks import unscheduled
from stretto.backends.native.limits import Limits
from stretto.backends.native.work import Work
from stretto.config import EngineConfig
from stretto.stages.host import Host
from tests.support.models import FAMILIES, encoder_input, random_tokens

TOKENS = 50
NAMES = {
    "llama": {"qkv 120x72", "attention", "output 72x72", "gate_up 200x72", "down 72x100"},
    "qwen3": {"qkv 480x72", "norm", "rope"},
    "mamba": {"conv", "scan"},
    "granite": {"router 5x72", "experts"},
    "t5": {"qkv 150x72", "encoder_attention", "kv 100x72", "q 50x72", "cross_attention"},
}


@pytest.fixture
def profile(small_model, monkeypatch):
    def costs(family, enabled=True, **options):
        folder = small_model(family)
        config = EngineConfig(str(folder), threads=1, cache_memory="8MiB", **options)
        host = Host(config)
        monkeypatch.setattr(unscheduled, "Host", lambda _: host)
        host.backend.profiler.enabled = enabled
        unscheduled.prompt_logits(config, random_tokens(TOKENS), encoder_input(folder))
        return host.backend.profiler.costs(0, math.inf)

    return costs


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_its_ops_named_and_timed(profile, family):
    costs = profile(family)
    assert NAMES.get(family, set()) | {"head 203x72"} < set(costs)
    assert all(cost.seconds >= 0 for cost in costs.values())


def test_nothing_is_kept_when_it_is_off(profile):
    assert profile("llama", enabled=False) == {}


@pytest.mark.parametrize("quantize", [None, "q8"])
def test_products_count_their_multiply_adds_in_their_own_type(profile, quantize):
    work, macs = profile("llama", quantize=quantize)["down 72x100"].work, 2 * TOKENS * 72 * 100
    assert (work.int8_macs, work.float_macs) == ((macs, 0) if quantize else (0, macs))


def test_attention_counts_only_the_positions_in_its_window(profile):
    seen = sum(0 <= query - key < 37 for query in range(TOKENS) for key in range(TOKENS))
    work = profile("mistral")["attention"].work
    assert work.float_macs == 2 * seen * 2 * 6 * 32  # layers, scores and sums, heads, dimension
    assert work.read_bytes == 2 * TOKENS * 2 * 2 * 32 * 2  # keys and values of two heads, in f16


def test_the_slowest_limit_binds():
    limits = Limits(read_gb_s=10, int8_gmac_s=400, fp32_gmac_s=100)
    assert limits.least_time(Work(1e9, int8_macs=4e9)) == (0.1, "read")
    assert limits.least_time(Work(1e9, int8_macs=8e10)) == (0.2, "int8")
