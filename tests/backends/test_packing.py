"""Packing keeps float weights exactly, and quantises at least as well as the usual rounding."""

import gguf
import numpy as np
import pytest

from stretto.backends.weights import Stored
from tests.backends.harness import (
    CODE_BITS,
    FLOAT_FORMATS,
    FORMATS,
    assert_same_bits,
    embed,
    normal,
    pack,
    stored,
    unpack,
)

GGUF_TYPES = {"q8": gguf.GGMLQuantizationType.Q8_0, "q4": gguf.GGMLQuantizationType.Q4_0}
_random = np.random.default_rng(0)
WEIGHTS = {
    "normal": normal(200, 256) * np.float32(0.02),
    "heavy tails": _random.standard_t(3, (200, 256)).astype(np.float32),
    "uniform": _random.uniform(-1, 1, (200, 256)).astype(np.float32),
    "one sign": _random.uniform(1, 2, (200, 256)).astype(np.float32),
}


def squared_error(got, weights):
    return np.square(got - weights, dtype=np.float64).sum()


@pytest.mark.parametrize("format", FLOAT_FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (15, 31), (16, 32), (17, 33), (33, 100), (70, 1025)])
def test_floats_come_back_as_stored(native, reference, format, shape):
    part = stored(normal(*shape), format)
    for backend in (native, reference):
        assert_same_bits(unpack(backend, backend.matrix([part], format)), part.to_float32())


@pytest.mark.parametrize(("format", "dtype"), [("f16", np.float16), ("bf16", np.uint16)])
def test_every_16_bit_number_survives(native, format, dtype):
    part = Stored(format, np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256))
    wanted = part.to_float32()
    for held_as in (format, "f32"):
        got = unpack(native, native.matrix([part], held_as))
        np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
        assert_same_bits(got[~np.isnan(wanted)], wanted[~np.isnan(wanted)])


@pytest.mark.parametrize("format", FORMATS)
def test_a_rows_values_do_not_depend_on_its_part_or_its_files_format(native, single, format):
    weights = stored(normal(75, 70), "bf16").to_float32()
    weights[np.abs(weights) < 2**-14] = 0  # now every float format holds them exactly
    wanted = unpack(single, pack(single, [weights], format))
    for source in FLOAT_FORMATS:
        parts = [stored(part, source) for part in np.split(weights, [1, 16, 50])]
        matrix = native.matrix(parts, format)
        assert (matrix.outputs, matrix.inputs) == weights.shape
        assert_same_bits(unpack(native, matrix), wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_embed_takes_any_tokens_in_any_order(native, format):
    matrix = pack(native, [normal(75, 70)], format)
    token_ids = [74, 0, 31, 32, 31, 16, 15] * 40
    assert_same_bits(embed(native, matrix, token_ids), unpack(native, matrix)[token_ids])


@pytest.mark.parametrize("format", GGUF_TYPES)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_quantising_beats_rounding_to_nearest_in_the_same_bytes(native, format, kind):
    weights = WEIGHTS[kind][:192]
    theirs = gguf.quantize(weights, GGUF_TYPES[format])
    ours = pack(native, [weights], format)
    assert ours.nbytes == theirs.nbytes
    their_error = squared_error(gguf.dequantize(theirs, GGUF_TYPES[format]), weights)
    assert squared_error(unpack(native, ours), weights) <= their_error


@pytest.mark.parametrize("format", CODE_BITS)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_quantising_matches_the_reference(native, reference, format, kind):
    weights = WEIGHTS[kind][:, :250].copy()
    ours, theirs = (unpack(b, pack(b, [weights], format)) for b in (native, reference))
    # The search for a block's scale meets exact ties, which rounding settles either way. So a few
    # blocks get another scale that is about as good, and the rest are the same to the bit.
    assert np.median(np.abs(ours - theirs)) == 0
    assert squared_error(ours, weights) == pytest.approx(squared_error(theirs, weights), rel=0.01)


@pytest.mark.parametrize("format", CODE_BITS)
def test_weights_on_the_grid_stay_there(native, format):
    most = 2 ** (CODE_BITS[format] - 1)
    codes = np.random.default_rng(0).integers(-most, most, (40, 96))
    codes[:, 5::32] = -most
    weights = (codes * np.repeat([0.25, -3, 0], 32)).astype(np.float32)
    np.testing.assert_array_equal(unpack(native, pack(native, [weights], format)), weights)


@pytest.mark.parametrize("format", CODE_BITS)
@pytest.mark.parametrize("size", [1e-42, 1e-30, 1e-12])
def test_weights_too_small_for_a_scale_become_zero(native, format, size):
    weights = normal(16, 32) * np.float32(size)
    np.testing.assert_array_equal(unpack(native, pack(native, [weights], format)), 0)
