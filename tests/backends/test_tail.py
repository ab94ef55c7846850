"""A pass returns only the wanted rows, with the bits that they have when all are computed."""

import math

import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.native.backend import NativeBackend
from stretto.backends.state import Paged, StateGroup
from stretto.backends.weights import Linear
from tests.backends.harness import assert_close, assert_same_bits, normal, pack, run, weights_of

WIDTH = 32
COUNTS = [1, 20, 7, 30]


def attend(backend, wanted, ending):
    """Returns a step's output, and that of a next step, which reads all of its keys."""
    qkv = Linear(pack(backend, [weights_of(3 * WIDTH, WIDTH)], "f32"))
    output = Linear(pack(backend, [weights_of(WIDTH, WIDTH)], "f32"))
    stores = [backend.block_store(StateGroup(Paged(2, WIDTH // 2), (0,)), "f32", 2**20)]

    def model(ops, x):
        q, k, v = ops.split(ops.linear(x, qkv), [WIDTH] * 3)
        mixed = ops.linear(ops.attention(q, k, v, layer=0, scale=0.25), output)
        return ops.add(mixed, x if ending == "reads the input" else q)

    def step(starts, counts, wanted=()):
        tables = [[[2 * sequence, 2 * sequence + 1]] for sequence in range(len(counts))]
        batch = Batch([0] * sum(counts), starts, counts, tables, wanted=wanted)
        return run(backend, model, normal(sum(counts), WIDTH), batch=batch, stores=stores)

    return step([0] * len(COUNTS), COUNTS, wanted), step(COUNTS, [1] * len(COUNTS))


@pytest.mark.parametrize("ending", ["has a tail", "reads the input"])
@pytest.mark.parametrize("wanted", [[1, 1, 0, 1], [0, 20, 3, 0], [0, 0, 0, 0], COUNTS])
def test_wanted_rows_and_the_state_are_those_of_the_whole_pass(backend, wanted, ending):
    same = assert_same_bits if isinstance(backend, NativeBackend) else assert_close
    whole, whole_next = attend(backend, (), ending)
    ends = zip(np.cumsum(COUNTS), wanted, strict=True)
    got, got_next = attend(backend, wanted, ending)
    same(got, np.concatenate([whole[end - count : end] for end, count in ends]))
    same(got_next, whole_next)


def test_the_last_attention_and_what_follows_do_only_the_wanted_rows_work():
    backend = NativeBackend(1)
    backend.profiler.enabled = True
    attend(backend, [0, 1, 0, 0], "has a tail")
    costs, rows = backend.profiler.costs(0, math.inf), 1 + len(COUNTS)
    assert costs["output 32x32"].work.float_macs == rows * WIDTH * WIDTH
    assert costs["attention"].work.float_macs == 2 * WIDTH * (20 + sum(COUNTS) + len(COUNTS))


@pytest.mark.parametrize("wanted", [[1], [2, 0, 0, 0], [1, -1, 0, 0]])
def test_a_row_that_is_not_there_is_refused(wanted):
    with pytest.raises(ValueError, match="wanted row"):
        attend(NativeBackend(1), wanted, "has a tail")
