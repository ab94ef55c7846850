"""Sends a run's outputs to its client, at the pace that it reads, and cancels it on a hang-up."""

import asyncio
from contextlib import suppress
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stretto.errors import StrettoError
from stretto.outputs import OmniRequestOutput
from stretto.pipeline.run import Run
from stretto.server.sending import events
from stretto.server.sending.errors import as_http, error_response, note_error
from stretto.server.sending.events import DONE, EVENT_HEADERS, KEEP_ALIVE, UNBUFFERED_HEADERS, Heart
from stretto.server.sending.hang_up import wait_for_hang_up


class RunReply(Protocol):
    """A run's answer in one route's dialect. It encodes media, so it is called on a thread."""

    media_type: str | None  # of its stream, or `None` for events

    def whole(self, outputs: list[OmniRequestOutput]) -> Response: ...

    def pieces(self, outputs: list[OmniRequestOutput]) -> bytes: ...

    def ending(self) -> bytes: ...


class RunDelivery(Response):
    """Owns the run from here on: however this ends, the run does too."""

    def __init__(self, run: Run, reply: RunReply, may_refuse: bool = False) -> None:
        """With `may_refuse`, a stream starts only with its first output or its first heartbeat.

        A later stage can refuse only once the earlier ones have run, and a 400 needs the headers.
        """
        super().__init__()
        self._run = run
        self._reply = reply
        self._may_refuse = may_refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(wait_for_hang_up(receive))
        watcher.add_done_callback(lambda _: self._run.cancel())
        try:
            if response := await self._respond(scope, send):
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._run.cancel()

    async def _respond(self, scope: Scope, send: Send) -> Response | None:
        run, outputs = self._run, list[OmniRequestOutput]()
        try:
            if not run.request.stream:
                while taken := await run.take():
                    outputs += taken
                return await asyncio.to_thread(self._reply.whole, outputs)
            if self._may_refuse:
                with suppress(TimeoutError):
                    outputs = await asyncio.wait_for(run.take(), events.HEARTBEAT_S)
        except StrettoError as error:
            return error_response(scope, as_http(error))
        await self._stream(scope, send, outputs)
        return None

    async def _stream(self, scope: Scope, send: Send, outputs: list[OmniRequestOutput]) -> None:
        reply, media_type = self._reply, self._reply.media_type
        headers = EVENT_HEADERS
        if media_type is not None:
            headers = [(b"content-type", media_type.encode()), *UNBUFFERED_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with Heart(send, lambda: b"" if media_type else KEEP_ALIVE) as heart:
            try:
                while outputs := outputs or await self._run.take():
                    await heart.send(await self._encode(outputs))
                    outputs = []
                last = await asyncio.to_thread(reply.ending)
            except StrettoError as error:
                failure = note_error(scope, as_http(error))
                if media_type is not None:
                    return  # a file has no way to say so but to be cut off, which clients notice
                last = events.event(failure.body()) + DONE
        await send({"type": "http.response.body", "body": last})

    async def _encode(self, outputs: list[OmniRequestOutput]) -> bytes:
        if all(output.final_output_type == "text" for output in outputs):
            return self._reply.pieces(outputs)  # less work than waking a thread
        return await asyncio.to_thread(self._reply.pieces, outputs)
