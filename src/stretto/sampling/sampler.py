"""Picks each row's next token, applying everything that the request asked for in a fixed order."""

import hashlib
import struct
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from stretto.backends.backend import NO_TOKEN, Array, Backend
from stretto.errors import ConfigError
from stretto.params import GREEDY_BELOW
from stretto.sampling.batch import PersistentBatch, Row
from stretto.sampling.builtin import BUILTIN_PROCESSORS, Penalties
from stretto.sampling.constraints import constrain, is_constrained
from stretto.sampling.guard import GuardedProcessor
from stretto.sampling.processor import LogitsProcessor, LogitsProcessors, ProcessorConfig
from stretto.sampling.timestamps import TimestampRules

_NO_TOKEN_LEFT = (
    "No token can be chosen: the logits hold NaN, or allowed_token_ids, bad_words, min_tokens "
    "and the logits processors rule out every token between them."
)


class Picks(NamedTuple):
    token_ids: list[int]  # by row; meaningless for a row that failed
    scores: dict[int, tuple[float, int, list[int], list[float]]]  # for rows that want logprobs
    errors: dict[int, str]


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) from a counter, so that no state has to survive a pause."""
    counter = struct.pack("<QQQ", seed % 2**64, choice, position)
    return (int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest()) >> 11) / 2**53


class Sampler:
    """Each step calls `arrange`, and then `sample` if any row is left."""

    def __init__(
        self, backend: Backend, config: ProcessorConfig, custom: Iterable[type[LogitsProcessor]]
    ) -> None:
        self._backend = backend
        self._vocab_size = config.vocab_size
        self._batch = PersistentBatch()
        self._failures: dict[Row, str] = {}
        arguments = (config, backend.device, False)
        self._processors = LogitsProcessors(
            [
                *(cls(*arguments) for cls in BUILTIN_PROCESSORS),
                *(self._guard(cls, arguments) for cls in custom),
                Penalties(*arguments),
            ]
        )
        # The rows that need each optional part, found only when the batch changes.
        self._timed: list[tuple[int, TimestampRules]] = []
        self._scored: list[int] = []
        self._constrained: list[int] = []
        self._random: list[int] = []

    def arrange(self, members: list[Row]) -> list[Row]:
        """Returns the rows in the order that `sample` needs their logits."""
        self._failures.clear()
        update = self._batch.arrange(members)
        for processor in self._processors.all:
            processor.update_state(update)
        if update is not None:
            rows = list(enumerate(self._batch.rows))
            self._timed = [(i, row.timestamps) for i, row in rows if row.timestamps]
            self._scored = [i for i, row in rows if row.params.logprobs is not None]
            self._constrained = [i for i, row in rows if is_constrained(row)]
            self._random = [i for i, row in rows if (row.params.temperature or 0) >= GREEDY_BELOW]
        return self._batch.rows

    def sample(self, logits: Array) -> Picks:
        rows = self._batch.rows
        # Before the logprobs, since Whisper's thresholds are for what its rules leave.
        for index, rules in self._timed:
            rules.apply(rows[index].output_token_ids, logits[index])
        raw = logits[self._scored] if self._scored else None
        for index in self._constrained:
            constrain(rows[index], logits[index])
        for processor in self._processors.non_argmax_invariant:
            logits = processor.apply(logits)
        token_ids = self._backend.argmax(logits)
        errors = self._errors(range(len(rows)), token_ids)
        if self._random:
            for index, token_id in zip(self._random, self._draw(logits), strict=True):
                token_ids[index] = token_id
            # A greedy row has its token already, whatever a later processor made of it.
            errors = self._errors(self._random, token_ids) | errors
        if raw is None:
            return Picks(token_ids, {}, errors)
        scores = self._backend.score(
            raw,
            [max(token_ids[index], 0) for index in self._scored],
            [rows[index].params.logprobs or 0 for index in self._scored],
        )
        return Picks(token_ids, dict(zip(self._scored, scores, strict=True)), errors)

    def _draw(self, logits: Array) -> list[int]:
        top_k, top_p, uniforms = [], [], []
        for index in self._random:
            row = self._batch.rows[index]
            params = row.params
            if params.temperature != 1:
                logits[index] /= params.temperature
            top_k.append(min(max(params.top_k or 0, 0), self._vocab_size))
            top_p.append(1.0 if params.top_p is None else params.top_p)
            uniforms.append(uniform(params.seed or 0, row.choice, len(row.output_token_ids)))
        for processor in self._processors.argmax_invariant:
            logits = processor.apply(logits)
        return self._backend.draw(logits, self._random, top_k, top_p, uniforms)

    def _errors(self, indices: Iterable[int], token_ids: list[int]) -> dict[int, str]:
        if not self._failures and NO_TOKEN not in token_ids:
            return {}
        rows = self._batch.rows
        return {
            index: self._failures.get(rows[index], _NO_TOKEN_LEFT)
            for index in indices
            if rows[index] in self._failures or token_ids[index] == NO_TOKEN
        }

    def _guard(self, cls: type[LogitsProcessor], arguments: tuple[Any, ...]) -> LogitsProcessor:
        try:
            return GuardedProcessor(partial(cls, *arguments), self._batch, self._failures)
        except Exception as error:
            raise ConfigError(
                f"The logits processor {cls.__name__} cannot be built as "
                f"cls(config, device, is_pin_memory): {type(error).__name__}: {error}"
            ) from error
