"""All of a model's state behind two questions: does it fit, and what can be skipped?"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from stretto.backends.backend import Array, BlockStore
from stretto.backends.state import BLOCK_TOKENS, Cross, Paged, Recurrent
from stretto.cache.adapters import AdapterClaim, CachedAdapter
from stretto.cache.chain import Chain, block_ends, blocks_for, link
from stretto.cache.claim import Claim, PoolClaim
from stretto.cache.cross import CrossClaim
from stretto.cache.ledger import Ledger
from stretto.cache.paged import PagedClaim, WindowClaim
from stretto.cache.pool import BlockPool
from stretto.cache.recurrent import Save, SlotClaim

_MOST_SEEN_BLOCKS = 2**15


@dataclass(eq=False, slots=True)
class Holding:
    """One sequence's part of the cache. Its chain outlasts a pause; the rest does not."""

    chain: Chain
    claims: list[Claim]  # one for each group, and then any adapter's
    tables: list[list[int]]  # by group; the claims' live lists
    saves: list[Save]
    adapter: CachedAdapter | None
    computed: int = 0  # positions whose state has landed
    planned: int = 0  # the same, once its steps in flight have landed
    reserved_tokens: int = 0  # what it may grow to without asking
    activations: Array | None = None  # between two pieces of the encoder


