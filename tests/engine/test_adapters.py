"""Adapters are held like any other state: charged once, pinned while used, and then evictable."""

import random

import pytest

from stretto.engine.policies import POLICIES
from tests.support.simulation import MODELS, Simulation
from tests.support.stages import assert_whole


def names(spans):
    return [name for name, _, _ in spans]


def test_an_adapter_is_charged_and_loaded_once_for_all_its_requests():
    sim = Simulation(adapter_bytes=10)
    for index, adapter in enumerate(["x", "x", None, "y", "x"]):
        sim.add(str(index), [index], adapter)
    assert len(sim.step()) == 5
    assert sim.ledger.held_bytes == 5 + 2 * 10
    sim.drain()
    sim.assert_all_right()
    assert sim.loads == ["x", "y"]


def test_an_idle_adapter_stays_until_its_room_is_wanted_least_recently_used_first():
    sim = Simulation(21, adapter_bytes=10)
    for index, adapter in enumerate("xyxzxy"):
        sim.add(str(index), [index], adapter)
        sim.drain()
        assert_whole(sim.cache)
    assert sim.loads == ["x", "y", "z", "y"]
    sim.add("long", range(20 * 16))
    sim.drain()
    assert not any(adapter.charged for adapter in sim.adapters.values())


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_that_waits_for_an_adapter_does_not_block_those_behind_it(policy):
    sim = Simulation(15, adapter_bytes=10, policy=policy)
    for name, adapter in [("first", "x"), ("waits", "y"), ("same", "x"), ("plain", None)]:
        sim.add(name, [1], adapter)
    assert names(sim.step()) == ["first", "same", "plain"]
    sim.drain()
    sim.assert_all_right()
    assert (sim.loads, sim.roster.pauses) == (["x", "y"], 0)


@pytest.mark.parametrize(("policy", "runs"), [("max-utilization", "urgent"), ("no-evict", "old")])
def test_only_max_utilization_takes_an_adapters_room_for_an_urgent_request(policy, runs):
    sim = Simulation(15, adapter_bytes=10, policy=policy)
    sim.add("old", [1], "x")
    sim.step()
    sim.add("urgent", [1], "y", priority=-1)
    assert names(sim.step()) == [runs]
    sim.drain()
    sim.assert_all_right()


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("cache_bytes", [11, 12, 13])
def test_a_request_never_pauses_in_vain_those_that_it_let_by(cache_bytes, depth):
    sim = Simulation(cache_bytes, state=MODELS["recurrent"], adapter_bytes=10, budget=8)
    sim.add("peer", [1], "x", max_tokens=60)
    sim.add("waits", [2], "y")
    for index in range(4):
        sim.add(str(index), [3 + index] * 50, priority=1)
    sim.drain(depth)
    sim.assert_all_right()
    assert sim.roster.pauses <= 4


def test_an_urgent_request_takes_an_adapters_room_beside_one_of_its_own_rank():
    sim = Simulation(15, adapter_bytes=10)
    sim.add("peer", [1])
    sim.add("lax", [2], "x", priority=1)
    sim.step()
    sim.add("urgent", [3], "y")
    assert names(sim.step()) == ["peer", "urgent"]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_adapters_and_priorities_take_turns_without_thrashing(model, depth):
    for seed in range(3):
        rng, state = random.Random(seed), MODELS[model]
        options = {"adapter_bytes": 9, "budget": 24, "share_prefixes": seed % 2 == 0}
        longest = Simulation(state=state, **options).cache.bytes_for(100)
        sim = Simulation(state=state, cache_bytes=longest + 9 + seed % 3, **options)
        needed = 0
        for index in range(12):
            prompt, adapter = [index] * rng.randint(5, 60), rng.choice([None, "x", "y"])
            sequence = sim.add(
                str(index), prompt, adapter, priority=rng.randrange(3), max_tokens=40
            )
            needed += sequence.final_length + len(sequence.request.encoder_token_ids)
        sim.drain(depth)
        sim.assert_all_right()
        assert sim.computed_tokens < 2 * needed


@pytest.mark.parametrize(("adapter", "started"), [("x", ["a", "b"]), ("y", ["a"])])
def test_no_evict_counts_an_adapter_beside_the_whole_answer(adapter, started):
    sim = Simulation(11, adapter_bytes=3, policy="no-evict")
    sim.add("a", [1], "x", max_tokens=48)
    sim.add("b", [2], adapter, max_tokens=48)
    assert names(sim.step()) == started


@pytest.mark.parametrize("model", MODELS)
def test_a_prefix_is_found_only_under_its_own_adapter(model):
    sim = Simulation(state=MODELS[model])
    for index, adapter in enumerate(["x", "y", None, "x"]):
        sim.add(str(index), range(40), adapter)
    sim.drain()
    sim.assert_all_right()
    assert [sim.answers[name, 0].last.cached_tokens >= 32 for name in "0123"] == [0, 0, 0, 1]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pause_gives_back_every_kind_of_state_together_once_its_steps_land(policy):
    sim = Simulation(state=MODELS["everything"], policy=policy)
    sequence = sim.add("a", range(31), "x")
    sim.launch()
    sim.launch()
    sim.scheduler.pause("a")
    sim.land()
    assert all(sequence.holding.tables)
    assert sim.adapters["x"].holders == 1
    sim.land()
    assert_whole(sim.cache)
    sim.scheduler.resume("a")
    assert sim.step() == [("a", 32, 33)]
    assert (sim.loads, sim.encodings) == (["x"], 1)
