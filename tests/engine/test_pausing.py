"""Requests in flight, flagged and paused, and who gives way under each policy."""

import pytest

from stretto.outputs import RequestStatus
from tests.support.simulation import Simulation
from tests.support.stages import assert_whole


def names(spans):
    return [name for name, _, _ in spans]


@pytest.mark.parametrize("policy", ["max-utilization", "no-evict"])
def test_a_request_that_is_not_in_flight_gives_everything_back_at_once(policy):
    sim = Simulation(policy=policy, block_bytes=(2, 3), max_running=1)
    sequence = sim.add("a", range(40), max_tokens=50)
    sim.step()
    sim.scheduler.pause("a")
    assert (sequence.status, sequence.flagged) == (RequestStatus.PAUSED, False)
    assert_whole(sim.cache)
    sim.add("b", [9])
    assert names(sim.step()) == ["b"]


def test_a_request_in_flight_is_flagged_until_its_last_step_lands():
    sim = Simulation()
    sequence = sim.add("a", range(20))
    sim.launch()
    sim.launch()
    sim.scheduler.pause("a")
    assert (sequence.in_flight, sequence.flagged) == (2, True)
    sim.land()
    assert (sequence.in_flight, sequence.flagged, sim.ledger.held_bytes) == (1, True, 2)
    assert sim.launch() == []
    sim.land()
    assert (sequence.status, sequence.flagged) == (RequestStatus.PAUSED, False)
    assert len(sim.answers["a", 0].token_ids) == 2
    assert_whole(sim.cache)
    assert sim.launch() == []
    sim.scheduler.resume("a")
    sim.drain()
    sim.assert_all_right()
    assert sim.answers["a", 0].last.pauses == 1


def test_a_flagged_request_that_finishes_just_finishes():
    sim = Simulation()
    sequence = sim.add("a", range(20), max_tokens=1)
    sim.launch()
    sim.scheduler.pause("a")
    sim.land()
    assert (sequence.status, sim.roster.pauses) == (RequestStatus.COMPLETED, 0)
    sim.scheduler.resume("a")
    assert sim.launch() == []
    assert_whole(sim.cache)


def test_resuming_before_the_landing_calls_the_pause_off():
    sim = Simulation()
    sim.add("a", range(20))
    sim.launch()
    sim.scheduler.pause("a")
    sim.scheduler.resume("a")
    sim.land()
    assert (sim.step(), sim.roster.pauses) == ([("a", 20, 21)], 0)


def test_a_queued_request_can_be_paused_and_keeps_its_place():
    sim = Simulation(max_running=1)
    sequence = sim.add("a", [1])
    sim.scheduler.pause("a")
    sim.scheduler.pause("a")
    assert (sequence.status, sim.launch()) == (RequestStatus.PAUSED, [])
    sim.add("b", [2])
    sim.scheduler.resume("a")
    sim.scheduler.resume("a")
    assert sequence.status is RequestStatus.QUEUED
    assert names(sim.step()) == ["a"]


def test_a_cancelled_request_keeps_its_memory_until_its_steps_land():
    sim = Simulation(2)
    sequence = sim.add("a", range(20))
    sim.launch()
    sim.scheduler.abort("a")
    sim.add("b", [5])
    assert (sequence.status, sim.launch()) == (RequestStatus.CANCELLED, [])
    assert sim.land() == []
    assert_whole(sim.cache)
    assert names(sim.step()) == ["b"]


@pytest.mark.parametrize(("share_prefixes", "start"), [(True, 48), (False, 0)])
def test_resuming_recomputes_the_output_like_a_prompt_unless_it_is_cached(share_prefixes, start):
    sim = Simulation(share_prefixes=share_prefixes)
    sim.add("a", range(20), max_tokens=40)
    for _ in range(30):
        sim.step()
    sim.scheduler.pause("a")
    sim.scheduler.resume("a")
    assert sim.step() == [("a", start, 50)]
    sim.drain()
    sim.assert_all_right()
    last = sim.answers["a", 0].last
    assert (last.cached_tokens, last.prefill_tokens) == (0, 20 + 50 - start)


