"""A claim on the keys and values of an encoder's output, which are of use only whole."""

from functools import cached_property

from stretto.cache.chain import Chain, blocks_for, link
from stretto.cache.claim import KeptClaim
from stretto.cache.pool import Block, BlockPool
from stretto.models.encoder import EncoderInput


class CrossClaim(KeptClaim):
    def __init__(self, pool: BlockPool, chain: Chain, name: bytes, source: EncoderInput) -> None:
        super().__init__(pool, chain, publishes=True)
        self._name = name
        self._source = source
        self._blocks = blocks_for(source.tokens)

    @cached_property
    def _names(self) -> list[bytes]:
        return [link(self._name, [index]) for index in range(self._blocks)]

    def quota(self, tokens: int) -> int:
        return self._blocks

    def unencoded(self, position: int) -> dict[bytes, EncoderInput]:
        return {} if self.cached(position) else {self._name: self._source}

    def cached(self, position: int) -> list[Block]:
        blocks = self.pool.find_run(self._names)
        return blocks if len(blocks) == self._blocks else []

    def grow(self, start: int, end: int) -> None:
        while len(self.table) < self._blocks:
            self.table.append(self._take())

    def encoded(self, name: bytes) -> None:
        if name == self._name:
            for block_id, block_name in zip(self.table, self._names, strict=True):
                self.pool.publish(block_id, block_name)
