"""Reaches each replica of a deployment by name, through a Serve handle."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any

from stretto.stages.jobs import JobInfo
from stretto.stages.stage import StageInfo

_DESCRIBE_S = 10

Key = tuple[str, str]  # an application's name, and a deployment's

# Serve makes a handle's router by itself, on a thread of its own, so this is where the two meet.
_members: dict[Key, frozenset[str]] = {}
_watchers: dict[Key, list[Callable[[], None]]] = defaultdict(list)
_lock = threading.Lock()


def publish(key: Key, replicas: Collection[str]) -> None:
    with _lock:
        _members[key] = frozenset(replicas)
        for tell in _watchers[key]:
            tell()


def apart(call: Callable[..., Any], *arguments: Any) -> Any:
    """Makes a call that is no part of the HTTP request being served.

    Calls of one request share its id, by which Serve's router tells them apart, and are cancelled
    with it.
    """
    return Context().run(call, *arguments)


class ServeDirectory:
    def __init__(self, handle: Any, version: str) -> None:
        self._version = version
        self.name: str = handle.deployment_name
        # A cluster that is tuned for throughput would route on the caller's loop, if it has one.
        handle._init(_run_router_in_separate_loop=True)
        # Only Ray's own transport counts the references to objects that a message holds.
        self._handle = handle.options(method_name="answer", _by_reference=True)
        self._key = handle.app_name, self.name

    def describe(self) -> Sequence[StageInfo | JobInfo]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        while True:
            with suppress(RayError, RayServeException, TimeoutError):  # replicas come and go
                self._handle.introduce.remote(None).result()  # any replica, once there is one
                asked = self._handle.broadcast("introduce", None)
                answers = asked.results(timeout_s=_DESCRIBE_S, return_exceptions=True)
                heard = (each for each in answers if isinstance(each, tuple))
                if infos := [info for version, info in heard if version == self._version]:
                    return infos
            time.sleep(1)

    def watch(self, on_change: Callable[[Collection[str]], None]) -> None:
        loop = asyncio.get_running_loop()

        def tell() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(on_change, _members.get(self._key, frozenset()))

        with _lock:
            _watchers[self._key].append(tell)
            tell()

    async def call(self, replica: str, method: str, *arguments: Any) -> Any:
        response = apart(self._handle.remote, replica, method, *arguments)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()  # or the router would look for a replica that has left, for ever
            if (task := asyncio.current_task()) and not task.cancelling():
                raise ConnectionError("Serve cancelled the call") from None
            raise
