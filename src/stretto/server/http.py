"""Runs the application on uvicorn, without the ticking that would keep an idle server awake."""

import asyncio
import logging
import signal
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn

from stretto.front.threads import new_threads
from stretto.server.app import build_app
from stretto.server.connection import Connection
from stretto.server.core.service import Service

logger = logging.getLogger("stretto")

# Longer than clients and proxies keep an idle connection, so that none is closed as it is reused.
_KEEP_ALIVE_S = 75
_SHUTDOWN_S = 2


class HTTPServer(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            build_app(service),
            http=cast(Any, partial(Connection, patience_s=service.catalogue.config.pause_timeout)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            date_header=False,  # it is kept current by the tick
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        super().__init__(config)
        self.has_failed = False
        self._service = service
        self._stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """Sleeps until a signal comes, where uvicorn's own looks ten times a second."""
        service = self._service
        # Only a new start can help then, and systemd and Docker make one only after an exit.
        service.fleet.on_give_up(self._stopping.set)
        service.fleet.attach()
        asyncio.get_running_loop().set_default_executor(new_threads())
        await self._stopping.wait()
        # It goes on listening, for the probes and for those who would cancel a request.
        logger.info("Stopping. Open requests: %d.", len(service.traffic))
        await service.traffic.drain(service.options.drain_timeout)
        self.should_exit, self.has_failed = True, service.fleet.failure is not None
        service.fleet.shutdown()  # each open request gets an error, and so its connection ends

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM drains. Ctrl-C, or a second signal, does not wait."""
        loop = asyncio.get_running_loop()
        self.force_exit = self.should_exit and sig == signal.SIGINT
        if sig != signal.SIGTERM or self._stopping.is_set():
            loop.call_soon_threadsafe(self._service.traffic.stop_waiting)
        loop.call_soon_threadsafe(self._stopping.set)
