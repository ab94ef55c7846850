"""Runs a plan on a back end: the model at launch, and the sampler and readouts for its result."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from stretto.backends.arrays import take_rows
from stretto.backends.backend import IN_FLIGHT, Adapter, Array, Backend, BlockStore, Picked
from stretto.engine.batch import describe
from stretto.engine.encoder import EncoderRunner
from stretto.engine.plan import Outcome, Outcomes, Plan, Span
from stretto.engine.readouts import Places, make_readouts, wanted_rows
from stretto.engine.request import TokenScore
from stretto.engine.sequence import Sequence
from stretto.errors import ModelError, RequestError
from stretto.models.model import Model, Pooler, compile_model
from stretto.sampling.batch import Row
from stretto.sampling.sampler import Sampler
from stretto.sampling.verify import Runs, sample_runs


class _Sampling(NamedTuple):
    members: Places  # by row
    runs: Runs


class Step:
    """A launched plan. Ask for its tokens or its result only once the step before it has landed."""

    def __init__(self, runner: "Runner", plan: Plan) -> None:
        self.plan = plan
        self.spans = [span for span in plan if span.end > span.start]  # those that the decoder runs
        self.wanted = list(map(wanted_rows, self.spans))
        self.hidden: Array = None  # of the wanted rows
        self.failures: Outcomes = {}
        self.masks: Future[None] | None = None  # computed while the model runs
        self.wait: Callable[[], None] | None = None  # until the model has run
        self._runner = runner
        self._outcomes: Outcomes | None = None

    def result(self) -> Outcomes:
        if self._outcomes is None:
            self._outcomes = self._runner.finish(self) | self.failures
        return self._outcomes

    def adapter_of(self, sequence: Sequence) -> Adapter | None:
        """If it cannot be loaded, the sequence runs without it and fails."""
        adapter = sequence.holding.adapter
        try:
            return adapter and adapter.weights()
        except ModelError as error:
            self.failures[sequence] = Outcome(error=str(error))
            return None

    @cached_property
    def sampling(self) -> _Sampling | None:
        return self._runner.sample(self)

    def tokens_of(self, sequences: list[Sequence]) -> Picked[int]:
        """It starts the sampling, and does not wait for it."""
        assert self.sampling is not None
        rows = {span.sequence: row for row, (span, _) in enumerate(self.sampling.members)}
        return self.sampling.runs.first.tokens_of([rows[sequence] for sequence in sequences])

    def places(self) -> Places:
        """Each span that is still wanted, and its rows in `hidden`."""
        ends = zip(self.spans, self.wanted, accumulate(self.wanted), strict=True)
        return [(span, range(end - n, end)) for span, n, end in ends if not span.sequence.ended]


class Runner:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        pooler: Pooler | None,
        stores: list[BlockStore],
        sampler: Sampler,
    ) -> None:
        self._backend = backend
        encoder, self._decoder, self._head = compile_model(model, backend, stores)
        self._encoder = model.encoder and EncoderRunner(backend, model.encoder, encoder)
        self._readouts = make_readouts(backend, model, pooler, self._logits)
        self._sampler = sampler

    def launch(self, plan: Plan, previous: Step | None = None) -> Step:
        """`previous` is the step still in flight, which supplies tokens that have not landed."""
        step = Step(self, plan)
        # The mask after a token that is still in flight has to wait for it.
        landed = (s.sequence for s in plan if s.samples and s.sequence.in_flight == 1)
        step.masks = self._sampler.prepare([sequence.row for sequence in landed])
        if self._encoder:
            failures = self._encoder.run(plan, step.adapter_of)
            step.failures |= failures
        if step.spans:
            awaited: list[Sequence] = []

            def stand_in(sequence: Sequence) -> int:
                awaited.append(sequence)
                return IN_FLIGHT

            batch = describe(step.spans, step.wanted, step.adapter_of, stand_in)
            if awaited:
                assert previous is not None
                batch = batch._replace(picked=previous.tokens_of(awaited))
            step.hidden = self._decoder(batch)
        step.wait = self._backend.fence()
        return step

    def sample(self, step: Step) -> _Sampling | None:
        if step.masks:
            step.masks.result()
        sampling: dict[Row, tuple[Span, range]] = {
            span.sequence.row: (span, own[-1 - len(span.drafts) :])
            for span, own in step.places()
            if span.samples
        }
        if not (rows := self._sampler.arrange(list(sampling))):
            return None
        members, hidden = [sampling[row] for row in rows], step.hidden
        indices = [index for _, own in members for index in own]
        is_whole = indices == list(range(len(hidden)))
        logits = self._logits(hidden if is_whole else take_rows(hidden, indices))
        drafts = [span.drafts for span, _ in members]
        return _Sampling(members, sample_runs(self._sampler, rows, logits, list(drafts)))

    def finish(self, step: Step) -> Outcomes:
        outcomes = _read_tokens(step.sampling) if step.sampling else {}
        if step.wait:  # or steps that sample nothing would pile up on the device
            step.wait()
        places = step.places()
        for readout in self._readouts:
            readout.read(places, step.hidden, outcomes)
        return outcomes

    def _logits(self, hidden: Array) -> Array:
        assert self._head is not None
        return self._head(None, hidden)


def _read_tokens(sampling: _Sampling) -> Outcomes:
    members, outcomes = sampling.members, {}
    runs = sampling.runs.read(len(members))
    for (span, _), (token_ids, scores, error) in zip(members, runs, strict=True):
        named = [TokenScore(t, *score) for t, score in zip(token_ids, scores, strict=False)]
        outcomes[span.sequence] = Outcome(
            token_ids,
            named or None,
            error=str(error) if error else None,
            refused=isinstance(error, RequestError),
        )
    return outcomes
