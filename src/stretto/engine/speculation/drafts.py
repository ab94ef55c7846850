"""Adds drafts to a finished plan, and keeps those that its step accepted."""

from collections import abc
from itertools import takewhile
from typing import Protocol

from stretto.cache.cache import Cache
from stretto.engine.plan import Plan, Span
from stretto.engine.sequence import Sequence


class Guesser(Protocol):
    def guess(
        self, room: dict[Sequence, int], streams: int, spare_tokens: int
    ) -> dict[Sequence, list[int]]:
        """Drafts for some of these sequences, each within its room, and all within the spare."""

    def release(self, sequence: Sequence) -> None:
        """It has been paused, or has ended."""


class Drafts:
    """Without a guesser, it changes no plan."""

    def __init__(self, cache: Cache, guesser: Guesser | None) -> None:
        self.guesser = guesser
        self.draft_tokens = self.accepted_tokens = 0
        self._cache = cache

    def add_to(self, plan: Plan, spare_tokens: int) -> None:
        """Drafts get only the tokens and the memory that nothing else wants."""
        if self.guesser is None or spare_tokens <= 0:
            return
        room = {span.sequence: most for span in plan if (most := _room(span))}
        guesses = self.guesser.guess(room, len(plan), spare_tokens) if room else {}
        for index, span in enumerate(plan) if guesses else ():
            sequence = span.sequence
            drafts = _before_any_stop(sequence, guesses.get(sequence, []))
            if drafts and (fitting := self._cache.stretch(sequence.holding, len(drafts))):
                plan[index] = span._replace(end=span.end + fitting, drafts=drafts[:fitting])

    def keep_accepted(self, span: Span, token_ids: abc.Sequence[int]) -> int:
        """Returns the end of the span's positions that were computed from the right tokens."""
        if not span.drafts:
            return span.end
        sequence, accepted = span.sequence, len(token_ids) - 1
        for token_id in token_ids[:accepted]:
            sequence.append(token_id)  # no draft is a stop token, or the last that is allowed
        sequence.known += accepted
        self._cache.rewind(sequence.holding, span.end - len(span.drafts) + accepted)
        for totals in (self, sequence):
            totals.draft_tokens += len(span.drafts)
            totals.accepted_tokens += accepted
        return sequence.planned

    def release(self, sequence: Sequence) -> None:
        if self.guesser is not None:
            self.guesser.release(sequence)


def _room(span: Span) -> int:
    """Drafts follow a token that has landed, and never delay an answer's first."""
    sequence = span.sequence
    if span.samples and sequence.in_flight == 1 and sequence.row.output_token_ids:
        return 0 if sequence.has_slow_masks else sequence.final_length - span.end
    return 0


def _before_any_stop(sequence: Sequence, drafts: list[int]) -> tuple[int, ...]:
    return tuple(takewhile(lambda token_id: token_id not in sequence.stop_token_ids, drafts))
