"""A bad shape or index raises `ValueError` before any kernel touches memory."""

from functools import partial

import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.native import _core
from stretto.backends.native.backend import NativeBackend
from stretto.backends.state import Cross, Paged, Recurrent, StateGroup
from stretto.backends.weights import (
    Conv,
    DistanceBias,
    Experts,
    GatedMLP,
    LayerNorm,
    Linear,
    LowRank,
    Norm,
    Rotary,
    Scan,
    Stored,
)
from stretto.errors import ModelError
from tests.backends.harness import normal, pack

BACKEND = NativeBackend(1)
GROUP = StateGroup(Paged(2, 4), (0,))
CROSS = StateGroup(Cross(2, 4), (2,))
SLOTS = StateGroup(Recurrent(((2, 8), (2, 4, 4))), (3,))
CAPACITY = 4
INT_MAX = 2**31 - 1


def matrix(outputs, inputs, parts=1):
    return pack(BACKEND, [normal(outputs, inputs)] * parts, "f32", gated=parts == 2)


def vector(length):
    return BACKEND.vector(normal(length))


def new_store(group=GROUP):
    block_bytes = BACKEND.block_store(group, "f32", 0).block_bytes
    return BACKEND.block_store(group, "f32", CAPACITY * block_bytes)


def left(ops, x, width):
    return ops.split(x, [width, 8 - width])[0]


def attend(ops, q, k, v, layer=0, bias=None):
    return ops.attention(q, k, v, layer=layer, scale=1, bias=bias)


def encode(ops, q, k, v, dim=4, bias=None):
    return ops.encoder_attention(q, k, v, dim=dim, scale=1, bias=bias)


def centre_and_multiply(ops, x, bias):
    normed = ops.layer_norm(x, LayerNorm(vector(8), vector(bias), 0))
    return ops.linear(normed, Linear(matrix(4, 8)))


def conv(ops, x, weights=24, bias=8, layer=3):
    return ops.conv(x, Conv(vector(weights), vector(bias)), layer=layer)


def scan(ops, x, heads=4, b=8, c=8, a=4, d=4, dt_bias=4, groups=2):
    weights = Scan(vector(a), vector(d), vector(dt_bias), groups, (0, 1))
    return ops.scan(x, *(left(ops, x, width) for width in (heads, b, c)), weights, layer=3)


