"""One token budget, priorities, and prefixes that are computed once."""

import pytest

from stretto.engine.policies import POLICIES
from stretto.outputs import RequestStatus
from tests.support.requests import make_request
from tests.support.simulation import Simulation, right_answer
from tests.support.stages import assert_whole


def test_a_prompt_is_cut_to_the_budget_and_its_last_position_gives_the_first_token():
    sim = Simulation(budget=16)
    sequence = sim.add("a", range(40), max_tokens=2)
    assert sequence.status is RequestStatus.QUEUED
    assert [sim.step(), sim.step()] == [[("a", 0, 16)], [("a", 16, 32)]]
    assert (sequence.status, sim.answers["a", 0].token_ids) == (RequestStatus.PREFILL, [])
    assert sim.answers["a", 0].last.prefill_tokens == 16  # only the first chunk is reported
    assert sim.step() == [("a", 32, 40)]
    assert (sequence.status, len(sim.answers["a", 0].token_ids)) == (RequestStatus.DECODE, 1)
    assert sim.step() == [("a", 40, 41)]
    assert sequence.status is RequestStatus.COMPLETED
    assert sim.launch() == []
    sim.assert_all_right()


def test_streams_are_served_before_any_prompt_however_urgent():
    sim = Simulation(budget=10)
    sim.add("stream", [1] * 4)
    sim.step()
    sim.add("prompt", [2] * 30, priority=-5)
    assert sim.step() == [("stream", 4, 5), ("prompt", 0, 9)]


def test_prompts_shrink_beside_a_stream_when_steps_are_slow():
    sim = Simulation(step_s=1.2)
    sim.add("stream", [1] * 300, max_tokens=2)
    assert sim.step() == [("stream", 0, 300)]
    sim.add("prompt", [2] * 400)
    assert sim.step() == [("stream", 300, 301), ("prompt", 0, 64)]
    assert sim.step() == [("prompt", 64, 400)]


def test_requests_start_by_priority_and_then_by_arrival():
    sim = Simulation(max_running=1)
    for index, (name, priority) in enumerate([("d", 1), ("b", 0), ("a", -1), ("c", 0)]):
        sim.add(name, [index], priority=priority, max_tokens=1)
    assert [sim.step() for _ in range(4)] == [[(name, 0, 1)] for name in "abcd"]


def test_an_urgent_prompt_overtakes_one_that_has_started():
    sim = Simulation(budget=16)
    sim.add("slow", [1] * 100)
    sim.step()
    sim.add("urgent", [2] * 20, priority=-1)
    assert [sim.step(), sim.step()] == [[("urgent", 0, 16)], [("urgent", 16, 20), ("slow", 16, 28)]]


def test_small_requests_do_not_starve_a_large_one_that_waits_for_room():
    sim = Simulation(4)
    sim.add("first", [1] * 20)
    sim.add("large", [2] * 50)
    sim.add("small", [3])
    assert sim.step() == [("first", 0, 20)]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prompt_is_held_back_while_another_computes_its_prefix(policy):
    sim = Simulation(policy=policy)
    sim.add("a", [*range(48), 100])
    sim.add("b", [*range(48), 101, 102])
    sim.add("unrelated", [7] * 20)
    assert sim.step() == [("a", 0, 49), ("unrelated", 0, 20)]
    assert sim.step() == [("a", 49, 50), ("unrelated", 20, 21), ("b", 48, 50)]
    sim.drain()
    sim.assert_all_right()
    last = sim.answers["b", 0].last
    assert (last.cached_tokens, last.prefill_tokens) == (48, 2)


@pytest.mark.parametrize("stop", ["abort", "pause"])
def test_a_held_back_prompt_goes_on_when_the_one_it_waits_for_stops(stop):
    sim = Simulation(budget=32)
    sim.add("a", range(80))
    sim.add("b", range(80))
    sim.step()
    getattr(sim.scheduler, stop)("a")
    assert sim.step() == [("b", 32, 64)]


def test_choices_share_one_reading_of_the_prompt():
    sim = Simulation()
    sim.add("a", range(65), n=4, temperature=1, max_tokens=1)
    sim.drain()
    sim.assert_all_right()
    assert sim.computed_tokens == 65 + 3


