"""Ctrl-C waits for a step to end, and at any other time acts as it did before."""

import signal

import pytest

from stretto.front.interrupts import Interrupts


@pytest.fixture
def events():
    events = []
    previous = signal.signal(signal.SIGINT, lambda *_: events.append("interrupt"))
    yield events
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("presses", "first"), [(1, "step"), (2, "interrupt")])
def test_one_press_waits_for_the_step_and_a_second_does_not(events, presses, first):
    def step():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        events.append("step")

    with Interrupts() as interrupts:
        interrupts.defer(step)
    assert (events[0], events.count("interrupt")) == (first, presses)


def test_between_steps_it_comes_at_once_and_the_handler_is_put_back(events):
    handler = signal.getsignal(signal.SIGINT)
    with Interrupts() as interrupts:
        interrupts.defer(lambda: None)
        signal.raise_signal(signal.SIGINT)
        assert events == ["interrupt"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_handler_set_between_steps_is_left_in_place(events):
    with Interrupts():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
