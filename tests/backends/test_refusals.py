"""A bad shape or index raises `ValueError` before any kernel touches memory."""

import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.native import _core
from stretto.backends.native.backend import NativeBackend
from stretto.backends.state import Paged, StateGroup
from stretto.backends.weights import GatedMLP, Linear, Norm, Rotary, Stored
from stretto.errors import ModelError
from tests.backends.harness import normal, pack

BACKEND = NativeBackend(1)
GROUP = StateGroup(Paged(2, 4), (0,))
CAPACITY = 4
INT_MAX = 2**31 - 1


def matrix(outputs, inputs, parts=1):
    return pack(BACKEND, [normal(outputs, inputs)] * parts, "f32", gated=parts == 2)


def vector(length):
    return BACKEND.vector(normal(length))


def new_store():
    block_bytes = BACKEND.block_store(GROUP, "f32", 0).block_bytes
    return BACKEND.block_store(GROUP, "f32", CAPACITY * block_bytes)


def left(ops, x, width):
    return ops.split(x, [width, 8 - width])[0]


def attend(ops, q, k, v, layer=0):
    return ops.attention(q, k, v, layer=layer, scale=1)


# Each takes an input of 8 columns.
BAD_PASSES = [
    ("input has the wrong width", lambda ops, x: ops.linear(x, Linear(matrix(4, 9)))),
    ("bias has the wrong length", lambda ops, x: ops.linear(x, Linear(matrix(4, 8), vector(3)))),
    ("output has the wrong width", lambda ops, x: ops.linear(x, Linear(matrix(4, 8, parts=2)))),
    (
        "output has the wrong width",
        lambda ops, x: ops.gated_mlp(x, GatedMLP(Linear(matrix(8, 8)), Linear(matrix(8, 4)))),
    ),
    ("residual has", lambda ops, x: ops.add(ops.linear(x, Linear(matrix(4, 8))), x)),
    ("wrong width", lambda ops, x: ops.add(x, ops.linear(x, Linear(matrix(4, 8))))),
    ("embed", lambda ops, x: ops.embed(matrix(4, 8, parts=2))),
    ("must divide", lambda ops, x: ops.norm(x, Norm(vector(3), 0))),
    ("must divide", lambda ops, x: ops.norm(x, Norm(vector(0), 0))),
    ("whole number of heads", lambda ops, x: ops.rope(x, Rotary(vector(3), 1))),
    ("a buffer is", lambda ops, x: ops.rope(x, Rotary(vector(0), 1))),
    ("widths differ", lambda ops, x: ops.add(x, left(ops, x, 4))),
    ("does not add up", lambda ops, x: ops.split(x, [4, 5])),
    ("not in the buffer", lambda ops, x: ops.add(left(ops, x, 9), left(ops, x, 9))),
    ("keys and values", lambda ops, x: attend(ops, x, left(ops, x, 4), x)),
    ("keys and values", lambda ops, x: attend(ops, x, x, left(ops, x, 4))),
    ("whole number of groups", lambda ops, x: attend(ops, left(ops, x, 4), x, x)),
    ("declares none", lambda ops, x: attend(ops, x, x, x, layer=1)),
    ("whole result", lambda ops, x: x),
    ("whole result", lambda ops, x: left(ops, ops.add(x, x), 4)),
]


@pytest.mark.parametrize(("message", "function"), BAD_PASSES)
def test_a_bad_shape_is_refused_when_traced(message, function):
    with pytest.raises(ValueError, match=message):
        BACKEND.compile(function, [8], [new_store()])


GOOD_BATCH = Batch([0, 9], [15], [2], [[[0, CAPACITY - 1]]])
BAD_BATCHES = [
    ("token id", {"token_ids": [0, 10]}),
    ("token id", {"token_ids": [-1, 0]}),
    ("a side", {"token_ids": []}),
    ("position", {"starts": [-1]}),
    ("position", {"starts": [INT_MAX]}),
    ("too short", {"starts": [31]}),
    ("each sequence", {"starts": [0, 0]}),
    ("add up", {"counts": [1]}),
    ("add up", {"counts": [3]}),
    ("add up", {"counts": [INT_MAX]}),
    ("add up", {"starts": [0, 0], "counts": [-1, 3], "tables": [[[0]], [[1]]]}),
    ("add up", {"starts": [0, 0], "counts": [2, 0], "tables": [[[0]], [[1]]]}),
    ("each sequence", {"tables": []}),
    ("each store", {"tables": [[]]}),
    ("too short", {"tables": [[[0]]]}),
    ("not in its store", {"tables": [[[0, CAPACITY]]]}),
    ("not in its store", {"tables": [[[0, -1]]]}),
]


@pytest.mark.parametrize(("message", "changes"), BAD_BATCHES)
def test_a_bad_batch_writes_nothing_and_leaves_the_pass_usable(message, changes):
    store, table = new_store(), matrix(10, 8)
    compiled = BACKEND.compile(lambda ops: attend(ops, *[ops.embed(table)] * 3), [], [store])

    def written():
        return any(store.memory.block(block).any() for block in range(CAPACITY))

    with pytest.raises(ValueError, match=message):
        compiled(GOOD_BATCH._replace(**changes))
    assert not written()
    assert compiled(GOOD_BATCH).shape == (2, 8)
    assert written()


