"""Server-sent events, and the heartbeats that keep a quiet stream alive."""

import asyncio
from collections.abc import Callable
from typing import Self

import msgspec
from starlette.types import Send

HEARTBEAT_S = 5.0
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, for the dialects that have no event for it
DONE = b"data: [DONE]\n\n"

UNBUFFERED_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
]
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), *UNBUFFERED_HEADERS]

_encode = msgspec.json.Encoder().encode
_LINE_ENDS = [(end.encode(), b"\\u%04x" % ord(end)) for end in "\x85\u2028\u2029"]


def json_line(body: object) -> bytes:
    """JSON may hold these bare, but clients that use `splitlines`, as httpx does, would cut it."""
    line = _encode(body)
    if not line.isascii():
        for end, escape in _LINE_ENDS:
            line = line.replace(end, escape)
    return line


def event(body: object, name: str = "") -> bytes:
    data = b"data: %b\n\n" % json_line(body)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


class Heart:
    """Inside its `with` block, it sends a beat whenever nothing else has been sent for a while."""

    def __init__(self, send: Send, beat: Callable[[], bytes]) -> None:
        self._send = send
        self._beat = beat
        self._is_quiet = True

    def __enter__(self) -> Self:
        self._task = asyncio.create_task(self._keep_beating())
        return self

    def __exit__(self, *_: object) -> None:
        self._task.cancel()
        del self._task  # its traceback leads back here, and that cycle would keep the request

    async def send(self, body: bytes) -> None:
        self._is_quiet = False
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self._is_quiet:
                await self.send(self._beat())
            self._is_quiet = True
