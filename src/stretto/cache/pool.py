"""The blocks of one group: who holds each, and the name under which a full one can be found."""

from dataclasses import dataclass

from stretto.backends.backend import BlockStore
from stretto.cache.ledger import Ledger


@dataclass(eq=False, slots=True)
class Block:
    pool: "BlockPool"
    id: int
    holders: int = 0
    name: bytes | None = None

    @property
    def nbytes(self) -> int:
        return self.pool.block_bytes

    def evict(self) -> None:
        self.pool.evict(self)


class BlockPool:
    """A named block is never written again, which is what makes it safe to share."""

    def __init__(self, store: BlockStore, ledger: Ledger) -> None:
        self.block_bytes = store.block_bytes
        self.blocks: list[Block] = []  # by id; grows on use, so a quiet server stays small
        self._store = store
        self._ledger = ledger
        self._named: dict[bytes, Block] = {}
        self._spare: dict[Block, None] = {}  # idle and nameless, but still in memory
        self._evicted: list[Block] = []

    def find(self, name: bytes) -> Block | None:
        return self._named.get(name)

    def take(self) -> int:
        """Returns a block to write to. The ledger must have room for it."""
        victim = next(iter(self._spare), None) or self._ledger.next_victim(self.block_bytes)
        if isinstance(victim, Block) and victim.pool is self:
            self._forget(victim)
            return self.share(victim)
        self._ledger.charge(self.block_bytes)
        if self._evicted:
            block = self._evicted.pop()
        else:
            assert len(self.blocks) < self._store.capacity
            block = Block(self, len(self.blocks))
            self.blocks.append(block)
        block.holders = 1
        return block.id

    def share(self, block: Block) -> int:
        if block.holders == 0:
            self._ledger.set_held(block)
        block.holders += 1
        return block.id

    def give_back(self, block_id: int) -> None:
        block = self.blocks[block_id]
        block.holders -= 1
        if block.holders == 0:
            self._ledger.set_idle(block)
            if block.name is None:
                self._set_spare(block)

    def publish(self, block_id: int, name: bytes) -> None:
        """Names a full block, unless a sequence holds one of that name already.

        An idle one gives its name up: it is older than the blocks that will follow this one, and
        its eviction would leave them out of reach.
        """
        if (twin := self._named.get(name)) is not None:
            if twin.holders:
                return
            self._forget(twin)
            self._set_spare(twin)
        self._named[name] = self.blocks[block_id]
        self.blocks[block_id].name = name

    def evict(self, block: Block) -> None:
        self._forget(block)
        self._store.discard(block.id)
        self._evicted.append(block)

    def _set_spare(self, block: Block) -> None:
        self._spare[block] = None
        self._ledger.set_useless(block)

    def _forget(self, block: Block) -> None:
        if block.name is None:
            del self._spare[block]
        else:
            del self._named[block.name]
            block.name = None
