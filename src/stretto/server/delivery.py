"""Sends a submission's answer to its client, whole or as events, and cancels it on a hang-up."""

import asyncio
from typing import Any, Protocol
from urllib.parse import quote

from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from stretto.errors import EngineError, RequestError
from stretto.front.async_engine import AsyncEngine, Submission
from stretto.server.errors import HTTPError
from stretto.server.hang_up import wait_for_hang_up
from stretto.server.responses import JSONResponse

HEARTBEAT_S = 5.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Reply(Protocol):
    """A submission's answer in one API's dialect."""

    heartbeat: bytes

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
        self._is_quiet = True
        # Headers leave before the first token, so a client can pause a request that has none yet.
        # An early chunk would do that too, but load testers would time it as the first token.
        self._id_header = (b"x-request-id", quote(submission.client_id).encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._submission:
            watcher = asyncio.create_task(self._watch_for_hang_up(receive))
            try:
                if self._stream:
                    await self._send_events(send)
                else:
                    response = await self._whole()
                    response.raw_headers.append(self._id_header)
                    await response(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self) -> Response:
        while True:
            await self._submission.changed()
            if error := self._error():
                return JSONResponse(error.body(), error.status)
            if self._submission.finished:
                body = self._reply.whole()
                return PlainTextResponse(body) if isinstance(body, str) else JSONResponse(body)

    async def _send_events(self, send: Send) -> None:
        headers = [*_STREAM_HEADERS, self._id_header]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        heart = asyncio.create_task(self._beat(send))
        try:
            # Runs once for each token, on the model's cores: no task, no timer, and one write.
            while True:
                await self._submission.changed()
                if (error := self._error()) or self._submission.finished:
                    break
                if events := self._reply.events():
                    self._is_quiet = False
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        finally:
            heart.cancel()
        last = self._reply.failure(error) if error else self._reply.events() + self._reply.ending()
        await send({"type": "http.response.body", "body": last})

    async def _beat(self, send: Send) -> None:
        beat = {"type": "http.response.body", "body": self._reply.heartbeat, "more_body": True}
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self._is_quiet:
                await send(beat)
            self._is_quiet = True

    async def _watch_for_hang_up(self, receive: Receive) -> None:
        await wait_for_hang_up(receive)
        self._submission.cancel()

    def _error(self) -> HTTPError | None:
        for request in self._submission.requests:
            if (error := request.record.error) is not None:
                if request.record.refused:
                    return HTTPError(400, error, param="model")
                return HTTPError(503 if self._engine.failure else 500, error)
        match failure := self._submission.error:
            case None:
                return None
            case RequestError():
                return HTTPError(400, str(failure), failure.param, failure.code)
            case EngineError():
                return HTTPError(503, str(failure))
        return HTTPError(
            500, f"The server failed with {type(failure).__name__}. Its log says more."
        )
