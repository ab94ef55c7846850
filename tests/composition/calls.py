"""What a user asks of each kind of model, as the front's own requests, and ways to run those."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from stretto import SamplingParams
from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource, Request
from stretto.front.intake import Intake
from stretto.front.local_engine import LocalEngine
from stretto.front.open_request import OpenRequest
from stretto.front.prompts import ChatPrompt, RawPrompt
from stretto.front.record import RequestRecord
from stretto.front.retrieval.jobs import Embedding, Scoring
from stretto.front.retrieval.requests import Opener
from stretto.front.rounds import Rounds
from stretto.front.speech.options import SpeechOptions
from stretto.front.speech.reader import Reader
from stretto.front.speech.transcriber import Transcriber
from stretto.media.log_mel import RATE
from stretto.media.recording import Recording
from tests.support.images import message, noise

OPTIONS = {"device": "cpu", "threads": 1, "cache_memory": "16MiB"}
PREFIX = "Everyone begins with these words, which are longer than any window. "
ENDINGS = ["Why?", "The second has more to say than the first.", "And 3 more: go on!"]


@dataclass(frozen=True)
class Call:
    """Calls of different numbers begin alike, and differ in their ends, lengths and seeds."""

    number: int
    adapter: AdapterSource | None = None
    fields: dict = field(default_factory=dict)  # of `SamplingParams`, or of `SpeechOptions`
    # By default its own, so that it finds nothing in any cache.
    salt: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return PREFIX + ENDINGS[self.number]


CALLS = [Call(number) for number in range(len(ENDINGS))]
Asker = Callable[[Intake, Call], Rounds]


def complete(intake: Intake, call: Call) -> Rounds:
    yield _generate(intake, call, RawPrompt(call.text, call.salt))


def chat(intake: Intake, call: Call) -> Rounds:
    yield _generate(intake, call, ChatPrompt([message(noise(40, 30), call.text)], call.salt))


def _generate(intake: Intake, call: Call, prompt) -> list[OpenRequest]:
    usual = {"temperature": 0.8 * call.number, "seed": call.number, "logprobs": 5}
    usual |= {"max_tokens": 40, "ignore_eos": True}
    return [intake.open("id", prompt, SamplingParams(**usual | call.fields), 0, call.adapter)]


def transcribe(intake: Intake, call: Call) -> Rounds:
    """A set temperature spares the fallback, which a random model would go all through."""
    samples = np.random.default_rng(call.number).uniform(-0.5, 0.5, RATE - 3000 * call.number)
    usual = {"prompt": call.text, "temperature": 0.6, "seed": call.number, "cache_salt": call.salt}
    reader = Reader(intake, SpeechOptions(**usual | call.fields), call.adapter)
    transcriber = Transcriber(reader, Recording((samples, RATE), "audio"))
    yield from transcriber.rounds()
    return transcriber.result()


def embed(intake: Intake, call: Call) -> Rounds:
    prompts = [RawPrompt(call.text + ending, call.salt) for ending in ENDINGS]
    return _pool(intake, call, Embedding(intake, prompts, "prompts").inputs)


def score(intake: Intake, call: Call) -> Rounds:
    return _pool(intake, call, Scoring(intake, call.text, ENDINGS, cache_salt=call.salt).inputs)


def _pool(intake: Intake, call: Call, inputs) -> Rounds:
    opener = Opener(intake.codec, call.adapter)
    yield [opener.open("id", each) for each in inputs]


def _unchanged(request: Request) -> Request:
    return request


class Work:
    """One call under way. Two are equal if a client could not tell their answers apart."""

    def __init__(self, rounds: Rounds, change: Callable[[Request], Request]) -> None:
        self.requests: list[OpenRequest] = []
        self.result = None  # what the rounds return, if that is more than their records
        self.rounds = self._follow(rounds, change)

    def __eq__(self, other) -> bool:
        return (self.answers, self.result) == (other.answers, other.result)

    def __repr__(self) -> str:
        return f"Work({self.answers})"

    @property
    def records(self) -> list[RequestRecord]:
        return [request.record for request in self.requests]

    @property
    def answers(self) -> list[tuple]:
        assert self.records
        assert not any(record.error or not record.finished for record in self.records)
        return [
            (
                [(c.token_ids, c.scores, c.text, c.finish_reason) for c in record.choices],
                record.prompt_scores,
                {name: array.tobytes() for name, array in record.multimodal_output.items()},
            )
            for record in self.records
        ]

    @property
    def open_ids(self) -> list[str]:
        return [record.request.request_id for record in self.records if not record.finished]

    @property
    def is_mid_answer(self) -> bool:
        return any(record.choices[0].token_ids and not record.finished for record in self.records)

    def total(self, metric: str) -> int:
        return sum(getattr(record.metrics(), metric) for record in self.records)

    def _follow(self, rounds: Rounds, change) -> Rounds:
        def to_the_end():
            self.result = yield from rounds

        for requests in to_the_end():
            for request in requests:
                request.record.request = change(request.record.request)
                self.requests.append(request)
            yield requests


class Bench:
    """One model, in this process."""

    def __init__(self, folder: Path, ask: Asker) -> None:
        self.folder, self._ask = folder, ask

    @cached_property
    def expected(self) -> list[Work]:
        return self.alone(CALLS)

    def engine(self, **options) -> LocalEngine:
        return LocalEngine.load(EngineConfig(str(self.folder), **OPTIONS | options))

    def begin(self, engine, calls=CALLS, change=_unchanged) -> list[Work]:
        return [Work(self._ask(engine.intake, call), change) for call in calls]

    def run(self, engine: LocalEngine, calls=CALLS, change=_unchanged) -> list[Work]:
        """Side by side, as `LLM` runs a batch."""
        works = self.begin(engine, calls, change)
        for _ in engine.follow([work.rounds for work in works]):
            pass
        return works

    def alone(self, calls, **options) -> list[Work]:
        engine = self.engine(enable_prefix_caching=False, max_num_seqs=1, **options)
        return [self.run(engine, [call])[0] for call in calls]

    def together(self, calls=CALLS, **options) -> list[Work]:
        """Fails unless one step serves them all."""
        engine, steps = self.engine(max_num_batched_tokens=2048, **options), []
        if "structured_outputs" in calls[0].fields:  # or the rest might end while that compiles
            self.run(engine, [replace(calls[0], salt="earlier")])
        land = engine.stage.land
        engine.stage.land = lambda: steps.append(land()) or steps[-1]
        works = self.run(engine, calls)
        owners = {r.request.request_id: n for n, work in enumerate(works) for r in work.records}
        served = ({owners[update.request_id] for update in step.updates} for step in steps)
        assert max(map(len, served)) == len(calls)
        return works


def with_extra_args(request: Request, extra_args: dict) -> Request:
    return replace(request, params=replace(request.params, extra_args=extra_args))
