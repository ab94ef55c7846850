"""A client's connection, which is watched for what an application cannot see: a client that stops
reading, one that never finishes its request, and headers without end. It also declines upgrades.
"""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stretto.server import limits
from stretto.server.core.exchange import SCOPE_KEY, Exchange

_UNSENT_BYTES = 64 * 1024  # or the kernel would take in megabytes before a write had to wait
_INVALID = "Invalid HTTP request received."
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-length: 0\r\nconnection: close\r\n\r\n"
)


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, patience_s: float, **kwargs: Any) -> None:
        """A client that reads nothing for `patience_s` is cut off."""
        super().__init__(*args, **kwargs)
        self._patience_s = patience_s
        self._head_room: int | None = limits.MOST_HEADER_BYTES  # `None` during a body
        self._has_progressed = False
        self._unread: Exchange | None = None
        self._sending_due: asyncio.TimerHandle | None = None
        self._reading_due: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(AttributeError, OSError):  # not every system has these
            own = transport.get_extra_info("socket")
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._expect_more()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._sending_due)
        self._stop_waiting_for_reader()

    def data_received(self, data: bytes) -> None:
        if self._sending_due is None:
            self._expect_more()
        if (room := self._head_room) is None:
            self._has_progressed = True
            self._parse(data)
            return
        self._head_room = room - len(head := data[:room])
        self._parse(head)
        if self._head_room == 0:
            self.transport.write(_TOO_LARGE)
            self.transport.close()
        elif len(data) > room and not self.transport.is_closing():
            self.data_received(data[room:])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_room, self._has_progressed = None, True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        _cancel(self._sending_due)
        self._head_room, self._sending_due = limits.MOST_HEADER_BYTES, None
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait_for_reader()
        scope: Any = self.cycle.scope if self.cycle else {}
        if exchange := scope.get(SCOPE_KEY):
            self._unread = exchange
            exchange.set_unread(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_waiting_for_reader()

    def timeout_keep_alive_handler(self) -> None:
        super().timeout_keep_alive_handler()
        self._wait_for_reader()  # closing waits for what is unsent

    def _parse(self, data: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with each request, and the parser then
        skips the body. So such a request is parsed again, without its offer.
        """
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        self.logger.warning(_INVALID)
        self.send_400_response(_INVALID)

    def _head_without_upgrade(self) -> bytes:
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = (b"%b: %b\r\n" % each for each in self.headers if each[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(headers))

    def _expect_more(self) -> None:
        self._has_progressed = False
        self._sending_due = self.loop.call_later(limits.MOST_SILENCE_S, self._check_progress)

    def _check_progress(self) -> None:
        if self._has_progressed or self.flow.read_paused:
            self._expect_more()
        else:
            self.transport.abort()

    def _wait_for_reader(self) -> None:
        _cancel(self._reading_due)
        self._reading_due = self.loop.call_later(self._patience_s, self.transport.abort)

    def _stop_waiting_for_reader(self) -> None:
        _cancel(self._reading_due)
        if (exchange := self._unread) is not None:
            self._unread = None
            exchange.set_unread(False)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
