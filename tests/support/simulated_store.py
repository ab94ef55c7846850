"""Simulated memory for each kind of state. It holds digests, and checks every read against them."""

from stretto.backends.state import BLOCK_TOKENS, Cross, Paged, Recurrent, StateGroup, StateSpec
from stretto.cache.chain import blocks_for

FULL, WINDOW, CROSS, SLOT = Paged(1, 1), Paged(1, 1, 20), Cross(1, 1), Recurrent(((1,), (1,)))


class SimulatedStore:
    def __init__(self, block_bytes: int, most_bytes: int, spec: StateSpec = FULL) -> None:
        self.spec = spec
        self.group = StateGroup(spec, (0,))
        self.block_bytes = block_bytes
        self.capacity = most_bytes // block_bytes
        self.memory: dict[int, list[int | None]] = {}

    def discard(self, block: int) -> None:
        self.memory.pop(block, None)

    def copy(self, source: int, destination: int) -> None:
        self.memory[destination] = list(self.memory[source])

    def write(self, table: list[int], position: int, digest: int | None) -> None:
        block, offset = divmod(position, BLOCK_TOKENS)
        assert 0 <= table[block] < self.capacity
        self.memory.setdefault(table[block], [None] * BLOCK_TOKENS)[offset] = digest

    def read(self, table: list[int], start: int, end: int) -> list[int | None]:
        blocks = table[start // BLOCK_TOKENS : blocks_for(end)]
        held = [digest for block in blocks for digest in self.memory[block]]
        return held[start % BLOCK_TOKENS :][: end - start]

    def first_read(self, start: int) -> int:
        """The first position that a step from this one attends to."""
        window = self.spec.window if isinstance(self.spec, Paged) else None
        return max(0, start + 1 - window) if window else 0

    def written(self, table: list[int], start: int, encodes: bool) -> list[int]:
        """The blocks that a step from this position may write."""
        if isinstance(self.spec, Cross):
            return table if encodes else []
        return table if isinstance(self.spec, Recurrent) else table[start // BLOCK_TOKENS :]

    def remember(self, table: list[int], encoded: list[int]) -> None:
        if isinstance(self.spec, Cross):
            for position, digest in enumerate(encoded):
                self.write(table, position, digest)

    def decode(self, table: list[int], start: int, own: list, encoded: list[int]) -> None:
        """Runs from `start` to the end of `own`, which has the right digest for each position."""
        if isinstance(self.spec, Cross):
            assert self.read(table, 0, len(encoded)) == encoded, "a span read another input"
        elif isinstance(self.spec, Recurrent):
            assert len(table) == 1
            if start:
                assert self.read(table, 0, 1) == [own[start - 1]], "a slot held another prefix"
            self.write(table, 0, own[-1])
        else:
            for position in range(start, len(own)):
                self.write(table, position, own[position])
            first = self.first_read(start)
            assert self.read(table, first, len(own)) == own[first:], "a span read another prefix"
