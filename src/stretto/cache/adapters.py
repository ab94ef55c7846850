"""Adapters in the ledger: charged once, pinned while any sequence runs on them, then evictable."""

from collections.abc import Callable

from stretto.backends.backend import Adapter
from stretto.cache.claim import Claim
from stretto.cache.ledger import Ledger


class CachedAdapter:
    """It lives for as long as a request wants it, or the ledger keeps it."""

    def __init__(self, digest: str, nbytes: int, load: Callable[[], Adapter]) -> None:
        self.digest = digest
        self.nbytes = nbytes
        self._load = load
        self.holders = 0
        self.charged = False
        self._weights: Adapter | None = None

    def weights(self) -> Adapter:
        """Only for a holder. It reads the files if it must, and so may raise `ModelError`."""
        if self._weights is None:
            self._weights = self._load()
        return self._weights

    def evict(self) -> None:
        self.charged, self._weights = False, None


class AdapterClaim(Claim):
    def __init__(self, adapter: CachedAdapter, ledger: Ledger) -> None:
        self._adapter = adapter
        self._ledger = ledger

    def bytes_to_admit(self, position: int, tokens: int) -> int:
        return 0 if self._adapter.holders else self._adapter.nbytes

    def pin(self, position: int) -> None:
        adapter = self._adapter
        if not adapter.charged:
            self._ledger.promise(adapter.nbytes)
        elif not adapter.holders:
            self._ledger.set_held(adapter)
        adapter.holders += 1

    def begin(self) -> None:
        adapter = self._adapter
        if not adapter.charged:
            self._ledger.promise(-adapter.nbytes)
            self._ledger.charge(adapter.nbytes)
            adapter.charged = True

    def release(self) -> None:
        self._adapter.holders -= 1
        if not self._adapter.holders:
            self._ledger.set_idle(self._adapter)
