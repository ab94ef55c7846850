"""Names, sharing and eviction, across groups and models on one ledger."""

import ctypes
import mmap

from stretto.backends.registry import open_backend
from stretto.backends.state import Paged, StateGroup
from stretto.cache.cache import Cache
from stretto.cache.ledger import Ledger
from tests.support.simulated_store import SimulatedStore


def new_cache(ledger, *block_bytes, identity="model"):
    stores = [SimulatedStore(size, ledger.budget_bytes) for size in block_bytes or [1]]
    return Cache(stores, ledger, identity, share_prefixes=True, in_flight_tokens=64)


def hold(cache, tokens, salt=None):
    holding = cache.open(list(tokens), salt)
    assert cache.admit(holding, cache.cached_tokens(holding, len(tokens)), len(tokens))
    cache.grow(holding, len(tokens))
    cache.publish(holding, len(tokens))
    return holding


def leave(cache, tokens, salt=None):
    cache.release(hold(cache, tokens, salt))


def found(cache, tokens, salt=None):
    return cache.cached_tokens(cache.open(list(tokens), salt), len(tokens))


def test_only_whole_blocks_of_the_same_prefix_are_found():
    cache = new_cache(Ledger(9))
    leave(cache, range(40))
    assert found(cache, range(40)) == 32
    assert found(cache, [*range(31), 99]) == 16
    assert found(cache, [99, *range(1, 40)]) == 0
    assert found(cache, range(16, 32)) == 0


def test_names_depend_on_the_model_and_the_salt():
    roots = [("a", None), ("b", None), ("a", ""), ("a", "None"), ("a", "bc"), ("ab", "c")]
    names = {
        new_cache(Ledger(1), identity=identity).open([0] * 16, salt).chain.name_at(16)
        for identity, salt in roots
    }
    assert len(names) == len(roots)


def test_a_shared_block_is_charged_once_and_kept_for_its_last_holder():
    ledger = Ledger(9)
    cache = new_cache(ledger)
    first, second = hold(cache, range(33)), hold(cache, range(33))
    assert first.tables[0][:2] == second.tables[0][:2]
    assert ledger.held_bytes == 4
    cache.release(first)
    assert (ledger.held_bytes, ledger.idle_bytes) == (3, 1)


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    cache = new_cache(Ledger(4))
    for token in (1, 2, 1):
        leave(cache, [token] * 32)
    leave(cache, [3] * 16)
    assert [found(cache, [token] * 32) for token in (1, 2, 3)] == [32, 16, 16]


def test_a_block_with_nothing_to_find_is_reused_before_the_pool_grows():
    ledger = Ledger(100)
    cache = new_cache(ledger)
    for token in range(20):
        leave(cache, [token] * 10)
    assert ledger.idle_bytes == 1


def test_a_promise_evicts_nothing_until_it_is_taken_up():
    ledger = Ledger(4)
    cache = new_cache(ledger)
    leave(cache, range(64))
    holding = cache.open([9] * 64, None)
    assert cache.admit(holding, 0, 64)
    assert (ledger.room_bytes, found(cache, range(64))) == (0, 64)
    cache.grow(holding, 1)
    assert found(cache, range(64)) == 48


def test_a_refused_admission_takes_nothing():
    ledger = Ledger(4)
    cache = new_cache(ledger)
    leave(cache, range(32))
    hold(cache, [9] * 32)
    holding = cache.open(list(range(33)), None)
    assert not cache.admit(holding, 32, 33)
    assert (holding.tables, ledger.held_bytes, ledger.promised_bytes) == ([[]], 2, 0)


def test_a_prefix_is_found_only_as_far_as_every_group_has_it():
    ledger = Ledger(2 * (2 + 3))
    cache = new_cache(ledger, 2, 3)
    assert cache.longest_sequence(2**20) == 32
    leave(cache, range(32))
    leave(new_cache(ledger, 1, identity="other"), [9] * 16)
    assert found(cache, range(32)) == 16


def test_eviction_takes_the_tails_of_all_groups_before_the_head_of_any():
    cache = new_cache(Ledger(4 * 2), 1, 1)
    leave(cache, range(64))
    leave(cache, [9] * 32)
    assert found(cache, range(64)) == 32


def resident_share(store):
    """Of the store's pages, the share that the system keeps in memory."""
    nbytes = store.capacity * store.block_bytes
    pages = (ctypes.c_ubyte * -(-nbytes // mmap.PAGESIZE))()
    address = ctypes.c_void_p(store.memory.block(0).ctypes.data)
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(nbytes), pages) == 0
    return sum(page & 1 for page in pages) / len(pages)


def test_eviction_across_pools_gives_the_memory_back_to_the_system():
    backend, ledger = open_backend("cpu", 1), Ledger(2**24)
    first, second = (
        backend.block_store(StateGroup(Paged(heads, 128), (0, 1, 2, 3)), "f32", ledger.budget_bytes)
        for heads in (16, 8)
    )

    def fill(store):
        cache = Cache([store], ledger, str(store.group), share_prefixes=True, in_flight_tokens=64)
        holding = hold(cache, range(cache.longest_sequence(2**20)))
        for block in holding.tables[0]:
            store.memory.block(block)[:] = 1
        cache.release(holding)

    assert resident_share(first) == 0
    fill(first)
    assert (resident_share(first), resident_share(second)) == (1, 0)
    fill(second)
    # A page that two blocks share stays, which is one for each block.
    assert resident_share(first) <= 2 * mmap.PAGESIZE / first.block_bytes
    assert resident_share(second) == 1