def experts(ops, x, logits=2, top_k=1, inner=4, inputs=8, parts=2):
    """The second expert is the one that may be wrong."""
    first = GatedMLP(Linear(matrix(4, 8, parts=2)), Linear(matrix(8, 4)))
    second = GatedMLP(Linear(matrix(2 * inner // parts, inputs, parts)), Linear(matrix(8, inner)))
    return ops.experts(x, Experts(Linear(matrix(logits, 8)), (first, second), top_k))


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
    ("as wide as the input", lambda ops, x: ops.layer_norm(x, LayerNorm(vector(7), vector(8), 0))),
    *[("as wide as the input", partial(centre_and_multiply, bias=bias)) for bias in (0, 7)],
    ("embed", lambda ops, x: ops.look_up(matrix(4, 8, parts=2))),
    ("negative", lambda ops, x: ops.look_up(matrix(4, 8), -1)),
    ("negative", lambda ops, x: ops.rope(x, Rotary(vector(2), 1, (0, -1)))),
    ("needs an axis", lambda ops, x: ops.rope(x, Rotary(vector(2), 1, (0,)))),
    ("column", lambda ops, x: ops.splice(x, column=-1)),
    ("column", lambda ops, x: ops.splice(x, column=INT_MAX)),
    ("whole number of heads", lambda ops, x: ops.rope(x, Rotary(vector(3), 1))),
    ("no columns", lambda ops, x: ops.rope(x, Rotary(vector(0), 1))),
    ("widths differ", lambda ops, x: ops.add(x, left(ops, x, 4))),
    ("does not add up", lambda ops, x: ops.split(x, [4, 5])),
    ("not in the buffer", lambda ops, x: ops.add(left(ops, x, 9), left(ops, x, 9))),
    ("keys and values", lambda ops, x: attend(ops, x, left(ops, x, 4), x)),
    ("keys and values", lambda ops, x: attend(ops, x, x, left(ops, x, 4))),
    ("whole number of groups", lambda ops, x: attend(ops, left(ops, x, 4), x, x)),
    ("declares none", lambda ops, x: attend(ops, x, x, x, layer=1)),
    ("must divide", lambda ops, x: ops.norm(x, Norm(vector(8), 0, 3))),
    ("as wide as a run", lambda ops, x: ops.norm(x, Norm(vector(4), 0, 2))),
    ("widths differ", lambda ops, x: ops.gate(x, left(ops, x, 4))),
    ("widths differ", lambda ops, x: ops.add(ops.scale(x, 2), left(ops, x, 4))),
    ("odd number", lambda ops, x: attend(ops, x, x, x, bias=DistanceBias(vector(4), 1))),
    ("odd number", lambda ops, x: encode(ops, x, x, x, bias=DistanceBias(vector(3), 1))),
    ("needs a dimension", lambda ops, x: encode(ops, x, x, x, dim=0)),
    ("keys and values", lambda ops, x: encode(ops, x, x, x, dim=3)),
    ("heads", lambda ops, x: encode(ops, x, x, x, dim=9)),
    ("keys and values", lambda ops, x: encode(ops, x, x, left(ops, x, 4))),
    ("whole number of groups", lambda ops, x: encode(ops, left(ops, x, 4), x, x)),
    ("keys and values", lambda ops, x: ops.remember(x, left(ops, x, 4), layer=2) or ops.add(x, x)),
    ("whole number of", lambda ops, x: ops.cross_attention(left(ops, x, 4), layer=2, scale=1)),
    ("another kind", lambda ops, x: ops.cross_attention(attend(ops, x, x, x), layer=0, scale=1)),
    ("another kind", lambda ops, x: attend(ops, x, x, x, layer=3)),
    ("another kind", lambda ops, x: conv(ops, x, layer=0)),
    ("weights and a bias", lambda ops, x: conv(ops, x, weights=0)),
    ("weights and a bias", lambda ops, x: conv(ops, x, weights=25)),
    ("weights and a bias", lambda ops, x: conv(ops, x, bias=7)),
    ("another shape", lambda ops, x: conv(ops, x, weights=32)),
    ("whole heads", lambda ops, x: scan(ops, x, groups=0)),
    ("whole heads", lambda ops, x: scan(ops, x, groups=8)),
    ("whole heads", lambda ops, x: scan(ops, x, heads=6)),
    ("b and c", lambda ops, x: scan(ops, x, b=7, c=7)),
    ("b and c", lambda ops, x: scan(ops, x, c=4)),
    ("a constant", lambda ops, x: scan(ops, x, a=8)),
    ("a constant", lambda ops, x: scan(ops, x, d=3)),
    ("a constant", lambda ops, x: scan(ops, x, dt_bias=3)),
    ("another shape", lambda ops, x: scan(ops, x, b=4, c=4)),
    ("top_k", lambda ops, x: experts(ops, x, top_k=0)),
    ("top_k", lambda ops, x: experts(ops, x, top_k=3)),
    ("each logit", lambda ops, x: experts(ops, x, logits=3)),
    ("wrong shape", lambda ops, x: experts(ops, x, inner=5)),
    ("wrong shape", lambda ops, x: experts(ops, x, inputs=9)),
    ("wrong shape", lambda ops, x: experts(ops, x, parts=1)),
    ("whole result", lambda ops, x: x),
    ("whole result", lambda ops, x: left(ops, ops.add(x, x), 4)),
]


@pytest.mark.parametrize(("message", "function"), BAD_PASSES)
def test_a_bad_shape_is_refused_when_traced(message, function):
    with pytest.raises(ValueError, match=message):
        BACKEND.compile(function, [8], [new_store(group) for group in (GROUP, CROSS, SLOTS)])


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
    ("no slots", {"saves": [(0, 0, 0)]}),
    ("needs an adapter", {"adapters": [None, None]}),
    ("position or a place", {"starts": [19]}),
    *[("position or a place", {"axes": np.int32([[0, 0], [0, place]])}) for place in (-1, 20)],
    ("too few axes", {"axes": np.int32([[0], [0]])}),
    ("each row needs its place", {"axes": np.int32([[0, 0]])}),
    ("too few columns", {"spliced": [(0, normal(1, 10))]}),
    *[("spliced row", {"spliced": [(row, normal(2, 11))]}) for row in (-1, 1, INT_MAX)],
    ("overlap", {"spliced": [(1, normal(1, 11)), (0, normal(2, 11))]}),
    *[("atomic run is not", {"atomic": [run]}) for run in [(-1, 2), (1, 2), (0, 0), (1, INT_MAX)]],
    ("overlap", {"atomic": [(0, 2), (1, 1)]}),
    (
        "one sequence",
        {"starts": [0, 0], "counts": [1, 1], "tables": [[[0]], [[1]]], "atomic": [(0, 2)]},
    ),
]


@pytest.mark.parametrize(("message", "changes"), BAD_BATCHES)
def test_a_bad_batch_writes_nothing_and_leaves_the_pass_usable(message, changes):
    store, table, places = new_store(), matrix(10, 8), matrix(20, 8)

    def function(ops):
        x = ops.add(ops.embed(table), ops.look_up(places, 1))
        return ops.splice(attend(ops, x, x, x), column=3)

    compiled = BACKEND.compile(function, [], [store])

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
        program.attention(_core.View(1, 0, 8), x, x, x, store, layer, 1, [])


@pytest.mark.parametrize(
    ("message", "format", "shapes", "gated"),
    [
        ("inputs differ", "f32", [(4, 8), (4, 7)], False),
        ("a side", "f32", [(0, 8)], False),
        ("each side", "f32", [(4, 0)], False),
        ("not of that format", "bf16", [(4, 8)], False),
        ("two parts of one size", "f32", [(4, 8)], True),
        ("two parts of one size", "f32", [(4, 8), (5, 8)], True),
    ],
)
def test_bad_parts_make_no_matrix(message, format, shapes, gated):
    with pytest.raises(ValueError, match=message):
        BACKEND.matrix([Stored(format, normal(*shape)) for shape in shapes], "q8", gated=gated)


@pytest.mark.parametrize(
    "spec", [Paged(0, 8), Paged(1, 0), Paged(1, 513), Paged(1, 8, -1), Cross(1, 513)], ids=str
)
def test_unsupported_state_is_the_models_fault(spec):
    with pytest.raises(ModelError, match=f"dim={spec.dim}"):
        BACKEND.block_store(StateGroup(spec, (0,)), "f16", 2**20)


@pytest.mark.parametrize("block", [-1, CAPACITY])
@pytest.mark.parametrize("group", [GROUP, SLOTS], ids=["blocks", "slots"])
def test_only_a_stores_own_blocks_can_be_discarded_or_copied(group, block):
    store = new_store(group)
    for call in (store.discard, lambda b: store.copy(b, 0), lambda b: store.copy(0, b)):
        with pytest.raises(ValueError, match="not in the store"):
            call(block)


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


STATEFUL_BATCH = Batch([0, 0], [31], [2], [[[-1, 1, 2], [3, 0], [1]]], [17], [(2, 1, 0)])


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("not in its store", {"starts": [30]}),  # which still sees the first block
        ("encoder's length", {"encoder_lengths": []}),
        ("encoder's length", {"encoder_lengths": [0]}),
        ("encoder's length", {"encoder_lengths": [INT_MAX]}),
        ("too short", {"encoder_lengths": [33]}),
        ("not in its store", {"tables": [[[-1, 1, 2], [3, -1], [1]]]}),
        ("not in its store", {"tables": [[[-1, 1, 2], [3, 0], [CAPACITY]]]}),
        *[("no slots", {"saves": [(store, 0, 0)]}) for store in (-1, 1, 3)],
        *[("row is not", {"saves": [(2, row, 0)]}) for row in (-1, 2)],
        ("not in its store", {"saves": [(2, 0, CAPACITY)]}),
    ],
)
def test_a_bad_batch_writes_no_state_of_any_kind(message, changes):
    stores = [new_store(group) for group in (StateGroup(Paged(2, 4, 16), (0,)), CROSS, SLOTS)]

    def function(ops, x):
        x = scan(ops, conv(ops, attend(ops, x, x, x)))
        return ops.cross_attention(experts(ops, x), layer=2, scale=1)

    def written():
        return [any(s.memory.block(block).any() for block in range(CAPACITY)) for s in stores]

    compiled = BACKEND.compile(function, [8], stores)
    with pytest.raises(ValueError, match=message):
        compiled(STATEFUL_BATCH._replace(**changes), normal(2, 8))
    assert written() == [False, False, False]
    assert compiled(STATEFUL_BATCH, normal(2, 8)).shape == (2, 8)
    assert written() == [True, False, True]


