"""A claim on the results of an encoder that stand in for some of a prompt's tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stretto.backends.backend import Array
from stretto.cache.claim import Claim
from stretto.cache.ledger import Ledger
from stretto.models.encoder import EncoderInput

Results = dict[bytes, "Result"]  # by name


@dataclass(eq=False, slots=True)
class Result:
    index: Results  # which has it once it is published
    name: bytes
    nbytes: int
    holders: int = 0
    rows: Array | None = None

    def evict(self) -> None:
        del self.index[self.name]


class SplicedClaim(Claim):
    """Holds only the results that lie ahead: behind, the decoder's own state has all they gave."""

    def __init__(
        self,
        index: Results,
        ledger: Ledger,
        sources: Sequence[tuple[bytes, EncoderInput]],
        row_bytes: int,
    ) -> None:
        self.held: Results = {}
        self._index = index
        self._ledger = ledger
        self._sources = sources
        self._row_bytes = row_bytes
        self._last = dict(sources)  # a prompt may show one picture twice

    @property
    def most_bytes(self) -> int:
        return sum(source.tokens for source in self._last.values()) * self._row_bytes

    def runs(self, start: int, end: int) -> Iterator[tuple[int, Array]]:
        """The rows that stand in for some of these positions, each run with its first position."""
        for name, source in self._sources:
            at = source.positions
            first, last = max(start, at.start), min(end, at.stop)
            if first < last and (rows := self.held[name].rows) is not None:  # or it has failed
                yield first, rows[first - at.start : last - at.start]

    def unencoded(self, position: int) -> dict[bytes, EncoderInput]:
        return {name: s for name, s in self._ahead(position).items() if name not in self._index}

    def bytes_to_admit(self, position: int, tokens: int) -> int:
        return sum(result.nbytes for result in self._results(position) if not result.holders)

    def pin(self, position: int) -> None:
        for result in self._results(position):
            if not self._is_published(result):
                self._ledger.promise(result.nbytes)
            elif not result.holders:
                self._ledger.set_held(result)
            result.holders += 1
            self.held[result.name] = result

    def begin(self) -> None:
        for result in self.held.values():
            if not self._is_published(result):
                self._ledger.promise(-result.nbytes)
                self._ledger.charge(result.nbytes)

    def encoded(self, name: bytes) -> None:
        if name in self.held:
            self._index.setdefault(name, self.held[name])

    def land(self, start: int, end: int) -> None:
        for name in [name for name in self.held if self._last[name].positions.stop <= end]:
            self._let_go(name)

    def release(self) -> None:
        for name in reversed(list(self.held)):  # the last is needed last, so it is evicted first
            self._let_go(name)

    def _ahead(self, position: int) -> dict[bytes, EncoderInput]:
        return {name: s for name, s in self._last.items() if s.positions.stop > position}

    def _results(self, position: int) -> list[Result]:
        return [
            self._index.get(name) or Result(self._index, name, source.tokens * self._row_bytes)
            for name, source in self._ahead(position).items()
        ]

    def _is_published(self, result: Result) -> bool:
        return self._index.get(result.name) is result

    def _let_go(self, name: bytes) -> None:
        result = self.held.pop(name)
        result.holders -= 1
        if not self._is_published(result):
            self._ledger.free(result.nbytes)
        elif not result.holders:
            self._ledger.set_idle(result)
