"""Runs the pieces of an encoder that a plan asks for, each pass on all the inputs that need it."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from stretto.backends.arrays import copy, join_rows
from stretto.backends.backend import Adapter, Array, Backend, Batch, Pass
from stretto.cache.holding import Job
from stretto.engine.plan import Outcome, Outcomes, Plan
from stretto.engine.sequence import Sequence
from stretto.models.encoder import Encoder, Feed

AdapterOf = Callable[[Sequence], Adapter | None]


class EncoderRunner:
    def __init__(self, backend: Backend, encoder: Encoder, passes: list[Pass]) -> None:
        self._backend = backend
        self._encoder = encoder
        self._passes = passes

    def run(self, plan: Plan, adapter_of: AdapterOf) -> Outcomes:
        """Returns the failures. An input that fails takes no part in later passes."""
        failures: Outcomes = {}
        by_pass: defaultdict[int, list[tuple[Sequence, Job]]] = defaultdict(list)
        for span in plan:
            for piece in span.pieces:
                by_pass[piece.number].append((span.sequence, piece.job))
        for number, members in sorted(by_pass.items()):
            if number == 0:
                for sequence, job in members:
                    job.encoding = self._encoder.run(job.source)
                    failures |= _advance(sequence, job, None)
            fed = [(sequence, job, job.feed) for sequence, job in members if job.feed]
            output = self._run_pass(number, fed, adapter_of) if fed else None
            for sequence, job, feed in fed:
                rows, output = output[: _rows(feed)], output[_rows(feed) :]  # type: ignore[index]
                failures |= _advance(sequence, job, rows)
        return failures

    def _run_pass(
        self, number: int, fed: list[tuple[Sequence, Job, Feed]], adapter_of: AdapterOf
    ) -> Array:
        sequences, _, feeds = zip(*fed, strict=True)
        batch = Batch(
            token_ids=[t for feed in feeds for t in feed.token_ids or [0] * _rows(feed)],
            starts=[0] * len(feeds),
            counts=list(map(_rows, feeds)),
            tables=[sequence.holding.tables for sequence in sequences],
            adapters=list(map(adapter_of, sequences)),
            axes=None if feeds[0].axes is None else np.concatenate([f.axes for f in feeds]),
        )
        inputs = zip(*(map(self._backend.array, feed.inputs) for feed in feeds), strict=True)
        return self._passes[number](batch, *(join_rows(list(each)) for each in inputs))


def _rows(feed: Feed) -> int:
    return len(feed.token_ids or feed.inputs[0])


def _advance(sequence: Sequence, job: Job, output: Array | None) -> Outcomes:
    assert job.encoding is not None
    job.feed = None
    try:
        job.feed = job.encoding.send(output)
    except StopIteration as end:
        if spliced := sequence.holding.spliced:
            spliced.held[job.name].rows = copy(end.value)  # a view would keep its whole batch
    except (ValueError, MemoryError) as error:
        return {sequence: Outcome(error=f"The encoder could not read an input: {error!r:.200}")}
    return {}
