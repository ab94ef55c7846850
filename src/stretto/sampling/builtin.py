"""The built-in logits processors. Each does nothing for a row that has not asked for it."""

import math
from array import array

import numpy as np

from stretto.backends.arrays import floats, forbid, indices, library
from stretto.backends.backend import Array
from stretto.params import SamplingParams
from stretto.sampling.processor import RowStateProcessor


class MinP(RowStateProcessor[float]):
    """Drops the tokens that are less than `min_p` times as likely as the likeliest."""

    def is_argmax_invariant(self) -> bool:
        return True

    def _new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> float | None:
        return math.log(params.min_p) if params.min_p else None

    def apply(self, logits: Array) -> Array:
        if self._states:
            module, places = library(logits), indices(list(self._states), logits)
            rows = logits[places]
            least = module.amax(rows, 1) + floats(list(self._states.values()), logits)
            rows[rows < least[:, None]] = -math.inf
            logits[places] = rows
        return logits


class LogitBias(RowStateProcessor[dict[int, float]]):
    def is_argmax_invariant(self) -> bool:
        return False

    def _new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> dict[int, float] | None:
        return params.logit_bias

    def apply(self, logits: Array) -> Array:
        for index, biases in self._states.items():
            logits[index][indices(list(biases), logits)] += floats(list(biases.values()), logits)
        return logits


class MinTokens(RowStateProcessor[tuple[SamplingParams, list[int]]]):
    """Forbids the stop tokens until the output has `min_tokens`."""

    def is_argmax_invariant(self) -> bool:
        return False

    def _new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> tuple[SamplingParams, list[int]] | None:
        return (params, output_ids) if params.min_tokens and params.stop_token_ids else None

    def apply(self, logits: Array) -> Array:
        for index, (params, output_ids) in self._states.items():
            if len(output_ids) < params.min_tokens:
                forbid(logits[index], params.stop_token_ids or [])
        return logits


class _History:
    """Each token that a row has seen, once, and how often its output has that."""

    def __init__(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> None:
        self.params = params
        self._places = {token_id: place for place, token_id in enumerate(dict.fromkeys(prompt_ids))}
        self.token_ids = array("q", self._places)
        self.counts = array("f", [0]) * len(self._places)
        self._output_ids = output_ids
        self._counted = 0

    def catch_up(self) -> None:
        for token_id in self._output_ids[self._counted :]:
            if (place := self._places.setdefault(token_id, len(self.counts))) == len(self.counts):
                self.token_ids.append(token_id)
                self.counts.append(0)
            self.counts[place] += 1
            self._counted += 1


class Penalties(RowStateProcessor[_History]):
    """Repetition looks at the prompt and the output; frequency and presence at the output alone."""

    def is_argmax_invariant(self) -> bool:
        return False

    def _new_state(
        self, params: SamplingParams, prompt_ids: list[int], output_ids: list[int]
    ) -> _History | None:
        repetition = params.repetition_penalty not in (None, 1)
        if repetition or params.frequency_penalty or params.presence_penalty:
            return _History(params, prompt_ids if repetition else [], output_ids)
        return None

    def apply(self, logits: Array) -> Array:
        """All rows at once, since a GPU pays for each call."""
        if not (histories := list(self._states.values())):
            return logits
        for history in histories:
            history.catch_up()
        lengths = [len(history.counts) for history in histories]
        settings = [
            (p.repetition_penalty or 1, p.frequency_penalty, p.presence_penalty)
            for p in (history.params for history in histories)
        ]
        repetition, frequency, presence = np.array(settings, np.float32).repeat(lengths, 0).T
        counts = np.concatenate([history.counts for history in histories])
        rows = indices(np.repeat(list(self._states), lengths), logits)
        columns = indices(np.concatenate([history.token_ids for history in histories]), logits)
        factors, costs = floats([repetition, counts * frequency + (counts > 0) * presence], logits)
        values = logits[rows, columns]
        values = library(logits).where(values > 0, values / factors, values * factors)
        logits[rows, columns] = values - costs
        return logits


BUILTIN_PROCESSORS = (MinTokens, LogitBias, MinP)
