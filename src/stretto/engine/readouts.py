"""What a request may want from a step beside tokens: prompt scores, a vector, hidden states."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

from stretto.backends.arrays import to_numpy
from stretto.backends.backend import Array, Backend, Pass
from stretto.engine.plan import Outcome, Outcomes, Span
from stretto.engine.request import TokenScore
from stretto.models.model import Model, Pooler, compile_final_norm

_SCORED_ROWS = 64  # at a time, since a whole prompt's logits could take gigabytes

Places = list[tuple[Span, range]]  # each span with its rows in the hidden states


class Readout(Protocol):
    def read(self, places: Places, hidden: Array, outcomes: Outcomes) -> None:
        """Adds to the outcomes of the sequences that asked. Their tokens are there already."""


def make_readouts(
    backend: Backend, model: Model, pooler: Pooler | None, logits: Callable[[Array], Array]
) -> list[Readout]:
    readouts: list[Readout] = [_HiddenStates(backend, model), _PromptScores(backend, logits)]
    return [*readouts, _Pooled(backend, pooler)] if pooler else readouts


def wanted_rows(span: Span) -> int:
    """How many of its last positions the sampler or a readout may need."""
    sequence = span.sequence
    if sequence.prompt_scores is not None or sequence.holding.is_stateless:
        return span.end - span.start
    if span.samples:
        return 1 + len(span.drafts)
    return int(sequence.request.pools and span.end == sequence.final_length)


class _PromptScores:
    """The logits at each position score the prompt's next token."""

    def __init__(self, backend: Backend, logits: Callable[[Array], Array]) -> None:
        self._backend = backend
        self._logits = logits

    def read(self, places: Places, hidden: Array, outcomes: Outcomes) -> None:
        for span, own in places:
            if (sequence := span.sequence).prompt_scores is not None:
                scores = self._score(span, hidden[own.start : own.stop])
                outcomes[sequence] = outcomes.get(sequence, Outcome())._replace(
                    prompt_scores=scores
                )

    def _score(self, span: Span, hidden: Array) -> list[TokenScore]:
        request, first = span.sequence.request, span.sequence.scored
        if first is None:
            return []
        top, scores = request.params.prompt_logprobs or 0, list[TokenScore]()
        origin, last = span.start, min(span.end, len(request.prompt_token_ids) - 1)
        for start in range(first, last, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, last)
            targets = request.prompt_token_ids[start + 1 : end + 1]
            logits = self._logits(hidden[start - origin : end - origin])
            results = self._backend.score(logits, targets, [top] * len(targets))
            scores += (TokenScore(t, *result) for t, result in zip(targets, results, strict=True))
        return scores


class _Pooled:
    """A prompt's embedding, or a pair's score."""

    def __init__(self, backend: Backend, pooler: Pooler) -> None:
        self._pool = pooler.compile(backend)

    def read(self, places: Places, hidden: Array, outcomes: Outcomes) -> None:
        pooling = {
            span.sequence: hidden[own.start : own.stop]
            for span, own in places
            if own and not span.samples and span.sequence.request.pools
        }
        vectors = self._pool(list(pooling.values())) if pooling else ()
        for sequence, vector in zip(pooling, vectors, strict=True):
            outcomes[sequence] = Outcome(multimodal_output={"pooled": vector})


class _HiddenStates:
    """With each new token, the state that gave it."""

    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend = backend
        self._model = model

    def read(self, places: Places, hidden: Array, outcomes: Outcomes) -> None:
        for span, own in places:
            sequence = span.sequence
            if sequence.request.returns_hidden and span.samples:
                outcome, first = outcomes[sequence], own.stop - 1 - len(span.drafts)
                if count := len(outcome.token_ids):
                    states = to_numpy(self._normalise(None, hidden[first : first + count]))
                    outcomes[sequence] = outcome._replace(
                        multimodal_output={"hidden_states": states}
                    )

    @cached_property
    def _normalise(self) -> Pass:
        return compile_final_norm(self._model, self._backend)
