"""Loads a model when it is first asked for, and unloads it when it is idle or in the way."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from stretto.config import EngineConfig
from stretto.errors import ConfigError, EngineError, ModelError
from stretto.server.demand.memory import choose_victims, measure_room
from stretto.server.demand.offer import Offer
from stretto.server.sending.errors import HTTPError, LastingError
from stretto.server.served.model import Served, serve_engine
from stretto.startup import Engine, Fleet

logger = logging.getLogger("stretto")

_T = TypeVar("_T")


@dataclass(eq=False)
class _Resident:
    name: str
    nbytes: int
    users: int = 0  # requests that use it, or that wait for it to load
    used_at_s: float = 0.0
    loading: "asyncio.Task[Served] | None" = None
    engine: "Engine | None" = None
    model: Served | None = None
    expiry: "asyncio.Task[None] | None" = None

    @property
    def is_lost(self) -> bool:
        """A new worker could not load it as it was."""
        return self.engine is not None and self.engine.failure is not None


class Residents:
    """Lives on the event loop. While nothing is asked of it, it waits on timers alone."""

    def __init__(self, fleet: Fleet, config: EngineConfig, idle_timeout_s: float) -> None:
        self._fleet = fleet
        self._config = config
        self._idle_timeout_s = idle_timeout_s
        self._residents: dict[str, _Resident] = {}  # loaded, or being loaded
        self._turn = asyncio.Lock()  # one change at a time, so that free memory is what it seems
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop holds its tasks only weakly

    @property
    def models(self) -> dict[str, Served]:
        """Those that are loaded."""
        residents = self._residents.values()
        return {each.name: each.model for each in residents if each.model and not each.is_lost}

    async def load(self, offer: Offer) -> Served:
        """Callers share one load, which none can cancel. Call `hold` before the next `await`."""
        for lost in [each for each in self._residents.values() if each.is_lost]:
            self._start(self._fleet.unload(self._dismiss(lost)))
        needed = offer.needed_bytes(self._config.quantize)
        resident = self._residents.setdefault(offer.name, _Resident(offer.name, needed))
        resident.loading = resident.loading or self._start(self._load(resident, offer))
        with self.hold(offer.name):
            return await asyncio.shield(resident.loading)

    @contextmanager
    def hold(self, name: str) -> Iterator[None]:
        """Keeps the model loaded. Any other name is ignored."""
        if (resident := self._residents.get(name)) is None:
            yield
            return
        resident.users += 1
        _stop_clock(resident)
        try:
            yield
        finally:
            resident.users -= 1
            self._start_clock(resident)

    async def _load(self, resident: _Resident, offer: Offer) -> Served:
        wanted = offer.wanted(self._config)
        try:
            async with self._turn:
                if not resident.users:  # all who asked have left while another model loaded
                    raise asyncio.CancelledError
                await self._make_room(resident)
                logger.info("Loading %s.", offer.name)
                started_at_s = time.monotonic()
                resident.engine = await self._fleet.load(wanted)
        except (ConfigError, ModelError) as error:
            message = f"{offer.name} cannot be loaded. {error}"
            logger.error("%s", message)
            raise LastingError(503, message, "model", "model_load_failed") from error
        finally:
            if resident.engine is None:
                del self._residents[offer.name]  # so the next request tries again
        logger.info("Loaded %s in %.1f s.", offer.name, time.monotonic() - started_at_s)
        resident.model = model = serve_engine(offer.name, wanted, resident.engine)
        self._start_clock(resident)
        return model

    async def _make_room(self, newcomer: _Resident) -> None:
        room = await measure_room(self._fleet, self._config)
        loaded = [each for each in self._residents.values() if each.engine is not None]
        victims = choose_victims(newcomer, loaded, room)
        await self._unload(victims, f"to make room for {newcomer.name}")

    def _start_clock(self, resident: _Resident) -> None:
        resident.used_at_s = time.monotonic()
        if resident.engine is not None and not resident.users:
            resident.expiry = self._start(self._expire(resident))

    async def _expire(self, resident: _Resident) -> None:
        await asyncio.sleep(self._idle_timeout_s)
        async with self._turn:
            resident.expiry = None  # from here on it must not be cancelled
            await self._unload([resident], f"after {self._idle_timeout_s:g} s without a request")

    async def _unload(self, residents: list[_Resident], why: str) -> None:
        # All go before any `await`, in which a request could take one.
        for name, engine in [(each.name, self._dismiss(each)) for each in residents]:
            await self._fleet.unload(engine)
            logger.info("Unloaded %s %s.", name, why)

    def _dismiss(self, resident: _Resident) -> Engine:
        _stop_clock(resident)
        del self._residents[resident.name]
        engine, resident.engine = resident.engine, None
        assert engine is not None
        return engine

    def _start(self, work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()  # its callers may have hung up
        if error and not isinstance(error, HTTPError | EngineError):
            logger.error("Loading or unloading a model failed.", exc_info=error)


def _stop_clock(resident: _Resident) -> None:
    if resident.expiry is not None:
        resident.expiry.cancel()
        resident.expiry = None