def test_resuming_recomputes_only_what_was_evicted():
    sim = Simulation(5)
    sim.add("a", range(64))
    sim.step()
    sim.scheduler.pause("a")
    sim.add("b", [9] * 40, max_tokens=1)
    sim.drain()
    sim.scheduler.resume("a")
    assert sim.step() == [("a", 32, 65)]


@pytest.mark.parametrize("twin_tokens", [1, 5])
def test_a_block_that_was_computed_twice_does_not_cut_off_those_after_it(twin_tokens):
    """A repeated prompt computes its last block again, after the first has ended or beside it."""
    sim = Simulation(6)
    sim.add("first", range(32), max_tokens=twin_tokens)
    sequence = sim.add("again", range(32), max_tokens=60)
    while sequence.computed < 65:
        sim.step()
    sim.scheduler.pause("again")
    sim.add("other", [9] * 33, max_tokens=1)
    sim.step()
    sim.scheduler.resume("again")
    assert sim.step() == [("again", 48, 66)]


def test_a_prompt_paused_while_it_is_scored_is_scored_once_and_whole():
    sim = Simulation(budget=21)
    sim.add("a", range(70), prompt_logprobs=0)
    sim.step()
    sim.step()
    sim.scheduler.pause("a")
    sim.scheduler.resume("a")
    assert sim.step() == [("a", 32, 53)]
    sim.drain()
    sim.assert_all_right()


@pytest.mark.parametrize(
    ("priorities", "paused"), [((0, 0, 0), "c"), ((1, 0, 0), "a"), ((1, 1, 0), "b")]
)
def test_max_utilization_pauses_the_lowest_priority_and_the_latest_started(priorities, paused):
    sim = Simulation(3)
    for index, (name, priority) in enumerate(zip("abc", priorities, strict=True)):
        sim.add(name, [index] * (14 if name == "a" else 2), priority=priority, max_tokens=9)
        sim.step()
    assert sim.roster.pauses == 0
    assert set(names(sim.step())) == set("abc") - {paused}
    assert sim.roster.pauses == 1
    sim.drain()
    sim.assert_all_right()


def test_room_is_taken_from_a_request_in_flight_only_after_it_lands():
    sim = Simulation(3)
    sim.add("a", [1] * 16)
    _, victim = sim.add("b", [2]), sim.add("c", [3])
    sim.launch()
    assert names(sim.launch()) == ["b"]
    assert victim.flagged
    sim.land()
    assert names(sim.launch()) == ["a", "b"]
    assert sim.roster.pauses == 1


@pytest.mark.parametrize("limit", [{"blocks": 2}, {"max_running": 1}])
@pytest.mark.parametrize(
    ("policy", "priority", "runs"),
    [("max-utilization", -1, "new"), ("max-utilization", 0, "old"), ("no-evict", -1, "old")],
)
def test_only_max_utilization_makes_room_for_a_more_urgent_request(policy, priority, runs, limit):
    sim = Simulation(policy=policy, **limit)
    sim.add("old", [1] * 20)
    sim.step()
    sim.add("new", [2] * 20, priority=priority)
    assert names(sim.step()) == [runs]
    sim.drain()
    sim.assert_all_right()


def test_a_request_that_gave_way_is_not_overtaken_by_a_later_one():
    sim = Simulation(4)
    sim.add("old", [1] * 60, max_tokens=4)
    sim.step()
    sim.add("later", [2])
    sim.add("urgent", [3], priority=-1, max_tokens=1)
    assert [names(sim.step()), names(sim.step())] == [["urgent"], ["old"]]


@pytest.mark.parametrize(
    ("policy", "started"), [("max-utilization", ["a", "b", "c"]), ("no-evict", ["a", "b"])]
)
def test_no_evict_admits_only_what_fits_to_its_very_end(policy, started):
    sim = Simulation(6, policy=policy)
    for index, name in enumerate("abc"):
        sim.add(name, [index] * 9, max_tokens=40)
    assert names(sim.step()) == started
    sim.drain()
    sim.assert_all_right()
    assert (sim.roster.pauses == 0) == (policy == "no-evict")


def test_no_evict_charges_a_shared_prefix_once():
    sim = Simulation(5, policy="no-evict")
    sim.add("a", [*range(48), 100])
    sim.add("b", [*range(48), 101])
    sim.step()
    assert names(sim.step()) == ["a", "b"]