def test_blocks_enter_the_prefix_cache_on_landing():
    sim = Simulation()
    sim.add("a", range(33))
    probe = sim.cache.open(list(range(33)), None)
    sim.launch()
    assert sim.cache.cached_tokens(probe, 32) == 0
    sim.land()
    assert sim.cache.cached_tokens(probe, 32) == 32


def test_a_next_turn_finds_the_answer_before_it_in_the_cache():
    sim = Simulation()
    sim.add("a", range(10), max_tokens=30)
    sim.drain()
    sim.add("b", [*range(10), *sim.answers["a", 0].token_ids, 5])
    assert sim.step() == [("b", 32, 41)]


@pytest.mark.parametrize(
    ("options", "fields", "start"),
    [
        ({}, {"cache_salt": "ours"}, 32),
        ({}, {"cache_salt": "theirs"}, 0),
        ({}, {}, 0),
        ({}, {"cache_salt": "ours", "prompt_logprobs": 0}, 0),
        ({"share_prefixes": False}, {"cache_salt": "ours"}, 0),
    ],
)
def test_what_a_repeated_prompt_may_skip(options, fields, start):
    sim = Simulation(**options)
    sim.add("a", range(48), cache_salt="ours")
    sim.drain()
    sim.add("b", range(48), **fields)
    assert sim.step() == [("b", start, 48)]


def test_a_request_for_no_tokens_ends_with_its_prompt_scored():
    sim = Simulation(budget=7)
    sim.add("a", range(20), max_tokens=0, prompt_logprobs=0)
    sim.drain(depth=2)
    sim.assert_all_right()
    assert len(sim.answers["a", 0].prompt_scores) == 19


def test_a_token_computed_past_a_stop_is_discarded():
    sim = Simulation()
    first = right_answer(make_request("a", [1])).token_ids[0]
    sim.add("a", [1], stop_token_ids=[first])
    assert [sim.launch(), sim.launch()] == [[("a", 0, 1)], [("a", 1, 2)]]
    assert [(u.token_ids, u.finish_reason) for u in sim.land()] == [([first], "stop")]
    assert sim.ledger.held_bytes == 1
    assert sim.land() == []
    assert_whole(sim.cache)


def test_a_failure_ends_only_its_own_request():
    sim = Simulation()
    bad, _ = sim.add("bad", [1] * 15), sim.add("good", [2])
    sim.launch()
    sim.launch()
    sim.land(failing=["bad"])
    sim.drain()
    assert (bad.status, sim.answers["bad", 0].finish_reason) == (RequestStatus.FAILED, "error")
    assert sim.answers["good", 0] == right_answer(sim.requests["good"])
    assert_whole(sim.cache)


def test_one_choice_can_be_cancelled_alone():
    sim = Simulation()
    sim.add("a", [1], n=2, temperature=1)
    sim.scheduler.abort("a", 0)
    sim.drain()
    assert sim.answers == {("a", 1): right_answer(sim.requests["a"], 1)}


def test_an_urgent_prompt_lends_its_priority_to_the_prefix_that_it_waits_for():
    sim = Simulation(budget=16)
    shared = list(range(64))
    sim.add("slow", [*shared, 1], priority=10)
    sim.step()
    sim.add("urgent", [*shared, 2], priority=-10)
    sim.add("middle", [3] * 100)
    assert [sim.step()[0] for _ in range(3)] == [("slow", i, i + 16) for i in (16, 32, 48)]
    assert sim.step()[0] == ("urgent", 64, 65)
    sim.drain()
    sim.assert_all_right()


def test_streams_that_fill_the_budget_give_way_to_an_urgent_request():
    sim = Simulation(budget=3)
    streams = [sim.add(f"stream {i}", [i], max_tokens=50, priority=10) for i in range(3)]
    sim.step()
    urgent = sim.add("urgent", [7, 8], max_tokens=2, priority=-10)
    for _ in range(3):
        sim.step()
    assert urgent.status is RequestStatus.COMPLETED
    assert [stream.pauses for stream in streams] == [0, 0, 1]
    sim.drain()
    sim.assert_all_right()
