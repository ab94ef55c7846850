"""Loads models into one worker process, and makes each one's engine in this process.

Each import waits until the worker has been given its next piece of work, so that the two processes
start up side by side.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from stretto.config import EngineConfig, Placement
from stretto.errors import ConfigError
from stretto.stages.registry import StageSource, blaming

if TYPE_CHECKING:
    from stretto.front.async_engine import AsyncEngine
    from stretto.front.jobs import JobEngine
    from stretto.worker.keeper import Figure, Keeper
    from stretto.worker.remote_stage import RemoteStage

Engine: TypeAlias = "AsyncEngine | JobEngine"


@dataclass(frozen=True)
class Wanted:
    """A model to load. Two that are equal are loaded once."""

    config: EngineConfig
    options: dict[str, Any] | None = None  # set if `config.model` names a user's class
    origin: str = field(default="", compare=False)  # to go before any error
    placement: Placement = field(default=Placement(), compare=False)  # only a cluster heeds it


@dataclass(frozen=True)
class FleetStats:
    """The present load of all models, in sequences and jobs, and of the cache that they share."""

    queued: int
    running: int
    paused: int
    cache_held_bytes: int
    cache_idle_bytes: int
    cache_total_bytes: int  # 0 until a model of tokens is loaded
    device_free_bytes: int | None = None  # once one is loaded on a GPU


class Fleet:
    """The front's handle on the worker or the cluster, and on the engine of each model there.

    The engines outlast any one worker: they take requests while the next is starting.
    """

    def __init__(
        self,
        keeper: "Keeper",
        stages: dict[Engine, "RemoteStage"],
        started: Sequence[Engine],
    ) -> None:
        self.started = list(started)  # one for each model that it was started with
        self._keeper = keeper
        self._stages = stages

    @property
    def engines(self) -> list[Engine]:
        return list(self._stages)

    @property
    def failure(self) -> str | None:
        """Why it takes no more requests."""
        return self._keeper.failure

    @property
    def is_ready(self) -> bool:
        return self._keeper.is_ready

    @property
    def restarts(self) -> int:
        return self._keeper.restarts

    @property
    def replicas(self) -> int:
        return self._keeper.replicas

    def figures(self) -> list["Figure"]:
        """As of the last `stats`."""
        return self._keeper.figures()

    def attach(self) -> None:
        """Starts following the worker on the running loop. Calling it again does no harm."""
        self._keeper.attach()

    def on_give_up(self, callback: Callable[[], None]) -> None:
        """It is called on the loop, if no new worker can be started."""
        self._keeper.on_give_up = callback

    async def load(self, model: Wanted) -> Engine:
        """Each call loads a copy. The worker runs no step meanwhile, but the event loop is free.

        Raises `ModelError` or `ConfigError`, and then nothing is left of the attempt.
        """
        import asyncio

        with blaming(model.origin):
            source = await asyncio.to_thread(find_any_model, model)
        finish = await asyncio.to_thread(prepare_engine, source)
        stage = await self._keeper.load(source)
        try:
            engine = await asyncio.to_thread(finish, stage)
        except BaseException:
            await self._keeper.unload(stage)
            raise
        self._stages[engine] = stage
        return engine

    async def unload(self, engine: Engine) -> None:
        """Its open requests fail. Returns once the worker has given its memory to the system."""
        if stage := self._stages.pop(engine, None):
            await self._keeper.unload(stage)

    async def stats(self) -> FleetStats:
        """It never waits for a load or a restart, and gives what was last known instead."""
        await self._keeper.count()
        each = [stage.last_stats() for stage in self._stages.values() if stage.failure is None]
        combine: Callable[[list[int]], int] = max if self._keeper.has_one_cache else sum
        return FleetStats(
            sum(stats.queued for stats in each),
            sum(stats.running for stats in each),
            sum(stats.paused for stats in each),
            combine([0, *(stats.cache_held_bytes for stats in each)]),
            combine([0, *(stats.cache_idle_bytes for stats in each)]),
            combine([0, *(stats.cache_total_bytes for stats in each)]),
            min(
                (s.device_free_bytes for s in each if s.device_free_bytes is not None), default=None
            ),
        )

    def shutdown(self) -> None:
        """Stops the worker. Open requests fail."""
        self._keeper.close()


def start_fleet(
    models: Sequence[Wanted], while_loading: Callable[[], object] = lambda: None
) -> Fleet:
    """For any number of models, of any kind. Blocks until they are loaded."""
    return _start(models, find_any_model, while_loading)


def start_engine(config: EngineConfig) -> "AsyncEngine":
    """For one model of tokens. Shutting the engine down ends its worker."""
    return cast("AsyncEngine", _start([Wanted(config)], _find_token_model, lambda: None).started[0])


def _start(
    models: Sequence[Wanted],
    find: Callable[[Wanted], StageSource],
    while_loading: Callable[[], object],
) -> Fleet:
    from stretto.worker.supervisor import Supervisor

    distinct = [model for index, model in enumerate(models) if model not in models[:index]]
    supervisor = Supervisor()
    try:
        sources = []
        for model in distinct:
            with blaming(model.origin):
                sources.append(find(model))
        stages = supervisor.start(sources)
        finishers = list(map(prepare_engine, sources))
        while_loading()
        supervisor.wait_started()
        engines = [finish(stage) for finish, stage in zip(finishers, stages, strict=True)]
    except BaseException:
        supervisor.close()
        raise
    started = [engines[distinct.index(model)] for model in models]
    return Fleet(supervisor, dict(zip(engines, stages, strict=True)), started)


def _find_token_model(model: Wanted) -> StageSource:
    from stretto.loading.hub import resolve_model

    return StageSource("tokens", str(_resolve(model.config, resolve_model)), model.config)


def find_any_model(model: Wanted) -> StageSource:
    """Downloads it if it must."""
    from stretto.extras import require_extra
    from stretto.loading.diffusers import is_diffusion
    from stretto.loading.hub import resolve_any_model
    from stretto.loading.voice import is_voice, resolve_voice

    config = model.config
    if model.options is not None:
        return StageSource("custom", config.model, config, model.options, model.origin)
    if is_voice(config.model):
        require_extra("speech", config.model)
        _check_voice_settings(config)
        path = resolve_voice(config.model, config.revision)
        return StageSource("voice", str(path), config, origin=model.origin)
    path = _resolve(config, resolve_any_model)
    if is_diffusion(path):
        if config.speculate:
            raise ConfigError(
                f"speculate is for models of tokens, and {config.model} is an image model. "
                "Leave it out."
            )
        return StageSource("diffusion", str(path), config, origin=model.origin)
    return StageSource("tokens", str(path), config, origin=model.origin)


def _check_voice_settings(config: EngineConfig) -> None:
    for name in ("lora", "speculate"):
        if getattr(config, name):
            raise ConfigError(
                f"{name} is for models of tokens, and {config.model} is a voice. Leave it out."
            )


def _resolve(config: EngineConfig, resolve: Callable[..., Path]) -> Path:
    from stretto.loading.adapter import require_adapter_files
    from stretto.loading.diffusers import find_adapter_files, is_diffusion
    from stretto.loading.model import check_architecture, resolve_draft

    adapters = list(map(Path, config.lora.values()))
    for adapter in adapters:  # a mistyped path shows before a download, whatever the model is
        if not os.path.exists(adapter):  # noqa: PTH110  (Path raises for what it may not read)
            is_file = adapter.suffix == ".safetensors"
            (find_adapter_files if is_file else require_adapter_files)(adapter)
    resolve_draft(config)  # here, so that its download is seen
    path = resolve(config.model, config.revision, check=check_architecture)
    for adapter in adapters:
        (find_adapter_files if is_diffusion(path) else require_adapter_files)(adapter)
    return path


def prepare_engine(source: StageSource) -> Callable[["RemoteStage"], Engine]:
    """Does what needs no weights, and returns a function for when those are loaded."""
    from stretto.front.async_engine import AsyncEngine
    from stretto.front.codec import Codec
    from stretto.front.draft import check_draft
    from stretto.front.intake import Intake
    from stretto.front.jobs import JobEngine
    from stretto.sampling.registry import load_processor_classes
    from stretto.stages.jobs import JobInfo

    config = source.config
    if source.kind == "tokens":
        with blaming(source.origin):
            processors = load_processor_classes(config.logits_processors)
            codec = Codec.load(Path(source.path), config)
            check_draft(config, codec.tokenizer)

    def finish(stage: "RemoteStage") -> Engine:
        assert stage.info is not None
        if isinstance(info := stage.info, JobInfo):
            return JobEngine(stage, info)
        with blaming(source.origin):
            intake = Intake(codec, info, processors, config.lora)
        return AsyncEngine(stage, intake, config.pause_timeout)

    return finish
