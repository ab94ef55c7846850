"""Where a request resumes when its model keeps no state for most positions, and what it holds."""

import pytest

from stretto.backends.state import BLOCK_TOKENS
from tests.support.simulation import MODELS, Simulation
from tests.support.stages import assert_whole

ROLLING = ["recurrent", "hybrid", "windowed", "partly windowed", "everything"]


@pytest.fixture(params=ROLLING)
def sim(request):
    return Simulation(200, state=MODELS[request.param], budget=100)


def text(count, first=100):
    return list(range(first, first + count))


def resumed_at(sim, name):
    """Runs everything, and returns the position from which this request began."""
    sim.drain(depth=2)
    sim.assert_all_right()
    return sim.answers[name, 0].last.cached_tokens - len(sim.requests[name].encoder_token_ids)


@pytest.mark.parametrize("answer", [1, 7, 11, 12, 27, 28, 90])
def test_a_prompt_that_extends_an_earlier_request_recomputes_at_most_a_block(sim, answer):
    sim.add("a", text(149), max_tokens=answer)
    sim.drain(depth=2)
    earlier = text(149) + sim.answers["a", 0].token_ids
    sim.add("b", earlier + text(30))
    assert resumed_at(sim, "b") >= len(earlier) - BLOCK_TOKENS


@pytest.mark.parametrize("seen", [47, 48, 49])
def test_that_holds_when_the_engine_ran_past_the_end_that_the_client_saw(sim, seen):
    sequence = sim.add("a", text(16), max_tokens=90)
    while len(sequence.token_ids) < seen + 5:
        sim.step()
    sim.scheduler.abort("a")
    del sim.requests["a"], sim.answers["a", 0]
    sim.add("b", sequence.token_ids[:seen] + text(30))
    assert resumed_at(sim, "b") >= seen - BLOCK_TOKENS


@pytest.mark.parametrize("length", [144, 145, 147, 159])
@pytest.mark.parametrize("rewritten", [0, 4])
def test_a_rewritten_answer_resumes_within_two_blocks_of_the_prompts_end(sim, length, rewritten):
    sim.add("a", text(length), max_tokens=90)
    sim.drain()
    sim.add("b", text(length - rewritten) + text(60, first=900))
    assert resumed_at(sim, "b") >= length - 2 * BLOCK_TOKENS


def test_an_edited_last_message_resumes_from_the_turn_before_it(sim):
    sim.add("first", text(70), max_tokens=30)
    sim.drain()
    history = text(70) + sim.answers["first", 0].token_ids
    sim.add("second", history + text(90, first=500), max_tokens=70)
    sim.drain()
    sim.add("edited", history + text(20, first=500) + text(70, first=900))
    assert resumed_at(sim, "edited") >= 96


def test_an_edit_deep_in_a_long_prompt_resumes_from_a_sparse_checkpoint(sim):
    sim.add("a", text(900))
    sim.drain()
    sim.add("b", text(590) + text(9, first=5000))
    assert resumed_at(sim, "b") >= 512


def test_prompts_that_arrive_together_get_a_checkpoint_where_each_parts(sim):
    sim.add("a", text(190))
    sim.add("b", text(50) + text(90, first=500))
    sim.add("c", text(135) + text(90, first=700))
    assert [resumed_at(sim, name) for name in "bc"] == [48, 128]


def test_a_prompt_that_parts_from_an_old_one_leaves_a_checkpoint_there(sim):
    for index, name in enumerate("abc"):
        sim.add(name, text(50) + text(120, first=1000 * (index + 1)))
        sim.drain()
    assert resumed_at(sim, "c") == 48


@pytest.mark.parametrize("steps", [3, 29, 30, 75])
def test_a_paused_request_resumes_from_its_rolling_checkpoint(sim, steps):
    sequence = sim.add("a", text(20), max_tokens=90)
    for _ in range(steps):
        sim.step()
    computed = sequence.computed
    sim.scheduler.pause("a")
    assert_whole(sim.cache)
    sim.scheduler.resume("a")
    assert sim.step() == [("a", computed - computed % BLOCK_TOKENS, computed + 1)]
    sim.drain()
    sim.assert_all_right()


def test_a_window_keeps_its_checkpoints_longer_than_its_other_blocks():
    sim = Simulation(16, state=MODELS["windowed"], budget=16)
    sim.add("a", text(200), max_tokens=200)
    sim.drain()
    sim.add("b", text(197) + text(5, first=900))
    assert resumed_at(sim, "b") == 192


@pytest.mark.parametrize("model", ["windowed", "recurrent"])
@pytest.mark.parametrize("policy", ["max-utilization", "no-evict"])
def test_memory_does_not_grow_with_the_answer(model, policy):
    sim = Simulation(8, state=MODELS[model], budget=16, policy=policy)
    sim.add("a", text(40), max_tokens=600)
    held = []
    while sim.launch():
        sim.land()
        held.append(sim.ledger.held_bytes)
    assert max(held[100:]) == max(held[20:100]) == {"windowed": 3, "recurrent": 1}[model]
    assert sim.roster.pauses == 0
    sim.assert_all_right()


def test_rolling_checkpoints_replace_each_other():
    sim = Simulation(200, state=MODELS["recurrent"])
    sim.add("a", text(5), max_tokens=500)
    sim.drain()
    assert len(sim.cache.pools[0].blocks) == 4  # its own, two checkpoints, and the one being made


def test_a_cache_of_one_slot_serves_requests_in_turn():
    sim = Simulation(1, state=MODELS["recurrent"], budget=24)
    for name in "ab":
        sim.add(name, text(70), max_tokens=40, n=2, temperature=1)
    sim.drain(depth=2)
    sim.assert_all_right()


@pytest.mark.parametrize("model", ["recurrent", "hybrid"])
def test_a_slot_never_moves_when_other_rows_come_and_go(model):
    sim = Simulation(state=MODELS[model])
    sim.add("short", text(5), max_tokens=2)
    sequence = sim.add("long", text(9), max_tokens=40)
    sim.step()
    slot = list(sequence.holding.tables[0])
    sim.add("prompt", text(30, first=500))
    assert sim.step() == [("short", 5, 6), ("long", 9, 10), ("prompt", 0, 30)]
    while not sequence.ended:
        assert sequence.holding.tables[0] == slot
        sim.step()
    sim.assert_all_right()
