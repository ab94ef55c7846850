"""The built-in logits processors. Each does nothing for a row that has not asked for it."""

import math
from collections import Counter
from dataclasses import dataclass, field

from stretto.backends.arrays import floats, indices, library
from stretto.backends.backend import Array
from stretto.params import SamplingParams
from stretto.sampling.processor import RowStateProcessor


class MinP(RowStateProcessor[float]):
    """Drops the tokens that are less than `min_p` times as likely as the likeliest."""

    def is_argmax_invariant(self) -> bool:
        return True

    def new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> float | None:
        return math.log(params.min_p) if params.min_p else None

    def apply(self, logits: Array) -> Array:
        for index, log_min_p in self.states.items():
            row = logits[index]
            row[row < row.max() + log_min_p] = -math.inf
        return logits


class LogitBias(RowStateProcessor[dict[int, float]]):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> dict[int, float] | None:
        return params.logit_bias

    def apply(self, logits: Array) -> Array:
        for index, biases in self.states.items():
            logits[index, list(biases)] += floats(list(biases.values()), logits)
        return logits


class MinTokens(RowStateProcessor[tuple[SamplingParams, list[int]]]):
    """Forbids the stop tokens until the output has `min_tokens`."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> tuple[SamplingParams, list[int]] | None:
        return (params, output_ids) if params.min_tokens and params.stop_token_ids else None

    def apply(self, logits: Array) -> Array:
        for index, (params, output_ids) in self.states.items():
            if len(output_ids) < params.min_tokens:
                logits[index, params.stop_token_ids] = -math.inf
        return logits


@dataclass
class _History:
    params: SamplingParams
    output_ids: list[int]
    seen: set[int]  # in the prompt or the output
    counts: Counter[int] = field(default_factory=Counter)  # in the output
    counted: int = 0

    def catch_up(self) -> None:
        new = self.output_ids[self.counted :]
        self.seen.update(new)
        self.counts.update(new)
        self.counted += len(new)


class Penalties(RowStateProcessor[_History]):
    """Repetition looks at the prompt and the output; frequency and presence at the output alone."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> _History | None:
        repetition = params.repetition_penalty not in (None, 1)
        if repetition or params.frequency_penalty or params.presence_penalty:
            return _History(params, output_ids, set(prompt_ids))
        return None

    def apply(self, logits: Array) -> Array:
        for index, history in self.states.items():
            history.catch_up()
            params, row = history.params, logits[index]
            if (penalty := params.repetition_penalty) not in (None, 1):
                ids = indices(list(history.seen), row)
                values = row[ids]
                row[ids] = library(row).where(values > 0, values / penalty, values * penalty)
            if params.frequency_penalty or params.presence_penalty:
                counts = floats(list(history.counts.values()), row)
                ids = indices(list(history.counts), row)
                row[ids] -= counts * params.frequency_penalty + params.presence_penalty
        return logits


BUILTIN_PROCESSORS = (MinTokens, LogitBias, MinP)