class Cache:
    """A model with an encoder has `encoder_pieces` positions before the first, one for each piece.

    `in_flight_tokens` is the most that one sequence can have in launched steps.
    """

    def __init__(
        self,
        stores: Sequence[BlockStore],
        ledger: Ledger,
        identity: str,
        *,
        share_prefixes: bool,
        in_flight_tokens: int,
        encoder_pieces: int = 0,
    ) -> None:
        self.pools = [BlockPool(store, ledger) for store in stores]
        self.ledger = ledger
        self.encoder_pieces = encoder_pieces
        self._identity = identity
        self._share_prefixes = share_prefixes
        self._in_flight_tokens = in_flight_tokens
        # Names alone, kept longer than state is, to tell where a new prompt parts from old ones.
        # One that is yet to be computed has the marks of the first sequence that will compute it.
        self._seen: OrderedDict[bytes, set[int] | None] = OrderedDict()

    def open(
        self,
        token_ids: list[int],
        salt: str | None,
        *,
        request_id: str = "",
        encoder_token_ids: Sequence[int] = (),
        adapter: CachedAdapter | None = None,
    ) -> Holding:
        # Without prefix caching, a request's choices still share their encoder's output.
        scope = None if self._share_prefixes else request_id
        origin = ascii((self._identity, salt, scope, adapter and adapter.digest))
        chain, saves = Chain(link(origin.encode(), encoder_token_ids), token_ids), list[Save]()
        if self._share_prefixes:
            self._mark_parting(chain)
        groups = self._claim_groups(chain, len(encoder_token_ids), saves)
        claims = [*groups, *([AdapterClaim(adapter, self.ledger)] if adapter else [])]
        return Holding(chain, claims, [claim.table for claim in groups], saves, adapter)

    def bytes_for(self, tokens: int) -> int:
        """The most that a sequence of this length needs, be it encoder's input or its own."""
        claims = self._claim_groups(Chain(b"", []), tokens, [])
        return sum(claim.bytes_to_reserve(tokens) for claim in claims)

    def longest_sequence(self, most_tokens: int, beside_bytes: int = 0) -> int:
        """The most tokens, up to `most_tokens`, that one sequence can hold with no other."""
        room = self.ledger.budget_bytes - beside_bytes
        return bisect_right(range(1, most_tokens + 1), room, key=self.bytes_for)

    def cached_tokens(self, holding: Holding, limit: int) -> int:
        """The last position, up to `limit`, from which every kind of state could go on."""
        position = limit - limit % BLOCK_TOKENS if self._share_prefixes else 0
        while (lower := min(claim.resumable(position) for claim in holding.claims)) < position:
            position = lower
        return position

    def wait_for(self, other: Holding, holding: Holding, cached: int, limit: int) -> bool:
        """Whether `other` is about to compute what `holding` would begin with.

        If so, it is asked for a checkpoint where the two part.
        """
        if cached < 0:
            return other.computed < 0 and other.chain.root == holding.chain.root
        if not self._share_prefixes:
            return False
        shared = holding.chain.shared_tokens(other.chain, cached, limit)
        if shared <= max(cached, other.computed):
            return False
        other.chain.marks.add(shared)
        return True

    def lacks_only_adapter(self, holding: Holding, cached: int, tokens: int) -> bool:
        needs = [claim.bytes_to_admit(cached, tokens) for claim in holding.claims]
        return sum(needs[: len(self.pools)]) <= self.ledger.room_bytes < sum(needs)

    def lacks_adapter_beside(self, others: list[Holding], holding: Holding, tokens: int) -> bool:
        """Whether it might not fit with a new adapter, even if only `others` held anything."""
        if any(other.adapter is holding.adapter for other in others):
            return False
        lengths = {other: other.reserved_tokens for other in others} | {holding: tokens}
        nbytes = sum(adapter.nbytes for adapter in {h.adapter for h in lengths} if adapter)
        for member, length in lengths.items():
            pooled = (claim for claim in member.claims if isinstance(claim, PoolClaim))
            nbytes += sum(claim.quota(length) * claim.pool.block_bytes for claim in pooled)
        return nbytes > self.ledger.budget_bytes

    def admit(self, holding: Holding, cached: int, tokens: int) -> bool:
        """Takes the cached prefix and reserves room for `tokens` in all, or does nothing."""
        claims = holding.claims
        if sum(claim.bytes_to_admit(cached, tokens) for claim in claims) > self.ledger.room_bytes:
            return False
        for claim in claims:
            claim.pin(cached)
        self.reserve(holding, tokens)
        for claim in claims:
            claim.begin()
        holding.computed = holding.planned = cached
        holding.chain.marks.add(cached)
        return True

    def reserve(self, holding: Holding, tokens: int) -> bool:
        """Makes sure that the sequence can grow to `tokens`, if there is room."""
        if tokens <= holding.reserved_tokens:
            return True
        if sum(claim.bytes_to_reserve(tokens) for claim in holding.claims) > self.ledger.room_bytes:
            return False
        for claim in holding.claims:
            claim.reserve(tokens)
        holding.reserved_tokens = blocks_for(tokens) * BLOCK_TOKENS
        return True

    def grow(self, holding: Holding, end: int) -> None:
        """Turns what was reserved into memory that a step up to this position can write."""
        assert end <= holding.reserved_tokens
        for claim in holding.claims:
            claim.grow(holding.planned, end)
        holding.planned = end

    def publish(self, holding: Holding, end: int) -> None:
        """Offers the state that a landed step has made to later requests."""
        start, holding.computed = holding.computed, end
        if start // BLOCK_TOKENS == end // BLOCK_TOKENS:
            return
        for claim in holding.claims:
            claim.land(start, end)
        for block_end in block_ends(max(start, 0), end) if self._share_prefixes else ():
            self._see(holding.chain.name_at(block_end), None)

    def release(self, holding: Holding) -> None:
        """Gives back everything at once. What was published stays for as long as there is room."""
        # The tail goes idle first, and so is evicted first: it is no use without what precedes it.
        for index in reversed(range(blocks_for(holding.planned))):
            for claim in holding.claims:
                claim.release_block(index)
        for claim in holding.claims:
            claim.release()
        holding.computed = holding.planned = holding.reserved_tokens = 0
        holding.activations = None

    def _mark_parting(self, chain: Chain) -> None:
        """On arrival, since the other prompt may be past that place when this one's turn comes."""
        names = {end: chain.name_at(end) for end in block_ends(0, len(chain.token_ids))}
        if parting := max((end for end, name in names.items() if name in self._seen), default=0):
            chain.marks.add(parting)
            if marks := self._seen[names[parting]]:
                marks.add(parting)
        for name in names.values():
            self._see(name, self._seen.get(name) or chain.marks)

    def _see(self, name: bytes, marks: set[int] | None) -> None:
        self._seen[name] = marks
        self._seen.move_to_end(name)
        if len(self._seen) > _MOST_SEEN_BLOCKS:
            self._seen.popitem(last=False)

    def _claim_groups(
        self, chain: Chain, encoder_tokens: int, saves: list[Save]
    ) -> list[PoolClaim]:
        claims: list[PoolClaim] = []
        shares = self._share_prefixes
        for group, pool in enumerate(self.pools):
            match pool.spec:
                case Paged(window=int(window)):
                    claims.append(
                        WindowClaim(pool, chain, window, self._in_flight_tokens, publishes=shares)
                    )
                case Paged():
                    claims.append(PagedClaim(pool, chain, publishes=shares))
                case Recurrent():
                    claims.append(SlotClaim(pool, chain, group, saves, publishes=shares))
                case Cross():
                    claims.append(CrossClaim(pool, chain, encoder_tokens, self.encoder_pieces))
        return claims
