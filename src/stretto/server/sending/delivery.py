"""Sends a submission's answer to its client, whole or as events, and cancels it on a hang-up."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from stretto.front.async_engine import AsyncEngine
from stretto.front.record import RequestRecord
from stretto.front.submission import Submission
from stretto.server.sending.errors import HTTPError, as_http, error_response, note_error
from stretto.server.sending.events import EVENT_HEADERS, Heart
from stretto.server.sending.hang_up import wait_for_hang_up
from stretto.server.sending.responses import JSONResponse

_T = TypeVar("_T")

_FEW = 1000  # logprobs. Writing more would hold up the other streams and the probes.


class Reply(Protocol):
    """A submission's answer in one API's dialect."""

    @property
    def heartbeat(self) -> bytes:
        """Read for each beat."""

    def whole(self) -> dict[str, Any] | str:
        """The body of the finished answer: JSON, or plain text."""

    def events(self) -> bytes:
        """The events for what is new since the last call. There may be none."""

    def ending(self) -> bytes:
        """The events that close a finished stream."""

    def failure(self, error: HTTPError) -> bytes:
        """The events that close a failed stream."""


class Delivery(Response):
    """Owns the submission from here on: however this ends, the engine's work on it does too."""

    def __init__(
        self, engine: AsyncEngine, submission: Submission, reply: Reply, stream: bool
    ) -> None:
        super().__init__()
        self._engine = engine
        self._submission = submission
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._submission:
            watcher = asyncio.create_task(self._watch_for_hang_up(receive))
            try:
                if self._stream:
                    await self._send_events(scope, send)
                else:
                    response = await self._whole(scope)
                    await response(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, scope: Scope) -> Response:
        while True:
            await self._submission.changed()
            if error := self._error():
                return error_response(scope, error)
            if self._submission.finished:
                return await self._write_rest(self._whole_response)

    def _whole_response(self) -> Response:
        body = self._reply.whole()
        return PlainTextResponse(body) if isinstance(body, str) else JSONResponse(body)

    async def _write_rest(self, write: Callable[[], _T]) -> _T:
        """For a finished submission, whose records no longer change under a thread."""
        if sum(_unsent_logprobs(each.record) for each in self._submission.requests) <= _FEW:
            return write()
        return await self._engine.on_thread(write)

    async def _send_events(self, scope: Scope, send: Send) -> None:
        # Headers leave before the first token, so a client can pause a request that has none yet.
        # An early chunk would do that too, but load testers would time it as the first token.
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        with Heart(send, lambda: self._reply.heartbeat) as heart:
            # Runs once for each token, on the model's cores: no task, no timer, and one write.
            while True:
                await self._submission.changed()
                if (error := self._error()) or self._submission.finished:
                    break
                if events := self._reply.events():
                    await heart.send(events)
        if error:
            last = self._reply.failure(note_error(scope, error))
        else:
            last = await self._write_rest(self._reply.events) + self._reply.ending()
        await send({"type": "http.response.body", "body": last})

    async def _watch_for_hang_up(self, receive: Receive) -> None:
        await wait_for_hang_up(receive)
        self._submission.cancel()

    def _error(self) -> HTTPError | None:
        for request in self._submission.requests:
            if (error := request.record.error) is not None:
                if request.record.refused:
                    return HTTPError(400, error)
                return HTTPError(503 if self._engine.failure else 500, error)
        return None if self._submission.error is None else as_http(self._submission.error)


def _unsent_logprobs(record: RequestRecord) -> int:
    params = record.request.params
    in_prompt = len(record.prompt_scores or ()) * (1 + (params.prompt_logprobs or 0))
    in_answers = sum(max(len(each.scores) - each.sent_tokens, 0) for each in record.choices)
    return in_prompt * params.n + in_answers * (1 + (params.logprobs or 0))
