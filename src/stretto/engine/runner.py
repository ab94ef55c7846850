"""Runs a plan on a back end: the decoder at launch, and the head and sampler for its result."""

from stretto.backends.backend import Array, Backend, Batch, Pass
from stretto.engine.plan import Outcome, Outcomes, Plan, Span
from stretto.engine.request import TokenScore
from stretto.engine.sequence import Sequence
from stretto.sampling.batch import Row
from stretto.sampling.sampler import Sampler

_SCORED_ROWS = 64  # at a time, since a whole prompt's logits could take gigabytes


class Step:
    """A launched plan. Ask for its result only after the step before it has landed."""

    def __init__(self, runner: "Runner", plan: Plan, hidden: Array) -> None:
        self.plan = plan
        self._runner = runner
        self._hidden = hidden
        self._outcomes: Outcomes | None = None

    def result(self) -> Outcomes:
        if self._outcomes is None:
            self._outcomes = self._runner.finish(self.plan, self._hidden)
        return self._outcomes


class Runner:
    def __init__(self, backend: Backend, decoder: Pass, head: Pass, sampler: Sampler) -> None:
        self._backend = backend
        self._decoder = decoder
        self._head = head
        self._sampler = sampler

    def launch(self, plan: Plan, previous: Step | None = None) -> Step:
        """`previous` is the step still in flight, which supplies tokens that have not landed."""
        batch = Batch([], [], [], [])
        for sequence, start, end, _ in plan:
            batch.token_ids.extend(sequence.token_ids[start:end])
            if end > len(sequence.token_ids):
                assert previous is not None
                # If the pick failed, any token will do: this span's result will be discarded.
                batch.token_ids.append(previous.result()[sequence].token_id or 0)
            batch.starts.append(start)
            batch.counts.append(end - start)
            batch.tables.append(sequence.holding.tables)
        return Step(self, plan, self._decoder(batch))

    def finish(self, plan: Plan, hidden: Array) -> Outcomes:
        sampling: dict[Row, tuple[Sequence, int]] = {}  # with the index of its hidden state
        scores: dict[Sequence, list[TokenScore]] = {}
        offset = 0
        for span in plan:
            sequence, count = span.sequence, span.end - span.start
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
        last = min(span.end, len(request.prompt_token_ids) - 1)
        for start in range(first, last, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, last)
            targets = request.prompt_token_ids[start + 1 : end + 1]
            logits = self._head(None, hidden[start - span.start : end - span.start])
            results = self._backend.score(logits, targets, [top] * len(targets))
            scores += (TokenScore(t, *result) for t, result in zip(targets, results, strict=True))
        return scores
