"""How a sequence holds paged state: one block for each `BLOCK_TOKENS` positions, from the first."""

from stretto.backends.state import BLOCK_TOKENS
from stretto.cache.pool import Block, BlockPool


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class PagedState:
    """Works on one sequence's table of block ids at a time."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    def resumable_blocks(self, names: list[bytes]) -> int:
        """How many of these leading blocks a sequence could skip."""
        return len(self._cached(names))

    def bytes_to_resume(self, names: list[bytes]) -> int:
        """Blocks that another sequence holds are paid for already."""
        return sum(block.nbytes for block in self._cached(names) if block.holders == 0)

    def resume(self, table: list[int], names: list[bytes]) -> None:
        table += map(self.pool.share, self._cached(names))

    def bytes_to_grow(self, start: int, end: int) -> int:
        """What a sequence that has room for `start` tokens needs to reach `end`."""
        return (blocks_for(end) - blocks_for(start)) * self.pool.block_bytes

    def grow(self, table: list[int], tokens: int) -> None:
        while len(table) < blocks_for(tokens):
            table.append(self.pool.take())

    def publish(self, table: list[int], index: int, name: bytes) -> None:
        self.pool.publish(table[index], name)

    def release_last(self, table: list[int]) -> None:
        self.pool.give_back(table.pop())

    def _cached(self, names: list[bytes]) -> list[Block]:
        blocks = []
        for name in names:
            if (block := self.pool.find(name)) is None:
                break
            blocks.append(block)
        return blocks
