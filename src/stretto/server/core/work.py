"""One view of what a request has set going, whether on a model or through a pipeline."""

from dataclasses import dataclass, field
from typing import Protocol

from stretto.front.async_engine import AsyncEngine
from stretto.front.submission import Submission
from stretto.outputs import RequestMetrics, RequestOutput, RequestStatus
from stretto.pipeline.run import Run
from stretto.pipeline.runs import Runs


class Work(Protocol):
    @property
    def status(self) -> RequestStatus | None:
        """`None` once it has ended."""

    @property
    def priority(self) -> int: ...

    @property
    def was_cut_short(self) -> bool:
        """Whether it was cancelled before its end, by anyone."""

    def metrics(self) -> list[RequestMetrics]:
        """For each prompt so far."""

    def set_paused(self, asked: bool, unread: bool) -> None:
        """Whether its client has asked for a pause, and whether it has stopped reading."""

    def cancel(self) -> None: ...


@dataclass(frozen=True)
class ModelWork:
    engine: AsyncEngine
    submissions: list[Submission] = field(default_factory=list)  # several, if it comes in waves

    @property
    def status(self) -> RequestStatus | None:
        return next(filter(None, (each.status for each in self._open())), None)

    @property
    def priority(self) -> int:
        requests = (request for each in self.submissions for request in each.requests)
        return next((request.record.request.priority for request in requests), 0)

    @property
    def was_cut_short(self) -> bool:
        records = (request.record for each in self.submissions for request in each.requests)
        return any(choice.finish_reason == "abort" for each in records for choice in each.choices)

    def metrics(self) -> list[RequestMetrics]:
        return [metrics for each in self.submissions for metrics in each.metrics()]

    def set_paused(self, asked: bool, unread: bool) -> None:
        for each in self._open():
            self.engine.set_paused(each, asked or unread)

    def cancel(self) -> None:
        for each in self._open():
            each.cancel()

    def _open(self) -> list[Submission]:
        return [each for each in self.submissions if not each.cancelled]


@dataclass(frozen=True)
class RunWork:
    runs: Runs
    run: Run

    @property
    def status(self) -> RequestStatus | None:
        return self.run.status

    @property
    def priority(self) -> int:
        return next((leg.priority for leg in self.run.legs.values()), 0)

    @property
    def was_cut_short(self) -> bool:
        return self.run.cancelled

    def metrics(self) -> list[RequestMetrics]:
        inner = (output.request_output for output in self.run.latest.values())
        return [each.metrics for each in inner if isinstance(each, RequestOutput)]

    def set_paused(self, asked: bool, unread: bool) -> None:
        """A run's own channels hold it back when it is unread."""
        self.runs.set_paused(self.run, asked)

    def cancel(self) -> None:
        self.run.cancel()
