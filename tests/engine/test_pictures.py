"""Pictures are encoded in pieces within the budget, cached by content, and cut where allowed."""

import pytest

from tests.support.simulation import ATOMIC_VISION, PIECES, VISION, Simulation, picture
from tests.support.stages import assert_whole

CAT, DOG = picture("cat", 10, 40), picture("dog", 60, 40)


def finish(sim):
    sim.drain()
    sim.assert_all_right()
    assert_whole(sim.cache)


def test_a_stream_gets_a_token_in_every_step_of_a_picture():
    sim = Simulation(budget=21, vision=VISION)
    sim.add("stream", [0], max_tokens=20)
    sim.step()
    sim.add("cat", [1] * 55, media=[CAT])
    steps = [sim.step() for _ in range(5)]
    assert [stream for stream, _ in steps] == [("stream", n, n + 1) for n in range(1, 6)]
    assert [cat[1:] for _, cat in steps] == [(-4, -2), (-2, 0), (0, 20), (20, 40), (40, 55)]
    assert sim.answers["cat", 0].last.prefill_tokens == 55
    finish(sim)


def test_a_light_pass_is_charged_its_share_and_leaves_the_rest_of_the_step_to_tokens():
    sim = Simulation(budget=13, vision=VISION._replace(shares=(13, 13, 13, 1)))
    sim.add("cat", [1] * 55, media=[CAT])
    assert [sim.step()[0][1:] for _ in range(4)] == [(-4, -3), (-3, -2), (-2, -1), (-1, 12)]
    finish(sim)


@pytest.mark.parametrize(
    ("fields", "cached", "encodings"),
    [
        ({"media": [CAT]}, 96, 1),
        ({"media": [CAT, DOG]}, 48, 2),
        ({"media": [picture("owl", 10, 40)]}, 0, 2),
        ({"media": [picture("cat", 11, 40)]}, 0, 1),
        ({"media": [picture("cat", 40, 40)]}, 0, 1),
        ({"media": []}, 0, 1),
        ({"media": [CAT], "adapter": "x"}, 0, 2),
        ({"media": [CAT], "cache_salt": "other"}, 0, 2),
    ],
)
def test_the_same_tokens_share_only_what_their_pictures_do(fields, cached, encodings):
    sim = Simulation(vision=VISION)
    sim.add("a", [1] * 110, media=[CAT])
    sim.drain()
    sim.add("b", [1] * 110, **fields)
    finish(sim)
    assert (sim.answers["b", 0].last.cached_tokens, sim.encodings) == (cached, encodings)


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_one_picture_is_encoded_once_for_all_who_show_it(share_prefixes):
    sim = Simulation(budget=200, vision=VISION, share_prefixes=share_prefixes)
    sim.add("twice", [1] * 110, media=[CAT, picture("cat", 60, 40)], n=2)
    sim.add("other text", [2] * 55, media=[CAT])
    finish(sim)
    assert sim.encodings == 1


def test_a_picture_in_a_cached_prefix_needs_no_result():
    sim = Simulation(vision=VISION)
    sim.add("a", [1] * 70, media=[CAT])
    sim.drain()
    (result,) = sim.cache.results.values()
    sim.ledger.set_useless(result)
    filler = sim.ledger.budget_bytes - sim.ledger.idle_bytes + 1
    sim.ledger.charge(filler)
    sim.ledger.free(filler)
    assert not sim.cache.results
    sim.add("b", [1] * 80, media=[CAT])
    assert sim.step() == [("b", 64, 80)]
    finish(sim)


def test_a_result_is_held_until_the_prompt_has_passed_it():
    sim = Simulation(budget=32, vision=VISION)
    holding = sim.add("a", [1] * 130, media=[CAT, DOG]).holding
    held = {}
    while holding.computed < 130:
        sim.step()
        held[holding.computed] = len(holding.spliced.held)
    assert held == {0: 2, 12: 2, 44: 2, 76: 1, 108: 0, 130: 0}


def test_a_pause_keeps_the_pictures_that_are_finished():
    sim = Simulation(budget=30, vision=VISION)
    sim.add("a", [1] * 110, media=[CAT, DOG])
    assert sim.step() + sim.step() == [("a", -8, -5), ("a", -5, -2)]
    sim.scheduler.pause("a")
    assert_whole(sim.cache)
    sim.scheduler.resume("a")
    assert sim.step() == [("a", -PIECES, -1)]
    finish(sim)


def test_an_atomic_picture_takes_one_step_even_above_the_budget():
    sim = Simulation(budget=16, vision=ATOMIC_VISION)
    sim.add("a", [1] * 55, media=[CAT])
    steps = [sim.step() for _ in range(6)]
    assert steps[3:] == [[("a", -1, 6)], [("a", 6, 10)], [("a", 10, 50)]]
    finish(sim)


@pytest.mark.parametrize(("vision", "cached"), [(VISION, 96), (ATOMIC_VISION, 48)])
def test_a_hit_inside_an_atomic_picture_rounds_down_to_its_start(vision, cached):
    sim = Simulation(vision=vision)
    for name in "ab":
        sim.add(name, [1] * 102, media=[DOG])
        sim.drain()
    finish(sim)
    assert (sim.answers["b", 0].last.cached_tokens, sim.encodings) == (cached, 1)


def test_text_that_comes_later_takes_turns_with_a_pictures_encoding():
    sim = Simulation(budget=10, vision=VISION)
    sim.add("cat", [1] * 55, media=[CAT])
    sim.add("dog", [2] * 110, media=[DOG])
    assert sim.step() == [("cat", -4, -3)]
    sim.add("text", [3] * 30, max_tokens=1)
    names = [name for _ in range(6) for name, _, _ in sim.step()]
    assert names == ["text", "cat"] * 3
    finish(sim)
