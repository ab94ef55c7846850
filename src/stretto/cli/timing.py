"""Times a loaded model on random prompts, for `stretto bench`."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stretto.errors import ConfigError, EngineError
from stretto.front.local_engine import LocalEngine
from stretto.front.open_request import OpenRequest
from stretto.front.prompts import RawPrompt
from stretto.params import SamplingParams

_ROUNDS = 3
_STREAM_PROMPT_TOKENS = 16

_Make = Callable[[int, int], OpenRequest]  # from the lengths of the prompt and of the answer


class Mark(NamedTuple):
    at_s: float
    tokens: int
    steps: int
    compute_s: float


@dataclass(frozen=True)
class Interval:
    start: Mark
    end: Mark

    @property
    def seconds(self) -> float:
        return self.end.at_s - self.start.at_s

    @property
    def steps(self) -> int:
        return self.end.steps - self.start.steps

    @property
    def compute_s(self) -> float:
        return self.end.compute_s - self.start.compute_s

    @property
    def tok_s(self) -> float:
        return (self.end.tokens - self.start.tokens) / self.seconds


class Speeds(NamedTuple):
    """Each is the median of several rounds, since a machine's speed drifts."""

    prompt: Interval
    single: Interval
    batch: Interval


def measure_speeds(
    engine: LocalEngine, adapter: str | None, input_len: int, output_len: int, batch_size: int
) -> Speeds:
    if "generate" not in (tasks := engine.stage.info.tasks):
        raise ConfigError(
            f"stretto bench times the generation of text, and this model can only "
            f"{' and '.join(tasks)}. Name a language model."
        )
    start_tokens = 0 if engine.stage.info.decoder_start_id is None else 1
    needed = start_tokens + max(input_len + 1, _STREAM_PROMPT_TOKENS + output_len)
    if needed > (context := engine.stage.info.max_model_len):
        raise ConfigError(
            f"The benchmark needs a context of {needed} tokens, but the model's is {context}. "
            "Lower --input-len or --output-len."
        )
    make = partial(_random_request, engine, adapter)
    _time_prompt(engine, make, input_len)  # the first pass also pays for touching fresh memory
    prompts, singles, batches = [], [], []
    for _ in range(_ROUNDS):
        prompts.append(_time_prompt(engine, make, input_len))
        singles.append(_time_streams(engine, make, 1, output_len))
        batches.append(_time_streams(engine, make, batch_size, output_len))
    return Speeds(_median(prompts), _median(singles), _median(batches))


def _median(rounds: list[Interval]) -> Interval:
    return sorted(rounds, key=lambda interval: interval.tok_s)[len(rounds) // 2]


def _time_prompt(engine: LocalEngine, make: _Make, length: int) -> Interval:
    requests = [make(length, 1)]
    start = _mark(engine, requests)
    engine.run(requests)
    return Interval(start, _mark(engine, requests)._replace(tokens=length))


def _time_streams(engine: LocalEngine, make: _Make, count: int, length: int) -> Interval:
    """Starts when the last prompt has been read."""
    requests = [make(_STREAM_PROMPT_TOKENS, length) for _ in range(count)]
    start = None
    for _ in engine.steps(requests):
        if start is None and all(request.record.choices[0].token_ids for request in requests):
            start = _mark(engine, requests)
    assert start is not None
    return Interval(start, _mark(engine, requests))


def _random_request(
    engine: LocalEngine, adapter: str | None, input_len: int, output_len: int
) -> OpenRequest:
    # Random, so that no part of it is in the prefix cache.
    prompt = RawPrompt(random.choices(range(engine.stage.info.vocab_size), k=input_len))
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
    return engine.intake.open("bench", prompt, params, adapter=engine.intake.adapters.find(adapter))


def _mark(engine: LocalEngine, requests: list[OpenRequest]) -> Mark:
    for request in requests:
        if request.record.error is not None:
            raise EngineError(request.record.error)
    stats = engine.stage.stats()
    tokens = sum(len(request.record.choices[0].token_ids) for request in requests)
    return Mark(time.perf_counter(), tokens, stats.steps, stats.compute_s)