def test_an_encoder_refuses_part_of_an_input():
    compiled = BACKEND.compile(lambda ops, x: encode(ops, x, x, x), [8])
    with pytest.raises(ValueError, match="whole"):
        compiled(Batch([0, 0], [1], [2], [[]]), normal(2, 8))


@pytest.mark.parametrize(
    ("message", "format", "parts"),
    [
        ("do not fit", "f32", [(0, (2, 7), (6, 2))]),
        ("do not fit", "f32", [(0, (2, 8), (6, 3))]),
        ("a side", "f32", [(0, (0, 8), (6, 0))]),
        ("rank", "f16", [(0, (513, 8), (6, 513))]),
        *[("not in the matrix", "f32", [(first, (2, 8), (6, 2))]) for first in (-1, 1, INT_MAX)],
        ("overlap", "f32", [(2, (2, 8), (4, 2)), (0, (2, 8), (3, 2))]),
        ("f32, f16 or q8", "bf16", [(0, (2, 8), (6, 2))]),
    ],
)
def test_an_adapter_that_does_not_fit_is_the_models_fault(message, format, parts):
    target = matrix(6, 8)
    parts = [
        LowRank(target, first, Stored("f32", normal(*a)), Stored("f32", normal(*b)), 1)
        for first, a, b in parts
    ]
    with pytest.raises(ModelError, match=message):
        BACKEND.adapter(parts, format)
