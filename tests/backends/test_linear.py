"""Native matrix products match the reference in every format, and a row's bits are its own."""

import itertools
from typing import get_args

import numpy as np
import pytest
import torch

from stretto.backends.weights import MLP, Activation, GatedMLP, Linear, Norm
from tests.backends.harness import (
    CODE_BITS,
    FORMATS,
    as_packed,
    assert_close,
    assert_same_bits,
    normal,
    pack,
    run,
    stored,
    unpack,
    weights_of,
)
from tests.support.isas import ROUNDING_ISAS

every_format = pytest.mark.parametrize("format", FORMATS)
every_activation = pytest.mark.parametrize("activation", get_args(Activation))

# Rows, inputs and outputs, around a panel (16 outputs), a block (32 inputs), a chunk of blocks
# (under 700 inputs), a tile of rows (6 at most) and a band of rows (128).
SHAPES = [
    (1, 1, 1),
    (1, 2500, 70),
    (2, 31, 15),
    (3, 32, 16),
    (5, 33, 17),
    (6, 47, 31),
    (7, 64, 32),
    (13, 1537, 33),
    (127, 17, 49),
    (128, 96, 64),
    (129, 700, 40),
    (300, 65, 97),
]


def linear(backend, x, weights):
    return run(backend, lambda ops, x: ops.linear(x, weights), x)


def mlp(backend, x, weights):
    return run(backend, lambda ops, x: ops.gated_mlp(x, weights), x)


def as_multiplied(x, isa, format):
    """The bfloat16 dot product takes both of its operands in that format."""
    return stored(x, "bf16").to_float32() if format == "bf16" and isa in ROUNDING_ISAS else x


@every_format
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_linear_matches_the_reference(native, reference, isa, format, rows, inputs, outputs):
    x, weights, bias = normal(rows, inputs, seed=1), weights_of(outputs, inputs), normal(outputs)
    ours, theirs = pack(native, [weights], format), as_packed(native, weights, format)
    seen = as_multiplied(x, isa, format)
    assert_close(linear(native, x, Linear(ours)), linear(reference, seen, Linear(theirs)))
    assert_close(
        linear(native, x, Linear(ours, native.vector(bias))),
        linear(reference, seen, Linear(theirs, reference.vector(bias))),
    )


@every_format
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(2, 31, 15), (129, 700, 40)])
def test_a_precise_product_hardly_rounds_its_inputs(backend, format, rows, inputs, outputs):
    x, matrix = normal(rows, inputs, seed=1), pack(backend, [weights_of(outputs, inputs)], format)
    got = linear(backend, x, Linear(matrix, precise=True))
    # One rounding to int8 moves an input by up to 1/254 of its block's reach, and two by 1/254².
    np.testing.assert_allclose(got, x @ unpack(backend, matrix).T, rtol=0, atol=5e-4)


@pytest.mark.parametrize("odd_one", [-65504, 2**-24, 65536, 2**-25, 1 + 2**-11, np.inf, np.nan])
@pytest.mark.parametrize("row", [0, 69])
def test_float32_weights_that_fit_float16_take_half_the_memory(native, isa, odd_one, row):
    x, weights = normal(9, 96), weights_of(70, 96).astype(np.float16).astype(np.float32)
    weights[row, -1] = odd_one
    parts = [stored(part, "f32") for part in np.split(weights, [30])]
    chosen, wide = native.matrix(parts, None), native.matrix(parts, "f32")
    halved = odd_one in (-65504, 2**-24) and isa != "portable"
    assert wide.nbytes == chosen.nbytes * (2 if halved else 1)
    assert_same_bits(linear(native, x, Linear(chosen)), linear(native, x, Linear(wide)))


@every_format
def test_a_precise_rows_bits_are_its_own(native, format):
    x, weights = normal(150, 700), Linear(pack(native, [weights_of(40, 700)], format), precise=True)
    pieces = [linear(native, piece, weights) for piece in np.split(x, [1, 3, 6, 20])]
    assert_same_bits(np.concatenate(pieces), linear(native, x, weights))


@every_format
@pytest.mark.parametrize(("rows", "inputs", "hidden"), SHAPES)
def test_the_gate_matches_the_reference(native, reference, isa, format, rows, inputs, hidden):
    x, weights = normal(rows, inputs, seed=1), weights_of(2 * hidden, inputs)
    ours = pack(native, np.split(weights, 2), format, gated=True)
    theirs = as_packed(native, weights, format)

    def gated(backend, x, matrix, bias):
        down = Linear(pack(backend, [np.eye(hidden)], "f32"))
        vector = None if bias is None else backend.vector(bias)
        return mlp(backend, x, GatedMLP(Linear(matrix, vector), down))

    for bias in (None, normal(2 * hidden)):
        wanted = gated(reference, as_multiplied(x, isa, format), theirs, bias)
        assert_close(gated(native, x, ours, bias), wanted)


