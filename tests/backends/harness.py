"""Runs ops on either back end with numpy arrays, and compares the results."""

import numpy as np
import pytest
import torch

from stretto.backends.backend import Batch
from stretto.backends.native.backend import NativeBackend
from stretto.backends.native.store import NativeBlockStore
from stretto.backends.torch.backend import TorchBackend
from stretto.backends.torch.weights import TorchMatrix
from stretto.backends.weights import Stored

FLOAT_FORMATS = ("f32", "f16", "bf16")
CODE_BITS = {"q8": 8, "q6": 6, "q4": 4}
FORMATS = (*FLOAT_FORMATS, *CODE_BITS)
# What two float32 computations may differ by, when their terms and results are of about size 1.
ROUNDING = 1e-5


def open_native(isa, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRETTO_ISA", isa)
        return NativeBackend(threads)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def stored(values, format):
    """The values as a file of that float format would hold them."""
    if format == "bf16":
        return Stored(format, torch.from_numpy(values).bfloat16().view(torch.uint16).numpy())
    return Stored(format, values.astype(np.float16 if format == "f16" else np.float32))


def pack(backend, parts, format, *, gated=False):
    source = format if format in FLOAT_FORMATS else "f32"
    return backend.matrix([stored(part, source) for part in parts], format, gated=gated)


def array_for(backend, values):
    return torch.from_numpy(values) if isinstance(backend, TorchBackend) else values


def run(backend, function, *inputs, batch=None, stores=()):
    compiled = backend.compile(function, [x.shape[1] for x in inputs], stores)
    return np.asarray(compiled(batch, *(array_for(backend, x) for x in inputs)))


def embed(backend, matrix, token_ids):
    batch = Batch(token_ids, [0], [len(token_ids)], [[]])
    return run(backend, lambda ops: ops.embed(matrix), batch=batch)


def unpack(backend, matrix):
    return embed(backend, matrix, list(range(matrix.outputs)))


def weights_of(outputs, inputs, seed=0):
    return normal(outputs, inputs, seed=seed) / np.float32(inputs**0.5)


def as_packed(native, weights, format):
    """The reference's matrix of the very values that the native one holds. Packing has its own
    tests, and a near tie between two scales may fall either way.
    """
    values = unpack(native, pack(native, [weights], format))
    return TorchMatrix(torch.from_numpy(values), ((len(values), format),))


def ruin(store, blocks):
    """Fills them with NaN, which is how the reference's blocks start."""
    for block in blocks:
        if isinstance(store, NativeBlockStore):
            store.memory.block(block).fill(0xFF)
        else:
            store.discard(block)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, ROUNDING, ROUNDING, equal_nan=False, strict=True)


def assert_same_bits(got, wanted):
    np.testing.assert_array_equal(got.view(np.uint32), wanted.view(np.uint32), strict=True)
