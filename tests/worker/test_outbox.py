"""Short steps share a write, and nothing that a client waits for is held back."""

import socket

import pytest

from stretto.engine.request import StepResult, Update
from stretto.worker import messages
from stretto.worker.framing import MessageReader
from stretto.worker.outbox import Outbox


class Wire:
    def __init__(self, ours, theirs):
        self.outbox = Outbox(ours)
        self.reader = MessageReader(theirs, messages.Report)

    def land(self, at_ms, finish_reason=None):
        """Lands a step whose token is its time, and returns the tokens that then arrive."""
        update = Update("id", 0, [at_ms], None, None, finish_reason, None, 0.0, 0, 0, 0)
        self.outbox.add_step("stage", StepResult([update], at_ms / 1000))
        return [report.result.updates[0].token_ids[0] for report in self.reader.read(wait=False)]


@pytest.fixture
def wire():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Wire(ours, theirs)


def test_short_steps_arrive_together_in_order_and_within_a_frame(wire):
    writes = [tokens for at_ms in range(0, 100, 10) if (tokens := wire.land(at_ms))]
    assert writes[:3] == [[0], [10, 20, 30], [40, 50, 60]]


def test_long_steps_are_never_held(wire):
    assert [wire.land(at_ms) for at_ms in (0, 20, 40, 500)] == [[0], [20], [40], [500]]


def test_news_of_a_prefill_does_not_hold_back_the_first_token(wire):
    update = Update("id", 0, [], None, None, None, None, 0.0, 0, 0, 0)
    wire.outbox.add_step("stage", StepResult([update], 0))
    assert len(wire.reader.read(wait=False)) == 1
    assert wire.land(1) == [1]


def test_an_end_or_a_command_sends_what_is_held(wire):
    assert [wire.land(0), wire.land(1), wire.land(2, "stop")] == [[0], [], [1, 2]]
    assert wire.land(3) == []
    wire.outbox.hurry()
    assert wire.land(4) == [3, 4]
