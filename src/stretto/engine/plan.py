"""What the scheduler asks of one step, and what the runner answers."""

from typing import NamedTuple

from stretto.engine.request import TokenScore
from stretto.engine.sequence import Sequence


class Span(NamedTuple):
    """Consecutive positions of one sequence. The token at the last may still be in flight."""

    sequence: Sequence
    start: int
    end: int
    samples: bool


class Outcome(NamedTuple):
    token_id: int | None = None
    score: TokenScore | None = None
    prompt_scores: list[TokenScore] | None = None  # new ones, in order
    error: str | None = None


Plan = list[Span]
Outcomes = dict[Sequence, Outcome]  # a span that has nothing to report is left out
