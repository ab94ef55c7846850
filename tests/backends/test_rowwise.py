"""The native ops that work row by row match the reference, and treat each row alone."""

import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.weights import LayerNorm, Norm, Rotary
from tests.backends.harness import assert_close, assert_same_bits, normal, run


def batch_of(starts, counts):
    return Batch([0] * sum(counts), starts, counts, [[] for _ in starts])


def rotary_for(backend, dim, magnitude=1.0):
    frequencies = (10_000.0 ** -np.arange(0, 1, 2 / dim)[: dim // 2]).astype(np.float32)
    return Rotary(backend.vector(frequencies), magnitude)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(("runs", "dim"), [(1, 1), (1, 15), (3, 16), (5, 17), (2, 100), (1, 4099)])
@pytest.mark.parametrize("grouped", [False, True])
def test_norm_matches_the_reference(native, reference, rows, runs, dim, grouped):
    x = normal(rows, runs * dim)
    x[1::4] *= 1e-3  # where epsilon counts
    x[2::4] *= 1e6
    x[3::4] = 0

    def norm(backend):
        weight = backend.vector(normal(runs * dim if grouped else dim))
        weights = Norm(weight, 1e-5, dim if grouped else None)
        return run(backend, lambda ops, x: ops.norm(x, weights), x)

    assert_close(norm(native), norm(reference))


def layer_norm(backend, x, eps=1e-5):
    weights = LayerNorm(*(backend.vector(normal(x.shape[1], seed=seed)) for seed in (1, 2)), eps)
    return run(backend, lambda ops, x: ops.layer_norm(x, weights), x)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("width", [1, 15, 16, 17, 100, 4099])
def test_layer_norm_matches_the_reference(native, reference, rows, width):
    x = normal(rows, width)
    x[1::4] *= 1e-3  # where epsilon counts
    x[2::4] *= 1e6 if width > 1 else 1
    x[3::4] = 0
    assert_close(layer_norm(native, x), layer_norm(reference, x))


@pytest.mark.parametrize("mean", [30, -1e4, 3e6])
@pytest.mark.parametrize("width", [17, 100, 4099])
def test_layer_norm_loses_nothing_to_a_large_mean(native, mean, width):
    x = normal(5, width) + np.float32(mean)
    x[4] = mean * 1.1
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    wanted = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-12)
    wanted = wanted * normal(width, seed=1) + normal(width, seed=2)
    assert_close(layer_norm(native, x, 1e-12), wanted.astype(np.float32))


@pytest.mark.parametrize("magnitude", [1.0, 1.3])
@pytest.mark.parametrize(("heads", "dim"), [(1, 2), (3, 14), (2, 32), (5, 34), (9, 64), (2, 250)])
def test_rope_matches_the_reference(native, reference, heads, dim, magnitude):
    batch = batch_of([0, 7, 131_000, 1_000_000], [200, 1, 97, 2])
    x = normal(300, heads * dim)

    def rope(backend):
        rotary = rotary_for(backend, dim, magnitude)
        return run(backend, lambda ops, x: ops.rope(x, rotary), x, batch=batch)

    assert_close(rope(native), rope(reference))


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("width", [1, 15, 16, 17, 4099])
def test_add_is_exact(native, rows, width):
    a, b = normal(rows, width, seed=1), normal(rows, width, seed=2)
    assert_same_bits(run(native, lambda ops, a, b: ops.add(a, b), a, b), a + b)


@pytest.mark.parametrize("factor", [1, 0.22, -12])
@pytest.mark.parametrize("width", [1, 16, 17, 4099])
def test_scale_is_exact(native, reference, width, factor):
    x = normal(3, width)
    for backend in (native, reference):
        got = run(backend, lambda ops, x: ops.scale(ops.add(x, x), factor), x)
        assert_same_bits(got, (x + x) * np.float32(factor))


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("width", [1, 15, 16, 17, 100])
def test_gate_matches_the_reference(native, reference, rows, width):
    x, gate = normal(rows, width, seed=1), normal(rows, width, seed=2)
    gate[1::3] *= 100
    got, wanted = (run(b, lambda ops, *xs: ops.gate(*xs), x, gate) for b in (native, reference))
    assert_close(got, wanted)


def test_split_cuts_columns_even_from_a_piece(native, reference):
    def function(ops, x):
        _, rest = ops.split(x, [3, 39])
        first, _, last = ops.split(rest, [17, 5, 17])
        return ops.add(first, last)

    x = normal(4, 42)
    for backend in (native, reference):
        assert_same_bits(run(backend, function, x), x[:, 3:20] + x[:, 25:])


def test_a_rows_bits_do_not_depend_on_the_batch_or_the_threads(native, single):
    def compile_block(backend):
        norm, rotary = Norm(backend.vector(normal(34)), 1e-5), rotary_for(backend, 34)
        grouped = Norm(backend.vector(normal(102)), 1e-5, 51)
        centred = LayerNorm(grouped.weight, grouped.weight, 1e-5)

        def block(ops, x):
            x = ops.layer_norm(x, centred)
            x = ops.add(x, ops.rope(ops.norm(x, norm), rotary))
            return ops.scale(ops.gate(ops.norm(x, grouped), x), 0.3)

        return backend.compile(block, [102])

    x, alone = normal(300, 102), compile_block(single)
    wanted = np.concatenate([alone(batch_of([50 + i], [1]), x[i : i + 1]) for i in range(300)])
    assert_same_bits(compile_block(native)(batch_of([50, 63], [13, 287]), x), wanted)
