"""Whatever happens in whatever order, no block leaks or is shared wrongly, and all requests end.

The simulation checks every read, every launched step's blocks and the ledger after each event.
"""

import random

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stretto.engine.policies import POLICIES
from tests.support.simulation import Simulation, right_answer
from tests.support.stages import assert_whole

_EDGES = [1, 2, 15, 16, 17, 31, 32, 33, 48]
_ANY = st.integers(0, 63)


def forked_prompt(length, fork, branch):
    """Prompts share a stem, and part from it at any position."""
    return [position % 7 if position < fork else 20 + branch for position in range(length)]


class Scheduling(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(2, 9),
        policy=st.sampled_from(list(POLICIES)),
        budget=st.sampled_from([512, 40, 16, 5, 1]),
        max_running=st.sampled_from([8, 3, 1]),
        block_bytes=st.sampled_from([(1,), (2, 3), (1, 4, 4)]),
        share_prefixes=st.sampled_from([True, True, False]),
    )
    def start(self, blocks, **options):
        self.sim = Simulation(blocks, **options)
        self.cancelled = set()

    def pick(self, index):
        names = [sequence.request.request_id for sequence in self.sim.roster] or ["unknown"]
        return names[index % len(names)]

    @rule(
        length=st.sampled_from(_EDGES) | st.integers(1, 70),
        fork=st.sampled_from([99, 0, 16, 20, 32]),
        branch=st.integers(0, 1),
        max_tokens=st.sampled_from([40, 18, 3, 1, 0]),
        n=st.sampled_from([1, 1, 3]),
        temperature=st.sampled_from([0, 1]),
        priority=st.sampled_from([0, 0, 1, -1]),
        cache_salt=st.sampled_from([None, None, "salt"]),
        stop_token_ids=st.sampled_from([[], [3]]),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    )
    def add(self, length, fork, branch, max_tokens, **fields):
        context = self.sim.cache.longest_sequence()
        prompt = forked_prompt(min(length, context), fork, branch)
        max_tokens = min(max_tokens, context - len(prompt))
        self.sim.add(str(len(self.sim.requests)), prompt, max_tokens=max_tokens, **fields)

    @precondition(lambda self: len(self.sim.in_flight) < 2)
    @rule()
    def launch(self):
        planned = self.sim.launch()
        assert planned or self.sim.in_flight or set(self.sim.roster) == self.sim.roster.suspended

    @precondition(lambda self: self.sim.in_flight)
    @rule(fails=st.none() | _ANY)
    def land(self, fails):
        updates = self.sim.land([] if fails is None else [self.pick(fails)])
        assert not self.cancelled & {(update.request_id, update.choice) for update in updates}

    @rule(steps=st.integers(1, 20))
    def run_two_deep(self, steps):
        for _ in range(steps):
            if len(self.sim.in_flight) == 2:
                self.land(None)
            self.launch()
            if len(self.sim.in_flight) == 1 and not self.sim.launch():
                self.land(None)

    @rule(index=_ANY, choice=st.sampled_from([None, 0, 1]))
    def cancel(self, index, choice):
        name = self.pick(index)
        choices = {s.choice for s in self.sim.roster.find(name) if choice in (None, s.choice)}
        self.cancelled |= {(name, choice) for choice in choices}
        self.sim.scheduler.abort(name, choice)

    @rule(index=_ANY)
    def pause(self, index):
        self.sim.scheduler.pause(self.pick(index))

    @rule(index=_ANY)
    def resume(self, index):
        self.sim.scheduler.resume(self.pick(index))

    @invariant()
    def memory_is_accounted_for(self):
        self.sim.check()

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        sim = self.sim
        for name in sim.requests:
            sim.scheduler.resume(name)
        sim.drain(depth=2)
        assert_whole(sim.cache)
        for name, request in sim.requests.items():
            for choice in range(request.params.n):
                answer, right = sim.answers[name, choice], right_answer(request, choice)
                if (name, choice) in self.cancelled or answer.error:
                    assert answer.token_ids == right.token_ids[: len(answer.token_ids)]
                else:
                    assert answer == right


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(
    max_examples=150,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_requests_take_turns_in_a_small_cache_without_thrashing(seed, share_prefixes, depth):
    rng = random.Random(seed)
    sim = Simulation(12, budget=rng.choice([24, 512]), share_prefixes=share_prefixes)
    needed = 0
    for index in range(12):
        length, max_tokens = rng.randint(5, 60), rng.randint(40, 100)
        prompt = forked_prompt(length, 0, index)
        needed += sim.add(str(index), prompt, max_tokens=max_tokens).final_length
    sim.drain(depth)
    sim.assert_all_right()
    assert sim.roster.pauses >= 5
    assert sim.computed_tokens < 2 * needed
