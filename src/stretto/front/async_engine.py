"""Runs many clients' requests on a stage in another process, from one event loop."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from stretto.engine.request import Request, StepResult, Update
from stretto.errors import EngineError, StrettoError, cancelled
from stretto.front.intake import Intake
from stretto.front.open_request import OpenRequest
from stretto.front.record import RequestRecord
from stretto.front.rounds import Rounds
from stretto.front.submission import Follow, Series, Submission, unfollowed
from stretto.front.threads import new_threads
from stretto.outputs import RequestStatus
from stretto.params import RequestOutputKind
from stretto.stages.stage import Owner, StageStats

logger = logging.getLogger("stretto")

_T = TypeVar("_T")


class StageLink(Protocol):
    """A stage that runs by itself elsewhere. None of these calls blocks."""

    def listen(self, owner: Owner) -> None: ...

    def attach(self) -> None:
        """Has the running loop tell the owner of each step."""

    def add(self, request: Request) -> None:
        """Raises `RequestError` if the request cannot be sent."""

    def abort(self, request_id: str, choice: int | None = None) -> None: ...

    def pause(self, request_id: str) -> None: ...

    def resume(self, request_id: str) -> None: ...

    async def stats(self) -> StageStats: ...

    def close(self) -> None: ...


class AsyncEngine:
    """Routes each update to the submission that waits for it."""

    def __init__(self, stage: StageLink, intake: Intake, pause_timeout_s: float) -> None:
        self.intake = intake
        self.failure: str | None = None  # why it takes no more requests
        # Is shown each update with the time that it landed, before its record takes it in.
        self.observe: Callable[[RequestRecord, Update, float], None] | None = None
        self._stage = stage
        self._pause_timeout_s = pause_timeout_s
        self._submissions: set[Submission] = set()
        self._threads = new_threads()
        self._drivers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self._in_stage: dict[str, tuple[OpenRequest, Submission]] = {}
        stage.listen(self)

    def attach(self) -> None:
        """Starts following the stage on the running loop. Calling it again does no harm."""
        self._stage.attach()

    async def on_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def submit(
        self,
        client_id: str,
        prepare: Callable[[], list[OpenRequest]],
        follow: Follow = unfollowed,
        *,
        is_quick: bool = False,
    ) -> Submission:
        """Queues all of the requests that `prepare` makes, or raises and queues none.

        `prepare` runs on another thread, because tokenising a long prompt would stall every stream.
        If it `is_quick`, waking that thread would take longer.
        """
        self.attach()
        submission = Submission(client_id, self._cancel)
        self._submissions.add(submission)
        follow(submission)
        try:
            submission.requests = prepare() if is_quick else await self.on_thread(prepare)
            self._start(submission)
        except BaseException:
            self._cancel(submission)
            raise
        return submission

    async def submit_rounds(
        self, client_id: str, rounds: Rounds, follow: Follow = unfollowed
    ) -> Submission:
        """Queues the first round, or raises. The rest follow, each made on another thread.

        Such work is of use only whole, so cancelling it is an error.
        """
        self.attach()
        series = Series(client_id, self._cancel)
        self._submissions.add(series)
        follow(series)
        driver = asyncio.create_task(self._drive(series, rounds))
        self._drivers.add(driver)
        driver.add_done_callback(self._drivers.discard)
        try:
            await series.changed()
            if series.error is not None:
                raise series.error
        except BaseException:
            self._cancel(series)
            raise
        series.notify()  # for the caller, in case that news was the last
        return series

    def status(self, client_id: str) -> RequestStatus | None:
        """`None` if no open request has this id."""
        return next(filter(None, (each.status for each in self._named(client_id))), None)

    def abort(self, client_id: str) -> None:
        for submission in self._named(client_id):
            self._cancel(submission)

    def pause(self, client_id: str) -> None:
        for submission in self._named(client_id):
            self.set_paused(submission, True)

    def resume(self, client_id: str) -> None:
        for submission in self._named(client_id):
            self.set_paused(submission, False)

    async def stats(self) -> StageStats:
        self.attach()
        return await self._stage.stats()

    def shutdown(self) -> None:
        """Stops the stage. Open requests fail."""
        self._stage.close()

    def open_requests(self) -> dict[str, bool]:
        return {key: request.record.paused for key, (request, _) in self._in_stage.items()}

    def replay(self, request_id: str) -> None:
        record = self._in_stage[request_id][0].record
        record.state.clear()
        self._stage.add(record.remainder())
        if record.paused:
            self._stage.pause(request_id)

    def fail(self, request_id: str, reason: str) -> None:
        request, submission = self._in_stage.pop(request_id)
        request.end(reason)
        submission.notify()

    async def _drive(self, series: Series, rounds: Rounds) -> None:
        """It is never cancelled from outside, so `rounds` is not closed while a thread is in it."""
        try:
            while not series.cancelled:
                requests = await self.on_thread(lambda: next(rounds, None))
                if requests is None:
                    return
                series.begin_round(requests)
                self._start(series)
                series.notify()
                await series.round_ended()
            raise cancelled()
        except Exception as error:
            if not isinstance(error, StrettoError):
                logger.exception("Request %.200r failed.", series.client_id)
            series.error = error
            rounds.close()
        finally:
            series.ended = True
            series.notify()

    def _start(self, submission: Submission) -> None:
        if self.failure is not None:
            raise EngineError(self.failure)
        if submission.cancelled:
            self._cancel(submission)
            return
        for request in submission.requests:
            self._stage.add(request.record.request)
            self._in_stage[request.record.request.request_id] = (request, submission)
        if submission.paused:
            self.set_paused(submission, True)

    def _cancel(self, submission: Submission) -> None:
        submission.cancelled = True
        self._submissions.discard(submission)
        submission.stop_expiry()
        for request_id, request in submission.unfinished():
            if self._in_stage.pop(request_id, None):
                self._stage.abort(request_id)
            request.end()
        submission.notify()

    def set_paused(self, submission: Submission, paused: bool) -> None:
        submission.paused = paused
        if not paused:
            submission.stop_expiry()
        elif submission.expiry is None:
            loop = asyncio.get_running_loop()
            submission.expiry = loop.call_later(self._pause_timeout_s, self._expire, submission)
        for request_id, request in submission.unfinished():
            if request.record.paused != paused:
                request.record.paused = paused
                (self._stage.pause if paused else self._stage.resume)(request_id)
                if paused and _is_streamed(request):
                    submission.notify()

    def _expire(self, submission: Submission) -> None:
        if submission.status is not None:  # it may have ended in the step that was in flight
            logger.warning(
                "Request %.200r is cancelled: it was left paused past pause_timeout (%g s).",
                submission.client_id,
                self._pause_timeout_s,
            )
            self._cancel(submission)

    def _named(self, client_id: str) -> list[Submission]:
        return [each for each in self._submissions if each.client_id == client_id]

    def on_step(self, result: StepResult) -> None:
        for request_id, part in (result.kv_parts or {}).items():
            if entry := self._in_stage.get(request_id):
                entry[0].record.state.append(part)
        for update in result.updates:
            if entry := self._in_stage.get(update.request_id):
                request, submission = entry
                if self.observe is not None:
                    self.observe(request.record, update, result.landed_at_s)
                request.apply(update, result, self._stage.abort)
                if request.record.finished:
                    del self._in_stage[update.request_id]
                    submission.notify()
                elif _is_streamed(request):
                    submission.notify()

    def on_end(self, reason: str) -> None:
        self.failure = reason
        for request_id, (request, _) in list(self._in_stage.items()):
            request.record.outlived_engine = True
            self.fail(request_id, reason)


def _is_streamed(request: OpenRequest) -> bool:
    return request.record.request.params.output_kind is not RequestOutputKind.FINAL_ONLY
