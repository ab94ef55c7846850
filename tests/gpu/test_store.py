"""A store takes the device's memory as its blocks are used, and gives it back as they go."""

import random

import numpy as np

from stretto.backends.gpu import store as stores
from stretto.backends.state import Recurrent, StateGroup


def test_under_any_history_blocks_keep_their_contents_and_waste_less_than_a_slab(gpu, monkeypatch):
    monkeypatch.setattr(stores, "_SLAB_BYTES", 5 * 64)
    store = gpu.block_store(StateGroup(Recurrent(((1, 4), (1, 1, 4))), (0, 1)), "f32", 40 * 64)
    rng, contents = random.Random(0), {}
    for turn in range(600):
        block, is_growing = rng.randrange(store.capacity), turn // 150 % 2 == 0
        if rng.random() < (0.2 if is_growing else 0.9):
            store.discard(block)
            contents.pop(block, None)
        elif contents and rng.random() < 0.3:
            store.copy(source := rng.choice(list(contents)), block)
            contents[block] = contents[source]
        else:
            store.memory(block)[:] = contents[block] = turn % 256
        taken_bytes = sum(slab.nbytes for slab in store._slabs)
        assert taken_bytes <= (len(contents) + 5) * store.block_bytes
        assert {each: {*store.memory(each).tolist()} for each in contents} == {
            each: {value} for each, value in contents.items()
        }
        live = np.array(list(contents), np.int64)
        assert store.table.cpu().numpy()[live].tolist() == store.addresses(live).tolist()
