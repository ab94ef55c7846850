"""The token budget keeps streams moving, on simulated machines whose speed drifts."""

import random

import pytest

from stretto.engine.budget import TokenBudget

# The seconds of a token, of attending to a position, and of reading one.
SMALL, LARGE = (2e-4, 2.3e-7, 8e-7), (2e-3, 4.4e-7, 1e-6)
RECURRENT, MOSTLY_ATTENTION = (5e-4, 0, 0), (1e-4, 4e-7, 8e-7)


class Machine:
    def __init__(self, costs, slowness=1):
        self.budget, self._costs, self._slowness = TokenBudget(512), costs, slowness
        self._random = random.Random(0)

    def read(self, streams, start, end):
        """Reads a prompt beside the streams, and returns each step's seconds and prompt tokens."""
        steps = []
        while start < end:
            count = min(self.budget.tokens(streams, start) - len(streams), end - start)
            chunks = [*((position, 1) for position in streams), (start, count)]
            token, pair, read = self._costs
            work_s = sum(n * (token + (at + n / 2) * pair) + (at + n) * read for at, n in chunks)
            drift = self._random.choice([1, 1, 1.35])
            seconds = (0.002 + work_s) * self._slowness * drift
            self.budget.observe(chunks, seconds)
            steps.append((seconds, count))
            start += count
        return steps


@pytest.mark.parametrize("costs", [SMALL, RECURRENT, MOSTLY_ATTENTION])
@pytest.mark.parametrize("slowness", [1, 3])
@pytest.mark.parametrize("streams", [[50], [300] * 16, [2000] * 8])
def test_streams_never_wait_a_quarter_of_a_second(costs, slowness, streams):
    machine = Machine(costs, slowness)
    steps = machine.read(streams, 0, 4000) + machine.read(streams, 0, 4000)
    assert max(seconds for seconds, _ in steps) < 0.25


@pytest.mark.parametrize("slowness", [1, 3])
def test_cheap_chunks_do_not_set_the_size_of_one_that_follows_a_long_cached_prefix(slowness):
    machine = Machine(SMALL, slowness)
    for _ in range(500):
        machine.read([100] * 16, 0, 128)
    assert max(seconds for seconds, _ in machine.read([100], 4000, 5000)) < 0.25


def test_chunks_are_as_large_as_the_time_allows():
    steps = Machine(SMALL).read([50], 0, 4000)
    assert min(seconds for seconds, _ in steps[1:-1]) > 0.06


def test_a_slow_model_keeps_chunks_large_enough_to_be_efficient():
    steps = Machine(LARGE, slowness=2).read([200] * 16, 0, 200)
    assert min(count for _, count in steps[:-1]) >= 54


def test_a_prompt_alone_gets_the_largest_chunks():
    budget = TokenBudget(512)
    budget.observe([(0, 512)], 60)
    assert budget.tokens([], depth=4000) == 512


def test_every_stream_and_some_prompt_fit_however_slow_the_model():
    budget = TokenBudget(512)
    budget.observe([(0, 512)], 60)
    assert budget.tokens([10**5] * 100, depth=10**6) > 100
    assert budget.tokens([1] * 500, depth=0) == 512


def test_steps_bound_by_reading_the_weights_say_nothing_about_prompts():
    budget = TokenBudget(512)
    budget.observe([(0, 512)], 0.01)
    budget.observe([(9, 1)], 0.1)
    budget.observe([(0, 64)], 0)
    assert budget.tokens([10], depth=0) == 512
