"""The stage that generates tokens: a model, its cache, a scheduler and a runner, wired together."""

import hashlib
import logging
import time
from collections import deque
from dataclasses import replace
from pathlib import Path

from stretto.backends.state import StatePart, group_layers
from stretto.cache.cache import Cache
from stretto.cache.kept import receive
from stretto.config import EngineConfig, format_bytes
from stretto.engine.budget import TokenBudget
from stretto.engine.plan import Plan
from stretto.engine.policies import POLICIES
from stretto.engine.request import Request, StepResult, Update
from stretto.engine.runner import Runner, Step
from stretto.engine.scheduler import Scheduler
from stretto.errors import ModelError
from stretto.loading.model import LoadedModel, load_model
from stretto.outputs import RequestStatus
from stretto.sampling.processor import ProcessorConfig
from stretto.sampling.registry import load_processor_classes
from stretto.sampling.sampler import Sampler
from stretto.stages.adapters import Adapters
from stretto.stages.exports import Exports
from stretto.stages.fitting import fit_beside, fit_context
from stretto.stages.grammars import Grammars
from stretto.stages.host import Host
from stretto.stages.speculation import make_speculator
from stretto.stages.stage import Demand, StageInfo, StageStats
from stretto.version import __version__

logger = logging.getLogger("stretto")

_MOST_IN_FLIGHT = 2