@pytest.mark.parametrize(
    ("message", "shapes"),
    [
        ("wrong width", [(2, 8), (2, 7)]),
        ("rows differ", [(2, 8), (1, 8)]),
        ("number of inputs", [(2, 8)]),
        ("number of inputs", [(2, 8)] * 3),
        ("a side", [(0, 8), (0, 8)]),
    ],
)
def test_bad_inputs_are_refused(message, shapes):
    compiled = BACKEND.compile(lambda ops, a, b: ops.add(a, b), [8, 8])
    with pytest.raises(ValueError, match=message):
        compiled(None, *(normal(*shape) for shape in shapes))


def test_a_pass_that_needs_positions_refuses_to_run_without_them():
    compiled = BACKEND.compile(lambda ops, x: ops.rope(x, Rotary(vector(4), 1)), [8])
    with pytest.raises(ValueError, match="add up"):
        compiled(None, normal(2, 8))


def test_a_strided_input_is_read_as_it_stands():
    x = normal(6, 16)[::-2, ::2]
    compiled = BACKEND.compile(lambda ops, x: ops.add(x, x), [8])
    np.testing.assert_array_equal(compiled(None, x), x + x)


@pytest.mark.parametrize(
    ("message", "out", "x"),
    [
        ("cannot be written", (0, 0, 8), (0, 0, 8)),
        ("no such buffer", (2, 0, 8), (0, 0, 8)),
        ("no such buffer", (1, 0, 8), (-1, 0, 8)),
        ("not in the buffer", (1, 1, 8), (0, 0, 8)),
        ("not in the buffer", (1, 0, 8), (0, -1, 8)),
        ("not in the buffer", (1, INT_MAX, 8), (0, 0, 8)),
        ("not in the buffer", (1, 0, 0), (0, 0, 0)),
    ],
)
def test_a_view_must_lie_in_its_buffer(message, out, x):
    program = _core.Program(_core.Device("portable", 1), [8, 8], 1, [])
    with pytest.raises(ValueError, match=message):
        program.add(_core.View(*out), _core.View(*x), _core.View(*x))


@pytest.mark.parametrize(("store", "layer"), [(1, 0), (-1, 0), (0, 1), (0, -1)])
def test_attention_needs_a_store_and_a_layer_that_exist(store, layer):
    program = _core.Program(_core.Device("portable", 1), [8, 8], 1, [new_store().memory])
    x = _core.View(0, 0, 8)
    with pytest.raises(ValueError, match="store"):
        program.attention(_core.View(1, 0, 8), x, x, x, store, layer, 1)


@pytest.mark.parametrize(
    ("message", "format", "shapes", "gated"),
    [
        ("inputs differ", "f32", [(4, 8), (4, 7)], False),
        ("a side", "f32", [(0, 8)], False),
        ("a side", "f32", [(4, 0)], False),
        ("not of that format", "bf16", [(4, 8)], False),
        ("two parts of one size", "f32", [(4, 8)], True),
        ("two parts of one size", "f32", [(4, 8), (5, 8)], True),
    ],
)
def test_bad_parts_make_no_matrix(message, format, shapes, gated):
    with pytest.raises(ValueError, match=message):
        BACKEND.matrix([Stored(format, normal(*shape)) for shape in shapes], "q8", gated=gated)


@pytest.mark.parametrize("spec", [Paged(0, 8), Paged(1, 0), Paged(1, 513)], ids=str)
def test_unsupported_state_is_the_models_fault(spec):
    with pytest.raises(ModelError, match=f"dim={spec.dim}"):
        BACKEND.block_store(StateGroup(spec, (0,)), "f16", 2**20)


@pytest.mark.parametrize("block", [-1, CAPACITY])
def test_only_a_stores_own_blocks_can_be_discarded(block):
    with pytest.raises(ValueError, match="not in the store"):
        new_store().discard(block)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("a side", lambda logits: BACKEND.argmax(logits[:, :0])),
        ("row is not in", lambda logits: BACKEND.draw(logits, [2], [0], [1.0], [0.5])),
        ("row is not in", lambda logits: BACKEND.draw(logits, [-1], [0], [1.0], [0.5])),
        ("each row needs", lambda logits: BACKEND.draw(logits, [0, 1], [0], [1.0], [0.5])),
        ("token id", lambda logits: BACKEND.score(logits, [0, 5], [0, 0])),
        ("token id", lambda logits: BACKEND.score(logits, [-1, 0], [0, 0])),
        ("each row needs", lambda logits: BACKEND.score(logits, [0], [0, 0])),
        ("each row needs", lambda logits: BACKEND.score(logits, [0, 0], [0])),
    ],
)
def test_picking_checks_its_indices(message, call):
    with pytest.raises(ValueError, match=message):
        call(normal(2, 5))
