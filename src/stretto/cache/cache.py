"""All of a model's state behind two questions: does it fit, and what can be skipped?"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from stretto.backends.backend import BlockStore
from stretto.backends.state import BLOCK_TOKENS
from stretto.cache.ledger import Ledger
from stretto.cache.paged import PagedState, blocks_for
from stretto.cache.pool import BlockPool


@dataclass(eq=False, slots=True)
class Holding:
    """One sequence's part of the cache. Its tokens and names outlast a pause; the rest does not."""

    token_ids: list[int]  # the sequence's live list
    root: bytes  # what the first block's name is chained to
    tables: list[list[int]]  # by group
    names: list[bytes] = field(default_factory=list)  # of its full blocks, made on demand
    published_blocks: int = 0
    held_tokens: int = 0  # what the tables have room for
    reserved_tokens: int = 0  # what they may grow to without asking

    def names_up_to(self, tokens: int) -> list[bytes]:
        """Each name is a hash of everything that its block's contents depend on."""
        for index in range(len(self.names), tokens // BLOCK_TOKENS):
            block = array("I", self.token_ids[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
            parent = self.names[-1] if self.names else self.root
            self.names.append(hashlib.sha256(parent + block.tobytes()).digest())
        return self.names[: tokens // BLOCK_TOKENS]


class Cache:
    def __init__(
        self, stores: Sequence[BlockStore], ledger: Ledger, identity: str, *, share_prefixes: bool
    ) -> None:
        self.groups = [PagedState(BlockPool(store, ledger)) for store in stores]
        self._ledger = ledger
        self._identity = identity
        self._share_prefixes = share_prefixes

    def open(self, token_ids: list[int], salt: str | None) -> Holding:
        root = hashlib.sha256(ascii((self._identity, salt)).encode()).digest()
        return Holding(token_ids, root, [[] for _ in self.groups])

    def longest_sequence(self) -> int:
        """The most tokens that one sequence can hold, with the whole budget to itself."""
        return self._ledger.budget_bytes // self.bytes_for(BLOCK_TOKENS) * BLOCK_TOKENS

    def bytes_for(self, end: int, start: int = 0) -> int:
        return sum(group.bytes_to_grow(start, end) for group in self.groups)

    def cached_tokens(self, holding: Holding, limit: int) -> int:
        """How many leading tokens, up to `limit`, need not be computed."""
        if not self._share_prefixes:
            return 0
        names = holding.names_up_to(limit)
        return min(group.resumable_blocks(names) for group in self.groups) * BLOCK_TOKENS

    def will_publish(self, other: Holding, holding: Holding, cached: int, limit: int) -> bool:
        """Whether `other` is about to compute the block that `holding` would begin with."""
        index, end = cached // BLOCK_TOKENS, cached + BLOCK_TOKENS
        return (
            self._share_prefixes
            and other.published_blocks <= index
            and end <= min(limit, len(other.token_ids))
            and other.names_up_to(end)[index] == holding.names[index]
        )

    def admit(self, holding: Holding, cached: int, tokens: int) -> bool:
        """Takes the cached prefix and reserves room for `tokens` in all, or does nothing."""
        names = holding.names_up_to(cached)
        needed = sum(group.bytes_to_resume(names) for group in self.groups)
        if needed + self.bytes_for(tokens, cached) > self._ledger.room_bytes:
            return False
        for group, table in zip(self.groups, holding.tables, strict=True):
            group.resume(table, names)
        holding.published_blocks = len(names)
        holding.held_tokens = holding.reserved_tokens = cached
        return self.reserve(holding, tokens)

    def reserve(self, holding: Holding, tokens: int) -> bool:
        """Makes sure that the sequence can grow to `tokens`, if there is room."""
        if tokens <= holding.reserved_tokens:
            return True
        needed = self.bytes_for(tokens, holding.reserved_tokens)
        if needed > self._ledger.room_bytes:
            return False
        self._ledger.promise(needed)
        holding.reserved_tokens = blocks_for(tokens) * BLOCK_TOKENS
        return True

    def grow(self, holding: Holding, tokens: int) -> None:
        """Turns what was reserved into memory that a step can write."""
        if tokens <= holding.held_tokens:
            return
        assert tokens <= holding.reserved_tokens
        self._ledger.promise(-self.bytes_for(tokens, holding.held_tokens))
        for group, table in zip(self.groups, holding.tables, strict=True):
            group.grow(table, tokens)
        holding.held_tokens = blocks_for(tokens) * BLOCK_TOKENS

    def publish(self, holding: Holding, computed: int) -> None:
        """Offers the blocks that a landed step has filled to later requests."""
        if computed // BLOCK_TOKENS == holding.published_blocks or not self._share_prefixes:
            return
        names = holding.names_up_to(computed)
        for index in range(holding.published_blocks, len(names)):
            for group, table in zip(self.groups, holding.tables, strict=True):
                group.publish(table, index, names[index])
        holding.published_blocks = len(names)

    def release(self, holding: Holding) -> None:
        """Gives back everything at once. What was published stays for as long as there is room."""
        self._ledger.promise(-self.bytes_for(holding.reserved_tokens, holding.held_tokens))
        # The tail goes idle first, and so is evicted first: it is no use without what precedes it.
        for index in reversed(range(blocks_for(holding.held_tokens))):
            for group, table in zip(self.groups, holding.tables, strict=True):
                if index < holding.published_blocks:  # a twin that had the name may have let go
                    group.publish(table, index, holding.names[index])
                group.release_last(table)
        holding.published_blocks = holding.held_tokens = holding.reserved_tokens = 0
