"""The open requests: it turns more away when there are too many, or the server is stopping."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stretto.config import format_bytes
from stretto.server.core.exchange import Exchange
from stretto.server.core.guard import Key
from stretto.server.limits import MOST_OPEN_BYTES
from stretto.server.sending.errors import HTTPError


class Traffic:
    def __init__(self, most_open: Callable[[], int]) -> None:
        self.is_draining = False
        self._most_open = most_open
        self._open: dict[Exchange, None] = {}  # in their order of arrival
        self._input_bytes = 0
        self._counting = threading.Lock()
        self._drained = asyncio.Event()

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Exchange]:
        return iter(self._open)

    def owned_by(self, key: Key | None) -> list[Exchange]:
        """Those that have an id, and whose work has not ended."""
        return [each for each in self._open if each.key == key and each.id and each.status]

    @contextmanager
    def admit(self, exchange: Exchange) -> Iterator[None]:
        self.refuse_if_draining()
        if len(self._open) >= self._most_open():
            raise _overloaded("its queue is full")
        self._open[exchange] = None
        try:
            yield
        finally:
            with self._counting:
                del self._open[exchange]
                self._input_bytes -= exchange.input_bytes
            if self.is_draining and not self._open:
                self._drained.set()

    def count_input(self, exchange: Exchange, nbytes: int) -> None:
        """For what stays in memory until the request ends. Any thread may call it.

        A request that is alone always has room, so trying again can succeed.
        """
        with self._counting:
            if exchange not in self._open:  # its client has gone
                return
            others = self._input_bytes - exchange.input_bytes
            if others and self._input_bytes + nbytes > MOST_OPEN_BYTES:
                raise _overloaded(f"the open requests hold {format_bytes(self._input_bytes)}")
            self._input_bytes += nbytes
            exchange.input_bytes += nbytes

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise HTTPError(
                503, "The server is stopping. Send the request again.", code="server_stopping"
            )

    async def drain(self, timeout_s: float) -> None:
        """Admits no more, and waits for the open ones."""
        self.is_draining = True
        with suppress(TimeoutError):
            if self._open:
                await asyncio.wait_for(self._drained.wait(), timeout_s)

    def stop_waiting(self) -> None:
        self._drained.set()


def _overloaded(cause: str) -> HTTPError:
    return HTTPError(
        429, f"The server is overloaded: {cause}. Try again soon.", code="server_overloaded"
    )
