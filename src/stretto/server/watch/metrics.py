"""Prometheus metrics: counted as steps land and requests end, or read from the worker on demand."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stretto.engine.request import Update
from stretto.front.record import RequestRecord
from stretto.outputs import RequestStatus
from stretto.server.served.model import Served, ServedModel
from stretto.server.watch.load import CacheUse
from stretto.server.watch.summary import Summary
from stretto.worker.keeper import Figure

_WAITS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_GAPS_S = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts, cached or not.",
    "cached_tokens": "Tokens of prompts that were found in the prefix cache.",
    "generated_tokens": "Tokens of answers.",
    "pauses": "Times that a sequence gave back its memory, and went on later.",
    "draft_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Tokens that speculation guessed right.",
}
_HISTOGRAMS = {
    "queue_seconds": ("From a prompt's arrival to its first step.", _WAITS_S),
    "time_to_first_token_seconds": ("From a prompt's arrival to its first token.", _WAITS_S),
    "token_gap_seconds": ("Between two steps that give a sequence tokens.", _GAPS_S),
}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        shared = {"namespace": "stretto", "registry": registry}
        self._counters = {
            name: Counter(name, text, ["model"], **shared)  # type: ignore[arg-type]
            for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(name, text, ["model"], buckets=buckets, **shared)  # type: ignore[arg-type]
            for name, (text, buckets) in _HISTOGRAMS.items()
        }
        self._requests = Counter(
            "stretto_http_requests",
            "Requests that have ended.",
            ["route", "status", "outcome"],
            registry=registry,
        )
        self._durations = Histogram(
            "stretto_http_request_seconds",
            "From a request's arrival to its last byte.",
            ["route"],
            registry=registry,
            buckets=_WAITS_S,
        )

    def follow(self, models: Iterable[Served]) -> None:
        """Counts the tokens of each model that is new, also where a pipeline uses it."""
        for model in models:
            if isinstance(model, ServedModel) and model.engine.observe is None:
                name = model.parent or model.name
                model.engine.observe = _ModelMeter(
                    {key: each.labels(name) for key, each in self._counters.items()},
                    {key: each.labels(name) for key, each in self._histograms.items()},
                ).observe

    def record(self, summary: Summary) -> None:
        self._requests.labels(summary.route, summary.status, summary.outcome).inc()
        self._durations.labels(summary.route).observe(summary.duration_s)

    def own(self, statuses: Iterable[RequestStatus], figures: Iterable[Figure]) -> list[Metric]:
        """What this front has seen."""
        tally = Tally(statuses)
        counts = {
            "queued": tally[RequestStatus.QUEUED],
            "running": tally[RequestStatus.PREFILL] + tally[RequestStatus.DECODE],
            "paused": tally[RequestStatus.PAUSED],
        }
        return [
            *self._registry.collect(),
            *(
                GaugeMetricFamily(f"stretto_requests_{name}", f"Open requests: {name}.", count)
                for name, count in counts.items()
            ),
            *(_family(figure) for figure in figures if figure.is_own),
        ]


def render(
    by_front: Mapping[str, list[Metric]], cache: CacheUse | None, figures: Iterable[Figure]
) -> bytes:
    """Fronts' counts are not added up, since a sum would fall whenever one of them went."""
    merged: dict[str, Metric] = {}
    for front, families in by_front.items():
        label = {"front": front} if front else {}
        for each in families:
            family = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            family.samples += (s._replace(labels=s.labels | label) for s in each.samples)
    shared = [_family(figure) for figure in figures if not figure.is_own]
    return generate_latest(_Families([*merged.values(), *shared, *_cache_families(cache)]))


class _ModelMeter:
    def __init__(
        self, counters: Mapping[str, Counter], histograms: Mapping[str, Histogram]
    ) -> None:
        self._counters = counters
        self._histograms = histograms

    def observe(self, record: RequestRecord, update: Update, landed_at_s: float) -> None:
        """Runs for every token, before the record takes the update in."""
        counters, histograms = self._counters, self._histograms
        choice = record.choices[update.choice]
        if update.refused or choice.finish_reason is not None:
            return
        if record.started_at_s is None:
            request = record.request
            counters["prompt_tokens"].inc(request.cross_tokens + len(request.prompt_token_ids))
            histograms["queue_seconds"].observe(update.started_at_s - record.arrived_at_s)
        if update.token_ids:
            counters["generated_tokens"].inc(len(update.token_ids))
            if choice.token_ids:
                histograms["token_gap_seconds"].observe(landed_at_s - choice.last_token_at_s)
            elif not any(each.token_ids for each in record.choices):
                histograms["time_to_first_token_seconds"].observe(landed_at_s - record.arrived_at_s)
        if update.cached_tokens > choice.cached_tokens and update.choice == 0:
            counters["cached_tokens"].inc(update.cached_tokens - choice.cached_tokens)
        if update.pauses > choice.pauses:
            counters["pauses"].inc(update.pauses - choice.pauses)
        if update.draft_tokens > choice.draft_tokens:
            counters["draft_tokens"].inc(update.draft_tokens - choice.draft_tokens)
            counters["accepted_tokens"].inc(max(update.accepted_tokens - choice.accepted_tokens, 0))


class _Families(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


def _family(figure: Figure) -> Metric:
    kind = CounterMetricFamily if figure.is_total else GaugeMetricFamily
    family = kind(f"stretto_{figure.name}", figure.text, labels=figure.labels)
    for labels, value in figure.values.items():
        family.add_metric(labels, value)
    return family


def _cache_families(cache: CacheUse | None) -> Iterator[Metric]:
    if cache is None:
        return
    used = GaugeMetricFamily(
        "stretto_cache_bytes", "Held by requests, or kept idle for hits.", labels=["state"]
    )
    used.add_metric(["held"], cache.held_bytes)
    used.add_metric(["idle"], cache.idle_bytes)
    yield used
    yield GaugeMetricFamily("stretto_cache_limit_bytes", "--cache-memory.", cache.total_bytes)