class GenerateStage:
    def __init__(
        self, path: Path, config: EngineConfig, host: Host, loaded: LoadedModel | None = None
    ) -> None:
        processors = load_processor_classes(config.logits_processors)
        backend = host.backend
        loaded = loaded or load_model(path, config, backend)
        model, pooler, ledger = loaded.model, loaded.pooler, host.ledger
        encoder = model.encoder
        most_tokens = max(config.max_num_batched_tokens, encoder.atomic_tokens if encoder else 0)
        stores = [
            backend.block_store(group, config.kv_cache_dtype, ledger.budget_bytes)
            for group in group_layers(model.state)
        ]
        names = [f"{cls.__module__}:{cls.__qualname__}" for cls in processors]
        model_fingerprint = _fingerprint(__version__, loaded.digest, config.kv_cache_dtype, names)
        fingerprint = _fingerprint(model_fingerprint, backend.identity)
        cache = Cache(
            stores,
            ledger,
            fingerprint,
            share_prefixes=config.enable_prefix_caching,
            in_flight_tokens=_MOST_IN_FLIGHT * most_tokens,
            encoder=encoder,
        )
        context = fit_context(config.max_model_len, model.context_length, cache)

        self._host = host
        self._cache = cache
        self._adapters = Adapters(backend, loaded.adaptable, loaded.precision)
        self._budget = TokenBudget(config.max_num_batched_tokens)
        self._grammars = Grammars(path, config.mmproj, model.vocab_size)
        sizes = ProcessorConfig(model.vocab_size, config.max_num_seqs, context)
        sampler = Sampler(backend, sizes, processors, host.trace.foreign)
        self._runner = Runner(backend, model, pooler, stores, sampler)
        # After all that may fail, since the ledger holds on to a draft model.
        self._speculator = make_speculator(config, host, loaded)
        self._scheduler = Scheduler(
            cache, POLICIES[config.policy], self._budget, config.max_num_seqs, self._speculator
        )
        self._exports = Exports(cache)
        self._scheduler.roster.on_release.append(self._exports.on_release)
        self._in_flight: deque[tuple[Step, float]] = deque()  # with the seconds of its launch
        # Drafts follow a token that has landed, so they would never get their turn two deep.
        self._depth = _MOST_IN_FLIGHT if backend.is_asynchronous and not self._speculator else 1
        self._refusals: list[Update] = []
        self._steps = 0
        self._step_s = self._compute_s = 0.0
        self.info = StageInfo(
            vocab_size=model.vocab_size,
            max_model_len=context,
            system_fingerprint=fingerprint,
            model_fingerprint=model_fingerprint,
            backend=backend.name,
            threads=host.threads,
            weight_bytes=loaded.weight_bytes,
            token_bytes=loaded.token_bytes,
            weight_format=loaded.weight_format,
            cache_bytes=ledger.budget_bytes,
            adaptable=self._adapters.shapes,
            decoder_start_id=model.decoder_start_id,
            tasks=tuple(filter(None, (model.task, pooler.task if pooler else None))),
            takes_images=bool(encoder and encoder.result_width),
            pooled_width=pooler.width if pooler else 0,
        )
        logger.info(
            "Weights: %s (%s). Cache: up to %s. Context: %d tokens.",
            format_bytes(loaded.weight_bytes),
            loaded.weight_format,
            format_bytes(ledger.budget_bytes),
            context,
        )
        if config.speculate:
            logger.info("Speculating with %s.", config.speculate)

    def add(self, request: Request) -> None:
        if request.imports:
            for part in request.imports:
                self.receive(part)
            request = replace(request, imports=[])
        self._exports.add(request)
        asked = request.grammar
        grammar = self._grammars.find(asked.source, asked.tools) if asked else None
        try:
            adapter = self._adapters.find(request.adapter) if request.adapter else None
            fitted = fit_beside(adapter, request, self._cache) if adapter else request
            self._scheduler.add(fitted, adapter, grammar)
        except ModelError as error:
            choices = range(request.params.n)
            self._refusals += (Update.refusal(request.request_id, c, str(error)) for c in choices)
        for choice, progress in request.progress.items():
            if progress.has_ended:
                self.abort(request.request_id, choice)

    def receive(self, part: StatePart) -> None:
        receive(self._cache, part)

    def demand(self) -> Demand | None:
        roster = self._scheduler.roster
        if not (first := [*roster.running, *roster.waiting[:1]]):
            return Demand(0, is_streaming=False) if self._has_news or self._in_flight else None
        return Demand(
            min(sequence.request.priority for sequence in first),
            any(sequence.status is RequestStatus.DECODE for sequence in first),
        )

    def take_off(self) -> bool:
        while len(self._in_flight) < self._depth and self.launch():
            pass
        return bool(self._in_flight)

    def launch(self) -> bool:
        """False means that there is nothing to start until the next call or landing."""
        if len(self._in_flight) == _MOST_IN_FLIGHT:
            return False
        start_s, compute_s = time.perf_counter(), self._host.backend.compute_s
        is_compiling = self._grammars.is_busy()
        plan = self._scheduler.plan()
        self._show(plan, is_compiling)
        if not plan:
            # An empty step lets news ride on its landing, or has the stage asked again.
            if self._in_flight or not (self._has_news or is_compiling):
                return False
            self._grammars.wait_a_little()
        previous = self._in_flight[-1][0] if self._in_flight else None
        step = self._runner.launch(plan, previous)
        self._in_flight.append((step, self._account(start_s, compute_s)))
        return True

    def land(self) -> StepResult:
        start_s, compute_s = time.perf_counter(), self._host.backend.compute_s
        step, launch_s = self._in_flight.popleft()
        outcomes = step.result()
        arrays = {
            sequence.request.request_id: outcome.multimodal_output
            for sequence, outcome in outcomes.items()
            if outcome.multimodal_output is not None
        }
        updates = self._scheduler.land(step.plan, outcomes)
        if self._refusals:
            updates, self._refusals = self._refusals + updates, []
        self._steps += 1
        step_s = launch_s + self._account(start_s, compute_s)
        if self._speculator:
            self._speculator.observe(step.plan, step_s)
        self._budget.observe(
            ((span.start, span.end - span.start) for span in step.spans),
            step_s,
            sum(span.encoder_work for span in step.plan if span.pieces),
        )
        updates, parts, whole = self._exports.extract(updates)
        now_s = time.monotonic()
        return StepResult(updates, now_s, arrays or None, whole or None, kv_parts=parts or None)

    def drain(self) -> None:
        """With no request open, lands any step that is still out for those that have ended."""
        while self._in_flight:
            self.land()

    def pause(self, request_id: str) -> None:
        self._scheduler.pause(request_id)

    def resume(self, request_id: str) -> None:
        self._scheduler.resume(request_id)

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._scheduler.abort(request_id, choice)
        self._exports.drop(request_id)
        self._refusals = [
            update
            for update in self._refusals
            if update.request_id != request_id or choice not in (None, update.choice)
        ]

    def position(self, request_id: str) -> int | None:
        return min((s.computed for s in self._scheduler.roster.find(request_id)), default=None)

    def stats(self) -> StageStats:
        roster, ledger = self._scheduler.roster, self._host.ledger
        statuses = [sequence.status for sequence in roster]
        return StageStats(
            queued=statuses.count(RequestStatus.QUEUED),
            running=len(roster.running),
            paused=statuses.count(RequestStatus.PAUSED),
            cache_held_bytes=ledger.held_bytes + ledger.promised_bytes,
            cache_idle_bytes=ledger.idle_bytes,
            steps=self._steps,
            pauses=roster.pauses,
            step_s=self._step_s,
            compute_s=self._compute_s,
            draft_tokens=self._scheduler.drafts.draft_tokens,
            accepted_tokens=self._scheduler.drafts.accepted_tokens,
            cache_total_bytes=ledger.budget_bytes,
            device_free_bytes=self._host.backend.free_bytes(),
        )

    def unload(self) -> None:
        for request_id in {sequence.request.request_id for sequence in self._scheduler.roster}:
            self.abort(request_id)
        self._exports.close()
        self.drain()
        self._host.ledger.forget(self._adapters.known)
        self._cache.close()
        if self._speculator:
            self._speculator.close()

    @property
    def _has_news(self) -> bool:
        return bool(self._refusals or self._exports)

    def _show(self, plan: Plan, is_compiling: bool) -> None:
        """Those whose grammars are at work on other threads could end the process too."""
        roster = self._scheduler.roster if is_compiling else ()
        ends = [(sequence, len(sequence.token_ids)) for sequence in roster if not sequence.is_ready]
        for each in (*(step.plan for step, _ in self._in_flight), plan):
            ends += ((span.sequence, span.end) for span in each)
        positions: dict[str, int] = {}
        for sequence, end in ends:
            request_id = sequence.request.request_id
            positions[request_id] = max(end, positions.get(request_id, 0))
        self._host.trace.show(positions)

    def _account(self, start_s: float, compute_s: float) -> float:
        seconds = time.perf_counter() - start_s
        self._step_s += seconds
        self._compute_s += self._host.backend.compute_s - compute_s
        return seconds


def _fingerprint(*facts: object) -> str:
    return "fp_" + hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
