"""Keeps a worker alive: when one dies it starts another, and has each open request replayed."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from itertools import count
from typing import Any

from stretto.config import EngineConfig
from stretto.errors import ConfigError, EngineError, ModelError, StrettoError
from stretto.stages.jobs import JobInfo
from stretto.stages.registry import StageSource
from stretto.stages.stage import Owner, StageInfo
from stretto.stages.trace import Activity
from stretto.worker import messages
from stretto.worker.blame import Blame
from stretto.worker.client import WorkerClient
from stretto.worker.death import Death, WorkerGoneError
from stretto.worker.framing import frame
from stretto.worker.keeper import Figure
from stretto.worker.patience import Patience
from stretto.worker.remote_stage import RemoteStage
from stretto.worker.spawn import Surroundings, spawn

logger = logging.getLogger("stretto")

_ERRORS = {"config": ConfigError, "model": ModelError, "engine": EngineError}
_LOAD_TRIES = 3


class Supervisor:
    """The stages that it starts with must all come back after a restart, or it gives up. One that
    was loaded later fails alone.
    """

    has_one_cache = True
    replicas = 1

    def __init__(self) -> None:
        self.failure: str | None = None  # why it has given up, or that it was shut down
        self.on_give_up: Callable[[], None] = lambda: None
        self.restarts = 0
        self.is_ready = True
        self.step_timeout_s = EngineConfig.step_timeout
        self._surroundings = Surroundings.present()
        self._worker = WorkerClient(spawn(self._surroundings), self)
        self._stages: dict[str, RemoteStage] = {}
        self._first: list[RemoteStage] = []
        self._names = map(str, count())
        self._starting: Future[Any] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._recovery: asyncio.Task[None] | None = None
        self._loads = 0  # under way
        self._blame = Blame()
        self._patience = Patience()
        # Until it is ready: the requests that the new worker has, and the one that it may run.
        self._tried: set[str] = set()
        self._on_trial: str | None = None

    def start(self, sources: Sequence[StageSource]) -> list[RemoteStage]:
        """Returns at once, so that the caller can do other work before `wait_started`."""
        self._first = [RemoteStage(self, next(self._names), source) for source in sources]
        self._starting = self._ask_load(self._first)
        return list(self._first)

    def wait_started(self) -> None:
        assert self._starting is not None
        self._worker.wait_until(self._starting.done)
        try:
            self._admit(self._first, self._starting.result())
        except WorkerGoneError as gone:
            raise EngineError(str(gone)) from None

    def attach(self) -> None:
        """Has the running loop follow the worker from now on, in place of any earlier loop."""
        loop = asyncio.get_running_loop()
        if self.failure is not None:
            return
        if loop is not self._loop:
            if self._loop is not None and self._loop.is_running():
                raise EngineError(
                    "This engine is in use on another event loop. Call it from that loop, for "
                    "example with asyncio.run_coroutine_threadsafe."
                )
            self._stop_recovery()
            self._loop = loop
            self._worker.attach(loop)
        if not self.is_ready and (self._recovery is None or self._recovery.done()):
            self._recovery = loop.create_task(self._recover())

    def send(self, errand: messages.Errand) -> None:
        """One that the worker is not ready for is dropped: the replay will say the same."""
        if errand.stage in self._stages and (self.is_ready or self._concerns_the_new(errand)):
            self._worker.send(errand)
        else:
            frame(errand)  # what cannot be sent is refused now

    def together(self) -> AbstractContextManager[None]:
        return self._worker.together()

    async def load(self, source: StageSource) -> RemoteStage:
        """Raises `ModelError` or `ConfigError`, and `EngineError` only once it has given up."""
        stage = RemoteStage(self, next(self._names), source)
        self._loads += 1
        try:
            for tries_left in reversed(range(_LOAD_TRIES)):
                await self._until_ready()
                try:
                    await self._load_once(stage)
                    return stage
                except WorkerGoneError as gone:
                    if self.failure is None and (_died_of_loading(gone.death) or not tries_left):
                        raise _load_error(stage, gone.death) from None
            raise EngineError(self.failure)
        except asyncio.CancelledError:
            self._worker.ask(messages.Unload(stage.name))
            raise
        finally:
            self._loads -= 1

    async def unload(self, stage: RemoteStage) -> None:
        """Its open requests fail. Returns once its memory is free."""
        self.attach()
        self._drop(stage, "The model was unloaded.")
        with suppress(WorkerGoneError):
            await asyncio.wrap_future(self._worker.ask(messages.Unload(stage.name)))

    async def count(self) -> None:
        """Brings the stages' figures up to date, unless that would mean waiting for a load."""
        self.attach()
        if self.is_ready and not self._loads:
            with suppress(WorkerGoneError):
                worker = self._worker
                stats: messages.Stats = await asyncio.wrap_future(worker.ask(messages.Count()))
                for name in stats.stages.keys() & self._stages if worker.death is None else ():
                    self._stages[name].on_stats(stats.stages[name])

    def figures(self) -> list[Figure]:
        return [Figure.of_restarts({(): self.restarts})]

    def close(self) -> None:
        self._end("The engine was shut down.")

    def on_step(self, report: messages.Stepped) -> None:
        if (stage := self._stages.get(report.stage)) and stage.owner:
            stage.owner.on_step(report.result)

    def on_death(self, death: Death) -> None:
        if self._loop is None:  # `wait_started` raises it
            return
        owners = self._owners()
        present = self._present_at(death)
        self.is_ready, self._tried, self._on_trial = False, set(), None
        for stage in self._stages.values():
            stage.on_death()
        if not self._patience.bears(death, has_suspects=bool(present)):
            self._give_up(str(death))
            return
        logger.error("%s Starting another. Open requests: %d.", death, len(owners))
        if culprit := self._blame.weigh(death, present, owners):
            logger.error("One request has done that more than once, and is failed.")
            owners[culprit].fail(culprit, _sentence(death))
        self.attach()

    async def _recover(self) -> None:
        start_s = time.monotonic()
        while not self.is_ready and self.failure is None:
            await asyncio.sleep(self._patience.delay_s)
            try:
                await self._restart()
                await self._hold_trials()
                self._replay_all()
            except WorkerGoneError:
                pass  # `on_death` has dealt with it
            except Exception as error:  # whatever it is, requests must not wait for ever
                logger.error("A new worker process could not start: %s", error)
                self._worker.close()
                if not self._patience.bears_failed_start():
                    self._give_up(str(error))
        if self.is_ready:
            logger.warning("A new worker took over, after %.1f s.", time.monotonic() - start_s)

    async def _restart(self) -> None:
        self._worker.close()
        self._tried, self._on_trial = set(), None
        self.restarts += 1
        self._worker = WorkerClient(spawn(self._surroundings), self)
        self._worker.attach(asyncio.get_running_loop())
        self._patience.begin_start()
        await self._reload([stage for stage in self._first if stage.name in self._stages])
        for stage in [stage for stage in self._stages.values() if stage not in self._first]:
            try:
                await self._reload([stage] if stage.name in self._stages else [])
            except StrettoError as error:
                logger.error("%s", error)
                await self._drop_from_the_new(stage, str(error))
            except WorkerGoneError as gone:
                if _died_of_loading(gone.death):
                    self._drop(stage, str(_load_error(stage, gone.death)))
                raise
        self._patience.end_start()

    async def _reload(self, stages: list[RemoteStage]) -> None:
        infos = _read(await asyncio.wrap_future(self._ask_load(stages)))
        for stage in stages:
            if not stage.is_the_same(infos[stage.name]):
                raise ModelError(
                    f"The files of {stage.source.config.model}, or Stretto's own, have changed "
                    "since it was loaded, so its answers cannot go on as they began."
                )

    async def _drop_from_the_new(self, stage: RemoteStage, reason: str) -> None:
        self._drop(stage, reason)
        await asyncio.wrap_future(self._worker.ask(messages.Unload(stage.name)))

    async def _hold_trials(self) -> None:
        """Each suspect runs with no other request beside it, and is then paused."""
        while trial := self._blame.next_trial():
            request_id, position = trial
            stage = next(
                (s for s in self._stages.values() if request_id in s.open_requests()), None
            )
            if stage is not None and stage.owner is not None:
                self._check_alive()
                self._tried.add(request_id)
                self._on_trial = request_id
                stage.owner.replay(request_id)
                asked = self._worker.ask(messages.Try(stage.name, request_id, position))
                await asyncio.wrap_future(asked)
                self._check_alive()
                stage.pause(request_id)
                self._on_trial = None
            self._blame.release(request_id)

    def _replay_all(self) -> None:
        self._check_alive()
        self.is_ready = True
        with self.together():
            for stage in list(self._stages.values()):
                for request_id, is_paused in stage.open_requests().items():
                    assert stage.owner is not None
                    if request_id not in self._tried:
                        stage.owner.replay(request_id)
                    elif not is_paused:
                        stage.resume(request_id)

    def _concerns_the_new(self, errand: messages.Errand) -> bool:
        request_id = messages.subject_of(errand)
        if isinstance(errand, messages.Resume):
            return request_id == self._on_trial
        return request_id in self._tried

    def _present_at(self, death: Death) -> dict[str, int]:
        """If it broke down between steps, any request that it was free to run may be the cause."""
        scene = death.scene
        if scene.positions or not (death.is_own and scene.activity is Activity.WORKING):
            return scene.positions
        return {
            request_id: 0
            for stage in self._stages.values()
            for request_id, is_paused in stage.open_requests().items()
            if not is_paused and (self.is_ready or request_id == self._on_trial)
        }

    def _owners(self) -> dict[str, Owner]:
        stages = self._stages.values()
        return {key: each.owner for each in stages for key in each.open_requests() if each.owner}

    async def _until_ready(self) -> None:
        self.attach()
        while not self.is_ready and self._recovery is not None:
            await asyncio.wait([self._recovery])
            self.attach()
        if self.failure is not None:
            raise EngineError(self.failure)

    async def _load_once(self, stage: RemoteStage) -> None:
        worker = self._worker
        reply = await asyncio.wrap_future(self._ask_load([stage]))
        if worker.death is not None:
            raise WorkerGoneError(worker.death)
        try:
            self._admit([stage], reply)
        except EngineError as error:
            raise ModelError(f"{stage.source.config.model} cannot be loaded. {error}") from None

    def _ask_load(self, stages: list[RemoteStage]) -> Future[Any]:
        infos = (stage.info for stage in self._stages.values())
        budget = next((info.cache_bytes for info in infos if isinstance(info, StageInfo)), None)
        return self._worker.ask(messages.Load({s.name: s.source for s in stages}, budget))

    def _admit(self, stages: list[RemoteStage], reply: messages.Loaded | messages.Failed) -> None:
        infos = _read(reply)
        for stage in stages:
            stage.info, self._stages[stage.name] = infos[stage.name], stage
        timeouts_s = (stage.source.config.step_timeout for stage in self._stages.values())
        self.step_timeout_s = max(timeouts_s, default=self.step_timeout_s)

    def _check_alive(self) -> None:
        if self._worker.death is not None:
            raise WorkerGoneError(self._worker.death)

    def _drop(self, stage: RemoteStage, reason: str) -> None:
        self._stages.pop(stage.name, None)
        stage.end(reason)

    def _give_up(self, reason: str) -> None:
        self._end(f"No new worker process could be started. {reason} Start Stretto again.")
        logger.error("%s", self.failure)
        self.on_give_up()

    def _end(self, reason: str) -> None:
        self.failure, self.is_ready = self.failure or reason, False
        self._stop_recovery()
        self._worker.close()
        for stage in list(self._stages.values()):
            self._drop(stage, self.failure)

    def _stop_recovery(self) -> None:
        recovery, self._recovery = self._recovery, None
        if recovery is not None and not recovery.get_loop().is_closed():
            recovery.cancel()


def _read(reply: messages.Loaded | messages.Failed) -> dict[str, StageInfo | JobInfo]:
    if isinstance(reply, messages.Loaded):
        return {**reply.stages, **reply.jobs}
    logger.debug("In the worker process:\n%s", reply.traceback)
    opening = "The worker process failed with " * (reply.kind == "engine")
    raise _ERRORS[reply.kind](opening + reply.reason)


def _died_of_loading(death: Death) -> bool:
    return death.is_own and death.scene.activity is Activity.LOADING


def _load_error(stage: RemoteStage, death: Death) -> ModelError:
    return ModelError(f"{stage.source.config.model} cannot be loaded. {death}")


def _sentence(death: Death) -> str:
    return (
        f"This request ended the worker process more than once: it {death.cause}. Other requests "
        "go on, and sending this one again is unlikely to help."
    )
