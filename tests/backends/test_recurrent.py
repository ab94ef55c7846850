"""Native conv and scan match the reference, and every back end keeps the rules of slots."""

from dataclasses import dataclass

import numpy as np
import pytest

from stretto.backends.backend import Batch
from stretto.backends.native.store import NativeBlockStore
from stretto.backends.state import Recurrent, StateGroup, group_layers
from stretto.backends.weights import Conv, Scan
from tests.backends.harness import array_for, assert_close, assert_same_bits, normal, ruin, run

SLOTS = 6
PADDING = None


@dataclass(frozen=True)
class Shape:
    groups: int
    heads: int
    head_channels: int
    size: int
    taps: int
    a_by_state: bool = False

    def __str__(self):
        return f"{self.groups}x{self.heads}x{self.head_channels}x{self.size}"

    @property
    def channels(self):
        return self.heads * self.head_channels

    @property
    def widths(self):
        """Of x, dt, b and c."""
        return [self.channels, self.heads, *[self.groups * self.size] * 2]

    def sequences(self, *lengths):
        return [normal(n, sum(self.widths), seed=seed) / 2 for seed, n in enumerate(lengths)]


class Mixer:
    """Two layers of conv and scan, on slots that are full of NaN until written."""

    def __init__(self, backend, shape, step_limits=(0.0, np.inf)):
        self._backend = backend
        channels, heads, groups = shape.channels, shape.heads, shape.groups
        spec = Recurrent(((shape.taps - 1, channels), (groups, shape.size, channels // groups)))
        group = StateGroup(spec, (0, 1))
        slot_bytes = backend.block_store(group, "f16", 0).block_bytes
        self.store = backend.block_store(group, "f16", SLOTS * slot_bytes)
        ruin(self.store, range(SLOTS))

        vector = backend.vector
        conv = Conv(vector(normal(shape.taps * channels) / 2), vector(normal(channels) / 2))
        a = vector(-np.exp(normal(heads * (shape.size if shape.a_by_state else 1))))
        d, dt_bias = (vector(normal(heads, seed=seed) / 2) for seed in (1, 2))
        scan = Scan(a, d, dt_bias, groups, step_limits)

        def function(ops, inputs):
            x, *rest = ops.split(inputs, shape.widths)
            for layer in group.layers:
                x = ops.scan(ops.conv(x, conv, layer=layer), *rest, scan, layer=layer)
            return x

        self._pass = backend.compile(function, [sum(shape.widths)], [self.store])

    def step(self, *pieces, saves=()):
        """A piece is its inputs, its first position and its slot. A save is a row and a slot."""
        inputs, starts, slots = zip(*pieces, strict=True)
        counts = [len(each) for each in inputs]
        tables = [[[] if slot is PADDING else [slot]] for slot in slots]
        saves = [(0, row, slot) for row, slot in saves]
        batch = Batch([0] * sum(counts), list(starts), counts, tables, saves=saves)
        out = self._pass(batch, array_for(self._backend, np.concatenate(inputs)))
        return np.split(np.asarray(out), np.cumsum(counts)[:-1])

    def alone(self, sequence, slot=0):
        (out,) = self.step((sequence, 0, slot))
        assert np.isfinite(out).all()
        return out

    def slot(self, index):
        """A copy of all its bits."""
        if isinstance(self.store, NativeBlockStore):
            return self.store.memory.block(index).copy()
        parts = [self.store.state(index, layer, part) for layer in (0, 1) for part in (0, 1)]
        return np.concatenate([part.numpy().ravel() for part in parts])

    def assert_same(self, got, wanted):
        """The reference makes no promise about bits. A slot that nobody has written is NaN."""
        if isinstance(self.store, NativeBlockStore):
            assert_same_bits(got, wanted)
        else:
            assert_close(np.nan_to_num(got, nan=1e30), np.nan_to_num(wanted, nan=1e30))


# A vector is 16 channels of one group. A work item is 4 vectors of a scan, or 32 of a conv.
SHAPES = [
    Shape(1, 1, 1, 1, taps=1),
    Shape(1, 37, 1, 16, taps=4, a_by_state=True),
    Shape(3, 15, 1, 3, taps=2),
    Shape(2, 6, 12, 7, taps=3),
    Shape(1, 3, 12, 5, taps=1, a_by_state=True),
    Shape(3, 6, 16, 9, taps=4),
    Shape(1, 11, 48, 2, taps=2),
]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
SHAPE = Shape(2, 6, 12, 7, taps=4)


@every_shape
@pytest.mark.parametrize("step_limits", [(0.0, np.inf), (0.5, 0.9)])
def test_conv_and_scan_match_the_reference(native, reference, shape, step_limits):
    sequences = shape.sequences(2, 3, 30)

    def two_steps(backend):
        mixer = Mixer(backend, shape, step_limits)
        first = mixer.step(*[(each[:-1], 0, i) for i, each in enumerate(sequences)])
        second = mixer.step(*[(each[-1:], len(each) - 1, i) for i, each in enumerate(sequences)])
        return np.concatenate(first + second)

    assert_close(two_steps(native), two_steps(reference))


def test_a_scan_holds_at_any_size_of_step(native, reference):
    shape = Shape(1, 1, 1, 1, taps=1)
    dt = np.float32([-1e30, -200, -88, -20, 0, 19, 21, 88, 200, 1e4, 1e30, 0])
    sequence = np.full((len(dt), 4), 0.1, np.float32)
    sequence[:, 1] = dt
    got, wanted = (Mixer(b, shape, (0.0, 300.0)).alone(sequence) for b in (native, reference))
    assert_close(got, wanted)


@every_shape
def test_bits_do_not_depend_on_the_steps_the_company_or_the_threads(native, single, shape):
    sequences = shape.sequences(30, 30, 30)
    wanted = np.stack([Mixer(single, shape).alone(each) for each in sequences])
    for size in (1, 2, 3, 7, 30):
        mixer = Mixer(native, shape)
        steps = [
            mixer.step(*[(each[at : at + size], at, i) for i, each in enumerate(sequences)])
            for at in range(0, 30, size)
        ]
        assert_same_bits(np.concatenate(steps, axis=1), wanted)


def test_state_never_moves_when_rows_are_reordered(backend):
    sequences, slots = SHAPE.sequences(4, 4, 4), [5, 0, 3]
    mixer, apart = Mixer(backend, SHAPE), Mixer(backend, SHAPE)
    wanted = [apart.alone(each, slot) for each, slot in zip(sequences, slots, strict=True)]
    for at, order in enumerate([(0, 1, 2), (2, 0, 1), (1, 0, 2), (2, 1, 0)]):
        got = mixer.step(*[(sequences[i][at, None], at, slots[i]) for i in order])
        mixer.assert_same(np.stack(got), np.stack([wanted[i][at, None] for i in order]))
    for slot in range(SLOTS):
        mixer.assert_same(mixer.slot(slot), apart.slot(slot))


def test_a_slot_is_zeroed_before_a_first_token_and_only_then(backend):
    earlier, sequence = SHAPE.sequences(9, 2)
    mixer = Mixer(backend, SHAPE)
    wanted = mixer.alone(sequence, slot=1)  # over NaN
    mixer.alone(earlier, slot=2)
    mixer.assert_same(mixer.alone(sequence, slot=2), wanted)
    mixer.assert_same(mixer.slot(2), mixer.slot(1))
    assert np.isnan(mixer.step((sequence, 1, 3))[0]).all()


@every_shape
def test_a_save_is_the_state_after_its_token(backend, shape):
    other, sequence = shape.sequences(3, 10)
    mixer, saved = Mixer(backend, shape), {2: 2, 3: 3, 7: 4, 10: 5}  # tokens so far, and slot
    mixer.step((sequence[:1], 0, 0))
    saves = [(len(other) + tokens - 2, slot) for tokens, slot in saved.items()]
    _, got = mixer.step((other, 0, 1), (sequence[1:], 1, 0), saves=saves)
    mixer.assert_same(got, mixer.alone(sequence)[1:])
    for tokens, slot in saved.items():
        mixer.alone(sequence[:tokens])
        mixer.assert_same(mixer.slot(slot), mixer.slot(0))


def test_a_save_holds_for_one_step_and_a_copy_of_it_resumes(backend):
    (sequence,) = SHAPE.sequences(9)
    mixer = Mixer(backend, SHAPE)
    (wanted,) = mixer.step((sequence, 0, 0), saves=[(1, 4)])
    mixer.step((sequence[2:], 2, 0))
    for slot in (1, 2):
        mixer.store.copy(4, slot)
        mixer.assert_same(mixer.step((sequence[2:], 2, slot))[0], wanted[2:])


def test_padding_rows_harm_nobody(backend):
    (sequence,) = SHAPE.sequences(6)
    mixer, apart = Mixer(backend, SHAPE), Mixer(backend, SHAPE)
    for slot in range(SLOTS):
        wanted = apart.alone(sequence, slot)
        mixer.alone(sequence if slot else sequence[:3], slot)
    junk = np.full_like(sequence, np.nan)
    _, got, _ = mixer.step((junk, 0, PADDING), (sequence[3:], 3, 0), (junk[:1], 7, PADDING))
    mixer.assert_same(got, wanted[3:])
    for slot in range(SLOTS):
        mixer.assert_same(mixer.slot(slot), apart.slot(slot))


@pytest.mark.parametrize("slot", [-1, SLOTS, 2**31 - 1])
def test_a_slot_out_of_range_is_an_error_that_changes_nothing(backend, slot):
    (sequence,) = SHAPE.sequences(2)
    mixer = Mixer(backend, SHAPE)
    before = mixer.slot(0)
    with pytest.raises(ValueError, match="not in its store"):
        mixer.step((sequence, 0, 0), (sequence, 0, slot))
    with pytest.raises(ValueError, match="not in its store"):
        mixer.step((sequence, 0, 0), saves=[(1, slot)])
    mixer.assert_same(mixer.slot(0), before)


def test_a_save_is_for_its_own_group_alone(backend):
    specs = [Recurrent(((1, 4), (1, size, 4))) for size in (1, 2)]
    stores = [backend.block_store(group, "f32", 2**16) for group in group_layers(specs)]
    conv = Conv(backend.vector(normal(8)), backend.vector(normal(4)))

    def model(ops, x):
        return ops.conv(ops.conv(x, conv, layer=0), conv, layer=1)

    x = normal(5, 4)
    batch = Batch(
        [0] * 5, [0], [5], [[[0], [1]]], saves=[(0, 2, 2), (1, 2, 3), (0, 3, 3), (1, 3, 2)]
    )
    wanted = run(backend, model, x, batch=batch, stores=stores)
    resuming = Batch([0] * 2, [3], [2], [[[2], [3]]])
    assert_close(run(backend, model, x[3:], batch=resuming, stores=stores), wanted[3:])


def test_the_references_slot_mapping_is_one_int32_buffer_cut_to_the_step(reference):
    store = Mixer(reference, SHAPE).store
    first = store.map_slots([[4], [], [0]])
    assert first.tolist() == [4, SLOTS, 0]
    second = store.map_slots([[2]])
    assert (second.tolist(), second.numpy().dtype) == ([2], np.int32)
    assert second.data_ptr() == first.data_ptr()
