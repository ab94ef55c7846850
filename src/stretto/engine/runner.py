"""Runs a plan on a back end: the model at launch, and the head and sampler for its result."""

from stretto.backends.backend import Adapter, Array, Backend, Batch
from stretto.engine.encoder import encode
from stretto.engine.plan import Outcome, Outcomes, Plan, Span
from stretto.engine.request import TokenScore
from stretto.engine.sequence import Sequence
from stretto.errors import ModelError
from stretto.models.model import Passes
from stretto.sampling.batch import Row
from stretto.sampling.sampler import Sampler

_SCORED_ROWS = 64  # at a time, since a whole prompt's logits could take gigabytes


class Step:
    """A launched plan. Ask for its result only after the step before it has landed."""

    def __init__(self, runner: "Runner", plan: Plan) -> None:
        self.plan = plan
        self.spans = [span for span in plan if span.end > 0]  # those that the decoder runs
        self.wanted = list(map(_wanted_rows, self.spans))
        self.hidden: Array = None  # of the wanted rows
        self.failures: Outcomes = {}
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


class Runner:
    def __init__(self, backend: Backend, passes: Passes, sampler: Sampler) -> None:
        self._backend = backend
        self._encoder, self._decoder, self._head = passes
        self._sampler = sampler

    def launch(self, plan: Plan, previous: Step | None = None) -> Step:
        """`previous` is the step still in flight, which supplies tokens that have not landed."""
        step = Step(self, plan)
        encode(self._encoder, plan, step.adapter_of)
        if step.spans:
            step.hidden = self._decoder(_describe(step, previous))
        return step

    def finish(self, step: Step) -> Outcomes:
        sampling: dict[Row, tuple[Sequence, int]] = {}  # with the index of its hidden state
        scores: dict[Sequence, list[TokenScore]] = {}
        hidden, offset = step.hidden, 0
        for span, count in zip(step.spans, step.wanted, strict=True):
            sequence = span.sequence
            if not sequence.ended:
                if span.samples:
                    sampling[sequence.row] = sequence, offset + count - 1
                if sequence.prompt_scores is not None:
                    scores[sequence] = self._score_prompt(span, hidden[offset : offset + count])
            offset += count
        outcomes = self._sample(sampling, hidden)
        for sequence, prompt_scores in scores.items():
            outcome = outcomes.get(sequence, Outcome())
            outcomes[sequence] = outcome._replace(prompt_scores=prompt_scores)
        return outcomes

    def _sample(self, sampling: dict[Row, tuple[Sequence, int]], hidden: Array) -> Outcomes:
        rows = [sampling[row] for row in self._sampler.arrange(list(sampling))]
        if not rows:
            return {}
        indices = [index for _, index in rows]
        if indices != list(range(len(hidden))):
            hidden = hidden[indices]
        picks = self._sampler.sample(self._head(None, hidden))
        outcomes = {}
        for row, (sequence, _) in enumerate(rows):
            token_id, score = picks.token_ids[row], picks.scores.get(row)
            if row in picks.errors:
                outcomes[sequence] = Outcome(error=picks.errors[row])
            else:
                outcomes[sequence] = Outcome(token_id, score and TokenScore(token_id, *score))
        return outcomes

    def _score_prompt(self, span: Span, hidden: Array) -> list[TokenScore]:
        """The logits at each position score the prompt's next token."""
        request, first = span.sequence.request, span.sequence.scored
        if first is None:
            return []
        top, scores = request.params.prompt_logprobs or 0, list[TokenScore]()
        origin, last = max(span.start, 0), min(span.end, len(request.prompt_token_ids) - 1)
        for start in range(first, last, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, last)
            targets = request.prompt_token_ids[start + 1 : end + 1]
            logits = self._head(None, hidden[start - origin : end - origin])
            results = self._backend.score(logits, targets, [top] * len(targets))
            scores += (TokenScore(t, *result) for t, result in zip(targets, results, strict=True))
        return scores


def _wanted_rows(span: Span) -> int:
    """How many of its last positions may need logits."""
    if span.sequence.prompt_scores is None:
        return int(span.samples)
    return span.end - max(span.start, 0)


def _describe(step: Step, previous: Step | None) -> Batch:
    token_ids: list[int] = []
    starts, counts, tables, lengths, saves, adapters = [], [], [], [], [], []
    for sequence, first, end, _ in step.spans:
        start, holding = max(first, 0), sequence.holding
        for group, position, slot in holding.saves:
            if start < position <= end:
                saves.append((group, len(token_ids) + position - start - 1, slot))
        token_ids += sequence.token_ids[start:end]
        if end > len(sequence.token_ids):
            assert previous is not None
            # If the pick failed, any token will do: this span's result will be discarded.
            token_ids.append(previous.result()[sequence].token_id or 0)
        starts.append(start)
        counts.append(end - start)
        tables.append(holding.tables)
        lengths.append(len(sequence.request.encoder_token_ids))
        adapters.append(step.adapter_of(sequence))
    return Batch(token_ids, starts, counts, tables, lengths, saves, adapters, step.wanted)
