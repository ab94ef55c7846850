"""Native experts match the reference, and a row's bits do not depend on who shares its experts."""

import numpy as np
import pytest

from stretto.backends.weights import Experts, GatedMLP, Linear
from tests.backends.harness import (
    FORMATS,
    assert_close,
    assert_same_bits,
    normal,
    pack,
    run,
    weights_of,
)

every_format = pytest.mark.parametrize("format", FORMATS)


def experts_for(backend, router, inner, top_k, format="f32", activation="silu"):
    count, width = router.shape

    def expert(seed):
        parts = np.split(weights_of(2 * inner, width, seed), 2)
        down = pack(backend, [weights_of(width, inner, seed)], format)
        return GatedMLP(Linear(pack(backend, parts, format, gated=True)), Linear(down), activation)

    return Experts(Linear(pack(backend, [router], "f32")), tuple(map(expert, range(count))), top_k)


def mix(backend, x, weights):
    return run(backend, lambda ops, x: ops.experts(x, weights), x)


def each_alone(backend, x, weights):
    """`[experts, rows, width]`."""
    return np.stack(
        [run(backend, lambda ops, x, e=e: ops.gated_mlp(x, e), x) for e in weights.experts]
    )


# A band of an expert's rows is 128 at most.
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize(
    ("rows", "width", "inner", "count", "top_k"),
    [
        (1, 1, 1, 1, 1),
        (1, 33, 17, 40, 8),
        (7, 16, 70, 5, 1),
        (128, 47, 15, 3, 3),
        (129, 20, 32, 2, 2),
        (400, 65, 33, 3, 2),
    ],
)
def test_experts_match_the_reference(
    native, reference, rows, width, inner, count, top_k, activation
):
    x, router = normal(rows, width), weights_of(count, width)
    got, wanted = (
        mix(b, x, experts_for(b, router, inner, top_k, "f32", activation))
        for b in (native, reference)
    )
    assert_close(got, wanted)


@every_format
@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_each_format_weighs_what_its_experts_give_alone(native, format, top_k):
    """Against the native products, since a near tie in rounding the hidden row falls either way."""
    x, router = normal(140, 50), weights_of(5, 50)
    weights = experts_for(native, router, 37, top_k, format)
    logits = x @ router.T
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -top_k, None])
    shares /= shares.sum(1, keepdims=True)
    wanted = np.einsum("re,erw->rw", shares, each_alone(native, x, weights))
    assert_close(mix(native, x, weights), wanted)


@pytest.mark.parametrize(
    ("logits", "chosen"),
    [
        ([0, 0, 0, 0, 0], [0]),
        ([0, 0, 0, 0, 0], [0, 1, 2]),
        ([0, 1, 0, 1, 1], [1, 3]),
        ([1, 1, 1, 0, 2], [4, 0, 1]),
        ([-900, 900, 0, 900, -900], [1, 3, 2]),
    ],
)
def test_ties_go_to_the_lowest_expert(backend, logits, chosen):
    x, router = normal(3, 9), np.zeros((5, 9), np.float32)
    x[:, 0], router[:, 0] = 1, logits
    weights = experts_for(backend, router, 6, len(chosen))
    shares = np.exp(router[chosen, 0] - max(logits))
    wanted = np.einsum("e,erw->rw", shares / shares.sum(), each_alone(backend, x, weights)[chosen])
    assert_close(mix(backend, x, weights), wanted)


@every_format
def test_a_rows_bits_do_not_depend_on_the_batch_or_the_threads(native, single, format):
    def compile_experts(backend):
        weights = experts_for(backend, weights_of(4, 50), 37, 3, format)
        return backend.compile(lambda ops, x: ops.experts(x, weights), [50])

    x, shared, alone = normal(200, 50), compile_experts(native), compile_experts(single)
    wanted = np.concatenate([alone(None, row[None]) for row in x])
    assert np.isfinite(wanted).all()
    for rows in [*range(1, 10), 129, 200]:
        assert_same_bits(shared(None, x[-rows:]), wanted[-rows:])


@every_format
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_ruined_row_leaves_its_neighbours_alone(native, format, poison):
    x, weights = normal(9, 50), experts_for(native, weights_of(4, 50), 37, 2, format)
    clean = mix(native, x, weights)
    x[4] = poison
    got = mix(native, x, weights)
    assert_same_bits(np.delete(got, 4, axis=0), np.delete(clean, 4, axis=0))
    assert np.isnan(got[4]).all()


def test_experts_may_be_held_some_in_float16_and_some_in_float32(native):
    x, router = normal(20, 50), weights_of(4, 50)
    wide, narrow = (experts_for(native, router, 30, 2, format) for format in ("f32", "f16"))
    mixed = Experts(wide.router, wide.experts[:2] + narrow.experts[2:], 1)
    chosen = (x @ router.T).argmax(axis=1)
    assert_same_bits(mix(native, x, mixed), each_alone(native, x, mixed)[chosen, range(20)])
