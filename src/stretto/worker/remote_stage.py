"""Stands in the front for one stage, whichever worker or replicas host it by now."""

import dataclasses
from collections.abc import Mapping

import msgspec

from stretto.engine.request import Request
from stretto.errors import ConfigError, EngineError, RequestError
from stretto.importing import importable_name
from stretto.stages.jobs import Job, JobInfo, Piece
from stretto.stages.registry import StageSource, blaming
from stretto.stages.stage import Owner, StageInfo, StageStats
from stretto.worker import messages
from stretto.worker.keeper import Keeper

_NO_STATS = StageStats(0, 0, 0, 0, 0, 0, 0, 0.0, 0.0)
_TOTALS = ("steps", "pauses", "step_s", "compute_s", "draft_tokens", "accepted_tokens")


class RemoteStage:
    def __init__(self, keeper: Keeper, name: str, source: StageSource) -> None:
        self.name = name
        self.source = _sendable(source)
        self.info: StageInfo | JobInfo | None = None  # once it is loaded
        self.owner: Owner | None = None
        self.failure: str | None = None
        self._keeper = keeper
        self._earlier = self._latest = _NO_STATS

    def listen(self, owner: Owner) -> None:
        self.owner = owner
        if self.failure is not None:
            owner.on_end(self.failure)

    def attach(self) -> None:
        self._keeper.attach()

    def add(self, request: Request) -> None:
        if request.params.extra_args:
            _check_sendable(request.params.extra_args, "extra_args")
        if request.imports:
            for part in request.imports:
                self._keeper.send(messages.Receive(self.name, request.request_id, part))
            request = dataclasses.replace(request, imports=[])
        self._send_checked(messages.Add(self.name, request))

    def add_job(self, job: Job) -> None:
        _check_sendable(job.params, "params")
        self._send_checked(messages.AddJob(self.name, job))

    def feed(self, request_id: str, piece: Piece | None) -> None:
        self._keeper.send(messages.Feed(self.name, request_id, piece))

    def acknowledge(self, request_id: str) -> None:
        self._keeper.send(messages.Acknowledge(self.name, request_id))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._keeper.send(messages.Abort(self.name, request_id, choice))

    def pause(self, request_id: str) -> None:
        self._keeper.send(messages.Pause(self.name, request_id))

    def resume(self, request_id: str) -> None:
        self._keeper.send(messages.Resume(self.name, request_id))

    async def stats(self) -> StageStats:
        await self._keeper.count()
        if self.failure is not None:
            raise EngineError(self.failure)
        return self.last_stats()

    def close(self) -> None:
        self._keeper.close()

    def open_requests(self) -> Mapping[str, bool]:
        return self.owner.open_requests() if self.owner else {}

    def last_stats(self) -> StageStats:
        """Its totals go on from those last seen of earlier workers."""
        stats = self._latest
        if not self._keeper.is_ready:
            paused = list(self.open_requests().values())
            stats = dataclasses.replace(stats, queued=paused.count(False), paused=sum(paused))
        totals = {name: getattr(stats, name) + getattr(self._earlier, name) for name in _TOTALS}
        budget = self.info.cache_bytes if isinstance(self.info, StageInfo) else 0
        return dataclasses.replace(
            stats, cache_total_bytes=stats.cache_total_bytes or budget, **totals
        )

    def is_the_same(self, info: StageInfo | JobInfo) -> bool:
        """Whether a stage that was loaded again would give the same answers."""
        if isinstance(info, StageInfo) and isinstance(self.info, StageInfo):
            info = dataclasses.replace(info, threads=self.info.threads)
        return info == self.info

    def on_stats(self, stats: StageStats) -> None:
        self._latest = stats

    def on_death(self) -> None:
        self._earlier, self._latest = self.last_stats(), _NO_STATS

    def end(self, reason: str) -> None:
        self.failure = self.failure or reason
        if self.owner is not None:
            self.owner.on_end(self.failure)
        self.owner = None  # in a cycle, its tokenizer and threads would wait for a full collection

    def _send_checked(self, errand: messages.Errand) -> None:
        try:
            self._keeper.send(errand)
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text {error.object!r:.80} holds half of a surrogate pair. Remove it."
            ) from error
        except RecursionError as error:
            raise RequestError("extra_args is nested too deeply.", "extra_args") from error


def _sendable(source: StageSource) -> StageSource:
    with blaming(source.origin):
        try:
            _check_sendable(source.options, "options")
        except RequestError as error:
            raise ConfigError(str(error)) from error
        names = [importable_name(p, "logits processor") for p in source.config.logits_processors]
    # A request for tokens brings the folder of its adapter, but a job brings only the name.
    lora = {} if source.kind == "tokens" else dict(source.config.lora)
    config = dataclasses.replace(source.config, logits_processors=names, lora=lora)
    return dataclasses.replace(source, config=config)


def _check_sendable(values: object, name: str) -> None:
    """Decodes as well as encodes, because a message that the worker cannot read would end it."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(values), type=dict[str, object])
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise RequestError(
            f"{name} cannot be sent to the worker process: {error}. Use strings as its keys, "
            "and only numbers of up to 64 bits, strings, bytes, lists and dicts as values.",
            name,
        ) from error
