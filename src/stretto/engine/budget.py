"""The token budget of a step, which follows measured step time."""

import math
from collections.abc import Iterable

_TARGET_S = 0.12  # for a step with streams in it: half of a stall that people notice
_LEAST_TOKENS = 16  # smaller chunks are bound by reading the weights, and save no time
_EFFICIENT_TOKENS = 64  # a large model is worth a longer wait for chunks of this weight

# A step's weight is its tokens, plus its attention counted in tokens. These two are a small
# model's, in which attention weighs most.
_PAIR = 1 / 1000  # a token attends to a position
_READ = 1 / 300  # a sequence reads a position's keys and values


class TokenBudget:
    """How much of a step's time is attention's depends on the model, and is not known here.

    So a step must fit the last one's speed twice over: in tokens, as if attention cost nothing,
    and in weight, as if it cost the most. That holds whether the next prompt is deeper or not.
    """

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self._tokens_in_target = self._weight_in_target = 0.0

    def tokens(self, streams: list[int], depth: int) -> int:
        """For a step of the streams at these positions, and of prompts that start up to `depth`.

        With no stream to keep waiting, a prompt gets the largest chunks.
        """
        if not streams:
            return self.most_tokens
        taken = len(streams) + sum(streams) * (_PAIR + _READ) + depth * _READ
        fitting = min(
            self._tokens_in_target - len(streams),
            _tokens_weighing(max(self._weight_in_target - taken, 0), depth),
        )
        least = max(_LEAST_TOKENS, _EFFICIENT_TOKENS / (1 + depth * _PAIR))
        return min(self.most_tokens, len(streams) + int(max(fitting, least)))

    def observe(self, chunks: Iterable[tuple[int, int]], seconds: float, encoded: int = 0) -> None:
        """Takes the first position and the tokens of each span, and the encoder's work."""
        tokens, attention = encoded, 0.0
        for start, count in chunks:
            tokens += count
            attention += count * (start + count / 2) * _PAIR + (start + count) * _READ
        if tokens >= _LEAST_TOKENS and seconds > 0:
            self._tokens_in_target = tokens * _TARGET_S / seconds
            self._weight_in_target = (tokens + attention) * _TARGET_S / seconds


def _tokens_weighing(weight: float, depth: int) -> float:
    """Solves `tokens * first + tokens**2 * _PAIR / 2 == weight`."""
    first = 1 + _READ + depth * _PAIR
    return (math.sqrt(first**2 + 2 * _PAIR * weight) - first) / _PAIR
