"""Stands in the front for one stage that the worker hosts."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec

from stretto.config import EngineConfig
from stretto.engine.request import Request, StepResult
from stretto.errors import EngineError, RequestError
from stretto.stages.stage import StageInfo, StageStats
from stretto.worker import messages
from stretto.worker.client import WorkerClient
from stretto.worker.spawn import importable_name


class RemoteStage:
    """Making one starts the load, so the caller can do other work before `wait_loaded`."""

    def __init__(self, worker: WorkerClient, name: str, path: Path, config: EngineConfig) -> None:
        self._worker = worker
        self._name = name
        self._info: StageInfo | None = None
        self._on_step: Callable[[StepResult], None] = lambda result: None
        self._on_end: Callable[[str], None] = lambda reason: None
        self._stats_waiters: deque[asyncio.Future[StageStats]] = deque()
        worker.listeners[name] = self
        processors = [importable_name(processor) for processor in config.logits_processors]
        # Adapters' names stay in the front: a request brings the folder that it needs.
        config = dataclasses.replace(config, logits_processors=processors, lora={})
        worker.send(messages.Load(name, str(path), config))

    def wait_loaded(self) -> StageInfo:
        self._worker.wait_until(lambda: self._info is not None)
        assert self._info is not None
        return self._info

    def listen(self, on_step: Callable[[StepResult], None], on_end: Callable[[str], None]) -> None:
        self._on_step = on_step
        self._on_end = on_end
        self._worker.attach()

    def add(self, request: Request) -> None:
        if request.params.extra_args:
            _check_sendable(request.params.extra_args)
        try:
            self._worker.send(messages.Add(self._name, request))
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text {error.object!r:.80} holds half of a surrogate pair. Remove it."
            ) from error
        except RecursionError as error:
            raise RequestError("extra_args is nested too deeply.", "extra_args") from error

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._worker.send(messages.Abort(self._name, request_id, choice))

    def pause(self, request_id: str) -> None:
        self._worker.send(messages.Pause(self._name, request_id))

    def resume(self, request_id: str) -> None:
        self._worker.send(messages.Resume(self._name, request_id))

    async def stats(self) -> StageStats:
        if self._worker.error is not None:
            raise EngineError(str(self._worker.error))
        waiter = asyncio.get_running_loop().create_future()
        self._stats_waiters.append(waiter)
        self._worker.send(messages.AskStats(self._name))
        stats: StageStats = await waiter
        return stats

    def close(self) -> None:
        self._worker.close()

    def on_report(self, report: messages.Loaded | messages.Stepped | messages.Stats) -> None:
        if isinstance(report, messages.Stepped):
            self._on_step(report.result)
        elif isinstance(report, messages.Loaded):
            self._info = report.info
        elif not (waiter := self._stats_waiters.popleft()).cancelled():
            waiter.set_result(report.stats)

    def on_end(self, reason: str) -> None:
        while self._stats_waiters:
            if not (waiter := self._stats_waiters.popleft()).cancelled():
                waiter.set_exception(EngineError(reason))
        self._on_end(reason)


def _check_sendable(extra_args: object) -> None:
    """Decodes as well as encodes, because a message that the worker cannot read would end it."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(extra_args), type=dict[str, object])
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise RequestError(
            f"extra_args cannot be sent to the worker process: {error}. Use strings as its keys, "
            "and only numbers of up to 64 bits, strings, bytes, lists and dicts as values.",
            "extra_args",
        ) from error
