"""A caller's handle on the requests of one call, while an engine runs them."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Self

from stretto.front.open_request import OpenRequest
from stretto.outputs import RequestMetrics, RequestStatus


class Submission:
    """The requests of one call, one for each prompt. Leaving its `with` block cancels them."""

    def __init__(self, client_id: str, cancel: Callable[["Submission"], None]) -> None:
        self.client_id = client_id
        self.requests: list[OpenRequest] = []
        # These two remember a call that came while the prompts were still being tokenised.
        self.paused = False
        self.cancelled = False
        self.expiry: asyncio.TimerHandle | None = None  # set while it is paused
        self.error: Exception | None = None  # one that is not in a request's record
        self._cancel = cancel
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def finished(self) -> bool:
        return all(request.record.finished for request in self.requests)

    @property
    def status(self) -> RequestStatus | None:
        """That of its first open request, or `None` if all have ended."""
        if not self.requests:
            return RequestStatus.PAUSED if self.paused else RequestStatus.QUEUED
        return next((request.record.status for _, request in self.unfinished()), None)

    def metrics(self) -> list[RequestMetrics]:
        return [request.record.metrics() for request in self.requests]

    def unfinished(self) -> Iterator[tuple[str, OpenRequest]]:
        """Each open request, with the id that its stage knows it by."""
        for request in self.requests:
            if not request.record.finished:
                yield request.record.request.request_id, request

    def stop_expiry(self) -> None:
        if self.expiry is not None:
            self.expiry.cancel()
            self.expiry = None

    async def changed(self) -> None:
        """Waits for news. It gathers in the records, so a slow reader costs no queue."""
        await self._changed.wait()
        self._changed.clear()

    def notify(self) -> None:
        self._changed.set()

    def cancel(self) -> None:
        self._cancel(self)


class Series(Submission):
    """A submission whose requests come in rounds. Between two of them it is still open."""

    def __init__(self, client_id: str, cancel: Callable[[Submission], None]) -> None:
        super().__init__(client_id, cancel)
        self.ended = False
        self._earlier: list[RequestMetrics] = []
        self._round_ended = asyncio.Event()

    @property
    def finished(self) -> bool:
        return self.ended

    @property
    def status(self) -> RequestStatus | None:
        if self.ended:
            return None
        return super().status or (RequestStatus.PAUSED if self.paused else RequestStatus.QUEUED)

    def metrics(self) -> list[RequestMetrics]:
        return self._earlier + super().metrics()

    def begin_round(self, requests: list[OpenRequest]) -> None:
        self._earlier += super().metrics()
        self.requests = requests

    async def round_ended(self) -> None:
        while not super().finished:
            await self._round_ended.wait()
            self._round_ended.clear()

    def notify(self) -> None:
        super().notify()
        self._round_ended.set()


Follow = Callable[[Submission], None]  # is shown a submission before its prompts are read


def unfollowed(submission: Submission) -> None:
    pass
