"""An encoder runs once for each input, a few pieces a step, and its output is shared."""

import pytest

from tests.support.simulation import MODELS, PIECES, Simulation
from tests.support.stages import assert_whole


def simulation(blocks=64, **options):
    return Simulation(blocks, state=MODELS["encoder-decoder"], **options)


def test_a_short_input_gives_its_first_token_in_one_step():
    sim = simulation()
    sim.add("a", [0], encoder_token_ids=range(40))
    assert sim.step() == [("a", -PIECES, 1)]
    answer = sim.answers["a", 0]
    assert (len(answer.token_ids), answer.last.prefill_tokens) == (1, 41)


def test_a_long_input_is_encoded_within_the_budget_beside_a_stream():
    sim = simulation(budget=51)
    sim.add("stream", [0])
    sim.step()
    sim.add("long", [0], encoder_token_ids=range(100))
    assert [sim.step() for _ in range(3)] == [
        [("stream", 1, 2), ("long", -4, -2)],
        [("stream", 2, 3), ("long", -2, 0)],
        [("stream", 3, 4), ("long", 0, 1)],
    ]
    sim.drain()
    sim.assert_all_right()
    assert sim.encodings == 2


def test_a_piece_larger_than_the_budget_runs_alone_among_prompts():
    sim = simulation(budget=10)
    sim.add("small", [0], encoder_token_ids=range(4))
    sim.add("large", [0], encoder_token_ids=range(100))
    assert [sim.step(), sim.step()] == [[("small", -4, 1)], [("small", 1, 2), ("large", -4, -3)]]
    sim.drain()
    sim.assert_all_right()


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("share_prefixes", [True, False])
def test_choices_share_one_encoding_and_its_blocks(share_prefixes, depth):
    sim = simulation(share_prefixes=share_prefixes, budget=30)
    sim.add("a", [0], encoder_token_ids=range(70), n=4, temperature=1, max_tokens=12)
    while len(sim.roster.running) < 4:
        if not sim.launch() or len(sim.in_flight) == depth:
            sim.land()
    assert sim.ledger.held_bytes == 5 + 4
    sim.drain(depth)
    sim.assert_all_right()
    assert sim.encodings == 1


@pytest.mark.parametrize(
    ("options", "fields", "cached"),
    [
        ({}, {}, 40 + 16),
        ({}, {"encoder_token_ids": [*range(39), 99]}, 0),
        ({}, {"encoder_token_ids": range(32)}, 0),
        ({}, {"adapter": "x"}, 0),
        ({}, {"cache_salt": "other"}, 0),
        ({"share_prefixes": False}, {}, 40),
    ],
)
def test_an_encoding_is_found_by_its_whole_input(options, fields, cached):
    sim = simulation(**options)
    sim.add("a", range(20), encoder_token_ids=range(40))
    sim.drain()
    sim.add("b", range(20), **{"encoder_token_ids": range(40)} | fields)
    sim.drain()
    sim.assert_all_right()
    assert sim.answers["b", 0].last.cached_tokens == cached
    assert sim.encodings == (1 if cached else 2)


def test_an_encoding_that_lost_a_block_is_made_again():
    sim = simulation(cache_bytes=5)
    for name, source in [("a", range(48)), ("other", range(50, 80)), ("b", range(48))]:
        sim.add(name, [0], encoder_token_ids=source)
        sim.drain()
    sim.assert_all_right()
    assert sim.encodings == 3


@pytest.mark.parametrize(("steps", "start"), [(2, -PIECES), (4, 0), (6, 0)])
def test_a_pause_loses_an_unfinished_encoding_and_keeps_a_finished_one(steps, start):
    sim = simulation(budget=20)
    sim.add("a", [0], encoder_token_ids=range(80))
    for _ in range(steps):
        sim.step()
    sim.scheduler.pause("a")
    assert_whole(sim.cache)
    sim.scheduler.resume("a")
    assert sim.step()[0][1] == start
    sim.drain()
    sim.assert_all_right()


def test_a_choice_takes_over_the_encoding_from_one_that_is_cancelled():
    sim = simulation(budget=30)
    sim.add("a", [0], encoder_token_ids=range(80), n=2)
    assert sim.step() == [("a", -4, -3)]
    sim.scheduler.abort("a", 0)
    assert sim.step() == [("a", -4, -3)]


@pytest.mark.parametrize(("second", "started"), [(32, ["a", "b"]), (33, ["a"])])
def test_no_evict_counts_the_encoders_output(second, started):
    sim = simulation(cache_bytes=9, policy="no-evict")
    sim.add("a", [0], encoder_token_ids=range(48), max_tokens=32)
    sim.add("b", [0], encoder_token_ids=range(second), max_tokens=32)
    assert [name for name, _, _ in sim.step()] == started
    sim.drain()
    sim.assert_all_right()
