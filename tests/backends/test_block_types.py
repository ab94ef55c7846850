"""GGUF's block types keep their values, as the gguf package decodes them, and multiply right."""

import mmap

import gguf
import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.weights import BLOCK_TYPES, Experts, GatedMLP, Linear, LowRank, Stored
from tests.backends.harness import assert_same_bits, normal, run, stored, unpack, weights_of

every_type = pytest.mark.parametrize("kind", BLOCK_TYPES)
# Where a block's float16 scales start.
SCALES = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2], "MXFP4": []}
SCALES |= {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}


def any_bytes(kind, outputs, inputs, seed=0):
    weights, nbytes = BLOCK_TYPES[kind]
    rng = np.random.default_rng([seed, outputs, inputs])
    return rng.integers(0, 256, (outputs, inputs // weights, nbytes), np.uint8)


def blocks(kind, outputs, inputs, seed=0):
    """Random codes and factors, under scales of either sign and of one size."""
    data = any_bytes(kind, outputs, inputs, seed)
    for at in SCALES.get(kind, [0]):
        data[..., at + 1] = data[..., at + 1] & 0x87 | 0x08
    if kind == "MXFP4":
        data[..., 0] = 118 + data[..., 0] % 4
    return Stored(kind, data.reshape(outputs, -1))


def product(backend, matrix, x, bias=None, batch=None):
    weights = Linear(matrix, None if bias is None else backend.vector(bias))
    return run(backend, lambda ops, x: ops.linear(x, weights), x, batch=batch)


def assert_close(got, wanted):
    """To float32 rounding, in sums whose size depends on the type."""
    np.testing.assert_allclose(got, wanted, 0, 1e-5 * np.abs(wanted).max(), strict=True)


@every_type
def test_the_table_has_the_packages_sizes(kind):
    assert BLOCK_TYPES[kind] == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


@every_type
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some scales are infinite
def test_any_block_keeps_its_values_wherever_it_lies_in_the_file(native, kind):
    data = any_bytes(kind, 75, 2048).reshape(75, -1)
    unaligned = np.concatenate([[0], data.ravel()]).astype(np.uint8)[1:].reshape(data.shape)
    got = unpack(native, native.matrix([Stored(kind, unaligned)], None))
    np.testing.assert_array_equal(got, gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def test_only_a_files_pages_are_let_go_and_they_can_be_read_again(native, tmp_path):
    part = blocks("Q8_0", 4100, 4096)  # more than is mapped at once
    part.data.tofile(tmp_path / "blocks")
    with (tmp_path / "blocks").open("rb") as file:
        views = [
            np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.uint8).reshape(4100, -1)
            for access in (mmap.ACCESS_READ, mmap.ACCESS_COPY)
        ]
    shared, private = (Stored("Q8_0", view) for view in views)
    assert [each.mapped for each in (shared, private, part)] == [True, False, False]
    np.testing.assert_array_equal(unpack(native, native.matrix([shared], None)), part.to_float32())
    np.testing.assert_array_equal(shared.data, part.data)


@every_type
def test_a_matrix_takes_the_files_bytes(native, kind):
    part = blocks(kind, 64, 512)
    extra = {"IQ4_XS": 2 / 136, "MXFP4": 1 / 17}.get(kind, 0)
    assert native.matrix([part], None).nbytes == round(part.data.nbytes * (1 + extra))


@every_type
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(29, 256, 1), (135, 1280, 49)])
def test_products_match_the_reference_in_any_batch(
    native, single, reference, kind, rows, inputs, outputs
):
    part, x = blocks(kind, outputs, inputs), normal(rows, inputs)
    whole = product(native, native.matrix([part], None), x)
    assert_close(whole, product(reference, reference.matrix([part], None), x))
    matrix = single.matrix([part], None)
    pieces = np.split(x, [1, 3, 6, 10, 15, 21, 28])
    assert_same_bits(np.concatenate([product(single, matrix, piece) for piece in pieces]), whole)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("format", [None, "q8"])
def test_each_part_keeps_its_own_type(backend, rows, format):
    x, bias = normal(rows, 512), normal(150)
    parts = [blocks("Q4_K", 40, 512), blocks("Q4_K", 7, 512), blocks("Q6_K", 33, 512)]
    parts += [stored(weights_of(6, 512), "f16"), blocks("Q5_0", 64, 512)]
    matrix = backend.matrix(parts, format)
    assert (matrix.outputs, matrix.inputs, matrix.quantised) == (150, 512, True)
    apart = np.hstack([product(backend, backend.matrix([part], format), x) for part in parts])
    assert_close(product(backend, matrix, x, bias), apart + bias)


def test_an_adapter_and_a_residual_reach_parts_of_any_type(native, reference):
    x, parts = normal(9, 256), [blocks("Q5_K", 200, 256), blocks("Q8_0", 56, 256)]
    a, b = stored(weights_of(4, 256), "f32"), stored(weights_of(100, 4), "f32")

    def adapted(backend):
        weights = Linear(backend.matrix(parts, None))
        adapter = backend.adapter([LowRank(weights.matrix, 150, a, b, 2.0)], "f32")
        batch = Batch([0] * 9, [0], [9], [[]], adapters=[adapter])
        return run(backend, lambda ops, x: ops.add(x, ops.linear(x, weights)), x, batch=batch)

    assert_close(adapted(native), adapted(reference))


@pytest.mark.parametrize("kind", ["Q4_K", "MXFP4"])
def test_an_expert_is_a_gated_mlp_in_any_type(native, reference, kind):
    x, halves = normal(5, 256), [blocks(kind, 256, 256, seed) for seed in (1, 2)]
    gate_up = Linear(native.matrix(halves, None, gated=True))
    inner = run(native, lambda ops, x: ops.gated_mlp(x, GatedMLP(gate_up, identity(native))), x)
    gate, up = (product(reference, reference.matrix([half], None), x) for half in halves)
    assert_close(inner, gate / (1 + np.exp(-gate)) * up)

    mlp = GatedMLP(gate_up, Linear(native.matrix([blocks("Q6_K", 256, 256)], None)))
    router = Linear(native.matrix([stored(weights_of(1, 256), "f32")], None))
    assert_same_bits(
        run(native, lambda ops, x: ops.experts(x, Experts(router, (mlp,), 1)), x),
        run(native, lambda ops, x: ops.gated_mlp(x, mlp), x),
    )


def identity(backend):
    return Linear(backend.matrix([Stored("f32", np.eye(256, dtype=np.float32))], None))


@pytest.mark.parametrize(
    ("message", "parts", "gated"),
    [
        ("inputs differ", [Stored("Q4_0", np.zeros((4, 19), np.uint8))], False),
        ("whole number of blocks", [blocks("Q8_0", 4, 32), blocks("Q4_K", 4, 256)], False),
        ("not of that format", [Stored("Q4_0", np.zeros((4, 18), np.uint16))], False),
        ("one size and format", [blocks("Q4_0", 4, 32), blocks("Q5_0", 4, 32)], True),
    ],
)
def test_bad_blocks_make_no_matrix(native, message, parts, gated):
    with pytest.raises(ValueError, match=message):
        native.matrix(parts, None, gated=gated)
