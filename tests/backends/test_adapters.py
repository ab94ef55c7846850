"""Native adapters match the reference on every format, and touch only their own rows."""

import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.weights import GatedMLP, Linear, LowRank, Norm, Stored
from tests.backends.harness import (
    FORMATS,
    as_packed,
    assert_close,
    assert_same_bits,
    normal,
    pack,
    run,
    stored,
    weights_of,
)

every_format = pytest.mark.parametrize("format", FORMATS)
every_precision = pytest.mark.parametrize("precision", ["f32", "f16"])
INPUTS, OUTPUTS = 45, 74
# Each adapter's modules: the first output, the outputs and the rank. A gate's halves part at 37.
MODULES = [
    [(0, 74, 1)],
    [(0, 37, 16), (37, 37, 40)],
    [(57, 17, 17), (0, 1, 3), (16, 32, 8)],
    [(37, 37, 15)],
    [],
]


def parts_for(matrix, modules, precision="f32"):
    def part(first, outputs, rank):
        a, b = weights_of(rank, matrix.inputs, first), weights_of(outputs, rank, first)
        return LowRank(matrix, first, stored(a, precision), stored(b, precision), 0.7)

    return [part(*module) for module in modules]


def batch_of(counts, adapters):
    return Batch(
        [0] * sum(counts), [0] * len(counts), counts, [[]] * len(counts), adapters=adapters
    )


def adapted(backend, x, matrix, adapter):
    batch = batch_of([len(x)], [adapter])
    return run(backend, lambda ops, x: ops.linear(x, Linear(matrix)), x, batch=batch)


