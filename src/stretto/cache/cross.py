"""A claim on the keys and values of an encoder's output, which are of use only whole."""

from functools import cached_property

from stretto.cache.chain import Chain, blocks_for, link
from stretto.cache.claim import KeptClaim
from stretto.cache.pool import Block, BlockPool


class CrossClaim(KeptClaim):
    """The chain's root covers the encoder's input, so it names these blocks."""

    def __init__(self, pool: BlockPool, chain: Chain, encoder_tokens: int, pieces: int) -> None:
        super().__init__(pool, chain, publishes=True)
        self._pieces = pieces
        self._blocks = blocks_for(encoder_tokens)

    @cached_property
    def _names(self) -> list[bytes]:
        return [link(self._chain.root, [index]) for index in range(self._blocks)]

    def quota(self, tokens: int) -> int:
        return self._blocks

    def resumable(self, position: int) -> int:
        return position if len(self.cached(position)) == self._blocks else -self._pieces

    def cached(self, position: int) -> list[Block]:
        return self.pool.find_run(self._names) if position >= 0 else []

    def grow(self, start: int, end: int) -> None:
        while len(self.table) < self._blocks:
            self.table.append(self._take())

    def land(self, start: int, end: int) -> None:
        if start < 0 <= end:
            for block_id, name in zip(self.table, self._names, strict=True):
                self.pool.publish(block_id, name)