@every_activation
@pytest.mark.parametrize(("rows", "inputs", "hidden"), [(1, 1, 1), (7, 33, 47), (129, 20, 16)])
def test_each_activation_matches_the_reference(native, reference, activation, rows, inputs, hidden):
    def both_kinds(backend):
        gate, up = (weights_of(hidden, inputs, seed) for seed in (1, 2))
        down = Linear(pack(backend, [weights_of(5, hidden)], "f32"))
        biased = Linear(pack(backend, [up], "f32"), backend.vector(normal(hidden)))
        gate_up = Linear(pack(backend, [gate, up], "f32", gated=True))
        is_capped = activation == "capped_glu"  # which needs a gate, and inputs that pass its cap
        plain = MLP(biased, down, "silu" if is_capped else activation)
        x = normal(rows, inputs) * (6 if is_capped else 1)
        gated = mlp(backend, x, GatedMLP(gate_up, down, activation))
        return np.stack([run(backend, lambda ops, x: ops.mlp(x, plain), x), gated])

    assert_close(both_kinds(native), both_kinds(reference))


@pytest.mark.parametrize(
    ("activation", "function", "least_size"),
    [("gelu_erf", torch.nn.functional.gelu, 1), ("tanh", torch.tanh, 0)],
)
def test_an_activation_is_right_to_rounding(native, activation, function, least_size):
    sizes = np.r_[np.geomspace(1e-20, 1e30, 2000), np.linspace(0, 20, 20_000), np.nan]
    x = np.r_[sizes, -sizes].astype(np.float32)[:, None]
    one = Linear(pack(native, [np.eye(1)], "f32"))
    got = run(native, lambda ops, x: ops.linear(x, one, activation), x)
    wanted = function(torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(got, wanted, rtol=2**-22, atol=least_size * 2**-24)


@every_activation
def test_the_gate_holds_at_any_size_of_input(native, reference, activation):
    sizes = np.float32([0, 1e-30, 1, 20, 69, 70, 87, 88, 89, 200, 1e10, 1e30])
    x = np.stack([np.r_[sizes, -sizes], np.ones(2 * len(sizes), np.float32)], axis=1)

    def gated(backend):
        gate_up = pack(backend, np.split(np.eye(2), 2), "f32", gated=True)
        down = pack(backend, [np.eye(1)], "f32")
        return mlp(backend, x, GatedMLP(Linear(gate_up), Linear(down), activation))

    assert_close(gated(native), gated(reference))


@every_format
def test_a_rows_bits_do_not_depend_on_the_batch_or_the_threads(native, single, format):
    def compile_block(backend):
        norm = Norm(backend.vector(normal(750)), 1e-5)
        gate_up = pack(backend, np.split(weights_of(74, 750), 2), format, gated=True)
        down = pack(backend, [weights_of(750, 37)], format)
        weights = GatedMLP(Linear(gate_up, backend.vector(normal(74))), Linear(down))
        return backend.compile(
            lambda ops, x: ops.add(x, ops.gated_mlp(ops.norm(x, norm), weights)), [750]
        )

    x = normal(300, 750)
    shared, alone = compile_block(native), compile_block(single)
    wanted = np.concatenate([alone(None, row[None]) for row in x])
    assert np.isfinite(wanted).all()
    for rows in [*range(1, 20), 127, 128, 129, 256, 257, 300]:
        assert_same_bits(shared(None, x[-rows:]), wanted[-rows:])
        assert_same_bits(alone(None, x[:rows]), wanted[:rows])


@every_format
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_ruined_row_leaves_its_neighbours_alone(native, format, poison):
    x, weights = normal(9, 50), Linear(pack(native, [weights_of(20, 50)], format))
    clean = linear(native, x, weights)
    x[4] = poison
    got = linear(native, x, weights)
    assert_same_bits(np.delete(got, 4, axis=0), np.delete(clean, 4, axis=0))
    assert np.isfinite(got[4]).tolist() == [np.isfinite(poison)] * 20


@pytest.mark.parametrize("format", CODE_BITS)
def test_the_largest_codes_and_inputs_do_not_saturate(native, reference, format):
    """Without VNNI, x86 adds products in 16 bits: pairs of them, or a whole block of 4-bit ones."""
    most = 2 ** (CODE_BITS[format] - 1)
    weights = np.tile(np.float32(list(itertools.product([-most, most - 1], repeat=4))), 16)
    weights[:, ::32] = -most
    if format == "q8":  # with only its ends in use, a slightly coarser grid would fit as well
        weights.reshape(-1, 32)[:, -4:] = 8, 16, 32, 64
    weights /= most * 64
    x = np.tile(np.float32(list(itertools.product([-1, -0.5, 0, 0.5, 1], repeat=4))), 16)
    ours, theirs = pack(native, [weights], format), as_packed(native, weights, format)
    np.testing.assert_array_equal(theirs.values, weights)

    wanted = linear(reference, x, Linear(theirs))
    assert_close(linear(native, x, Linear(ours)), wanted)
    alone = native.compile(lambda ops, x: ops.linear(x, Linear(ours)), [64])
    assert_close(np.concatenate([alone(None, row[None]) for row in x]), wanted)


@pytest.mark.parametrize("format", CODE_BITS)
def test_each_block_of_inputs_has_its_own_scale(native, format):
    x, weights = normal(3, 96), weights_of(20, 96)
    weights[:, :32] = 0
    matrix = Linear(pack(native, [weights], format))
    wanted = linear(native, x, matrix)
    for factor in (0, 1e-40, 1e20):
        louder = np.concatenate([x[:, :32] * np.float32(factor), x[:, 32:]], axis=1)
        np.testing.assert_array_equal(linear(native, louder, matrix), wanted)