@every_format
@every_precision
@pytest.mark.parametrize("gated", [False, True])
def test_adapters_match_the_reference(native, reference, format, precision, gated):
    counts, chosen = [1, 6, 2, 7, 130, 3, 1, 4], [0, 1, None, 2, 3, 4, 1, None]
    x = stored(normal(sum(counts), INPUTS), "bf16").to_float32()  # which no product rounds again
    weights = weights_of(OUTPUTS, INPUTS)

    def product(backend, matrix):
        adapters = [backend.adapter(parts_for(matrix, m, precision), precision) for m in MODULES]
        batch = batch_of(counts, [None if i is None else adapters[i] for i in chosen])
        linear = Linear(matrix, backend.vector(normal(OUTPUTS)))
        mlp = GatedMLP(linear, Linear(pack(backend, [np.eye(OUTPUTS // 2)], "f32")))

        def function(ops, x):
            return ops.gated_mlp(x, mlp) if gated else ops.linear(x, linear)

        return run(backend, function, x, batch=batch)

    ours = pack(native, np.split(weights, 2 if gated else [16, 57]), format, gated=gated)
    assert_close(product(native, ours), product(reference, as_packed(native, weights, format)))


@every_precision
@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(1, 1, 1), (700, 130, 33), (33, 5, 512)])
def test_other_sizes_match_the_reference(native, reference, precision, inputs, outputs, rank):
    def product(backend):
        matrix = pack(backend, [weights_of(outputs, inputs)], "f32")
        adapter = backend.adapter(parts_for(matrix, [(0, outputs, rank)], precision), precision)
        return adapted(backend, normal(7, inputs), matrix, adapter)

    assert_close(product(native), product(reference))


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_float16_holds_weights_beyond_its_own_range(native, size):
    matrix, x = pack(native, [weights_of(OUTPUTS, INPUTS)], "f32"), normal(3, INPUTS)
    (part,) = parts_for(matrix, [(0, OUTPUTS, 8)], "f16")
    a, b = Stored("f32", part.a.to_float32() * size), Stored("f32", part.b.to_float32() / size)
    got = adapted(native, x, matrix, native.adapter([LowRank(matrix, 0, a, b, part.scale)], "f16"))
    assert_same_bits(got, adapted(native, x, matrix, native.adapter([part], "f32")))


class Block:
    """A norm, a gated MLP and a residual, with adapters of both precisions on both products."""

    def __init__(self, backend, format):
        norm = Norm(backend.vector(normal(INPUTS)), 1e-5)
        gate_up = pack(backend, np.split(weights_of(OUTPUTS, INPUTS), 2), format, gated=True)
        down = pack(backend, [weights_of(INPUTS, OUTPUTS // 2)], format)
        self.norm, self.mlp = norm, GatedMLP(Linear(gate_up), Linear(down))
        self.compiled = backend.compile(
            lambda ops, x: ops.add(x, ops.gated_mlp(ops.norm(x, norm), self.mlp)), [INPUTS]
        )
        self._adapters = [
            backend.adapter(parts_for(gate_up, modules) + parts_for(down, [(i, 40, 5)]), precision)
            for i, modules in enumerate(MODULES)
            for precision in ("f32", "f16")
        ]

    def batch(self, chosen):
        """A sequence for each row. Numbers past the last adapter mean none."""
        adapters = [self._adapters[i] if i < len(self._adapters) else None for i in chosen]
        return batch_of([1] * len(chosen), adapters)


CHOSEN = np.random.default_rng(0).integers(12, size=140)
PLAIN = 2 * len(MODULES) <= CHOSEN


@every_format
def test_a_rows_bits_do_not_depend_on_the_other_rows_or_the_threads(native, single, format):
    x, shared, alone = normal(len(CHOSEN), INPUTS), Block(native, format), Block(single, format)
    rows = [alone.compiled(alone.batch([i]), row[None]) for i, row in zip(CHOSEN, x, strict=True)]
    wanted = np.concatenate(rows)
    assert np.isfinite(wanted).all()
    for count in (2, 5, 20, 50, 140):
        assert_same_bits(
            shared.compiled(shared.batch(CHOSEN[-count:]), x[-count:]), wanted[-count:]
        )


@every_format
def test_a_row_with_no_adapter_has_the_bits_of_the_base_model(native, format):
    x, block = normal(len(CHOSEN), INPUTS), Block(native, format)
    base = block.compiled(None, x)
    got = block.compiled(block.batch(CHOSEN), x)
    assert (got == base).all(axis=1).tolist() == PLAIN.tolist()
    assert_same_bits(block.compiled(None, x), base)
    x[~PLAIN] = np.nan
    assert_same_bits(block.compiled(block.batch(CHOSEN), x)[PLAIN], base[PLAIN])


@every_format
def test_fusing_changes_no_bit_of_an_adapted_row(native, format):
    x, block = normal(20, INPUTS), Block(native, format)
    batch = block.batch(CHOSEN[:20])
    normed = run(native, lambda ops, x: ops.norm(x, block.norm), x)
    apart = run(native, lambda ops, x: ops.gated_mlp(x, block.mlp), normed, batch=batch)
    assert_same_bits(block.compiled(batch, x), x + apart)


def test_an_adapter_changes_only_its_own_matrix(backend):
    x, weights = normal(3, INPUTS), weights_of(OUTPUTS, INPUTS)
    adapter = backend.adapter(parts_for(pack(backend, [weights], "f32"), MODULES[0]), "f32")
    twin = pack(backend, [weights], "f32")
    assert_same_bits(adapted(backend, x, twin, adapter), adapted(backend, x, twin, None))


@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(1, 1, 1), (45, 74, 16), (700, 130, 33)])
def test_eight_bits_round_each_row_to_its_own_grid(native, reference, inputs, outputs, rank):
    def rounded(weights):
        values = weights.to_float32()
        scales = np.abs(values).max(axis=1, keepdims=True) / 127
        return Stored("f32", np.round(values * (1 / scales)) * scales)

    def product(backend, convert):
        matrix = pack(backend, [weights_of(outputs, inputs)], "f32")
        (part,) = parts_for(matrix, [(0, outputs, rank)])
        adapter = backend.adapter([LowRank(matrix, 0, convert(part.a), convert(part.b), 2)], "q8")
        return adapted(backend, normal(7, inputs), matrix, adapter)

    assert_close(product(native, lambda weights: weights), product(reference, rounded))


@pytest.mark.parametrize("precision", ["f32", "f16", "q8"])
def test_an_adapters_size_is_known_before_it_is_made(native, precision):
    parts = parts_for(pack(native, [weights_of(OUTPUTS, INPUTS)], "q8"), MODULES[2])
    assert native.adapter(parts, precision).nbytes == native.adapter_bytes(parts, precision)
