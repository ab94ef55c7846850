"""A request never goes on from inside a span whose tokens attend both ways."""

import pytest

from tests.support.simulation import ATOMIC_VISION, VISION, Simulation, picture


@pytest.mark.parametrize(("vision", "start"), [(VISION, 96), (ATOMIC_VISION, 48)])
def test_a_resume_inside_an_atomic_picture_rounds_down_to_its_start(vision, start):
    sim = Simulation(vision=vision)
    sequence = sim.add("a", [1] * 102, media=[picture("dog", 60, 40)])
    while sequence.computed < 104:
        sim.step()
    sim.scheduler.pause("a")
    sim.scheduler.resume("a")
    assert sim.step() == [("a", start, 105)]
    sim.drain()
    sim.assert_all_right()
