"""Has the model read one window of sound, at rising temperatures until the text can be trusted."""

import math
import uuid
import zlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import TypeVar

from stretto.engine.request import AdapterSource, Request
from stretto.errors import RequestError
from stretto.front.intake import Intake
from stretto.front.internal import GREEDY, open_internal
from stretto.front.open_request import OpenRequest
from stretto.front.record import RequestRecord
from stretto.front.speech.dialect import Dialect
from stretto.front.speech.options import SpeechOptions
from stretto.front.speech.structure import transcript_grammar
from stretto.media.log_mel import Samples, log_mel
from stretto.models.encoder import EncoderInput
from stretto.models.whisper import FRAMES_PER_POSITION
from stretto.params import SamplingParams

_T = TypeVar("_T")
Asking = Generator[list[OpenRequest], None, _T]  # it goes on once those requests have ended

# These are Whisper's own.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION = 2.4
_LEAST_LOGPROB = -1.0
_NO_SPEECH = 0.6
# For room noise it makes up a few words, such as "Thank you.", that can just pass those. Real words
# as few as that get a far lower chance of no speech.
_FEW_TOKENS = 10
_FEW_LEAST_LOGPROB = -0.6
_FEW_NO_SPEECH = 0.4

_LEAST_CONTEXT = 128


@dataclass(frozen=True)
class Reading:
    """One try at a window."""

    token_ids: list[int]  # without the end token
    is_cut_short: bool  # by the limit on tokens
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def repeats(self) -> bool:
        return self.compression_ratio > _MOST_COMPRESSION

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _LEAST_LOGPROB

    @property
    def is_made_up(self) -> bool:
        if len(self.token_ids) <= _FEW_TOKENS:
            return self.avg_logprob < _FEW_LEAST_LOGPROB and self.no_speech_prob > _FEW_NO_SPEECH
        return self.is_unsure and self.no_speech_prob > _NO_SPEECH


class Reader:
    """One call's options, checked against the model. It serves any number of recordings."""

    def __init__(
        self, intake: Intake, options: SpeechOptions, adapter: AdapterSource | None = None
    ) -> None:
        self.dialect = dialect = Dialect.load(intake)
        self.language = dialect.language(options.language)
        if options.task == "translate" and not dialect.task_ids:
            raise RequestError(
                "This model knows only English, and cannot translate. Use a multilingual one.",
                "model",
            )
        self._context_length = context = intake.info.max_model_len
        if context < _LEAST_CONTEXT:
            raise RequestError(
                f"A context of {context} tokens cannot hold a transcript. Raise --max-model-len "
                f"to at least {_LEAST_CONTEXT}.",
                code="context_length_exceeded",
            )
        self._context = dialect.context(options.prompt, context // 2)
        asked = options.structured_outputs
        self.grammar = transcript_grammar(asked) if asked else None
        self._codec, self._options, self._adapter = intake.codec, options, adapter

    def read(self, samples: Samples, start: int, language: str | None) -> Asking[Reading | None]:
        """Returns `None` if the window holds no speech. `start` makes its draws its own.

        Its requests all find the encoder's work in the cache, after the first.
        """
        dialect, options = self.dialect, self._options
        frames = dialect.positions * FRAMES_PER_POSITION
        window = EncoderInput.of(log_mel(samples, frames, dialect.mels), dialect.positions)
        language = language or (yield from self._detect_language(window))
        prompt = self._context + dialect.opening(language, options.task)
        prompt += [dialect.no_timestamps_id] if self.grammar else []
        params = replace(GREEDY, max_tokens=0, prompt_logprobs=0)
        probe = self._request(window, [dialect.start_id, dialect.no_speech_id], params)
        readings: list[Reading] = []
        # A grammar may force words that the model is unsure of, which no other try would mend.
        is_one_try = options.temperature or self.grammar
        for temperature in (options.temperature,) if is_one_try else _TEMPERATURES:
            seed = int(options.seed or 0) + start + len(readings)
            attempt = self._attempt(window, prompt, temperature, seed % 2**64)
            yield from _ask([attempt] if readings else [attempt, probe])
            reading = self._judge(attempt.record, probe.record, language)
            if reading.is_made_up:
                return None
            if not (reading.repeats or reading.is_unsure):
                return reading
            readings.append(reading)
        return max(readings, key=lambda each: (not each.repeats, each.avg_logprob))

    def _detect_language(self, window: EncoderInput) -> Asking[str]:
        codes = {token_id: code for code, token_id in self.dialect.language_ids.items()}
        params = replace(GREEDY, max_tokens=1, allowed_token_ids=list(codes))
        request = self._request(window, [self.dialect.start_id], params)
        yield from _ask([request])
        return codes[request.record.choices[0].token_ids[0]]

    def _attempt(
        self, window: EncoderInput, prompt: list[int], temperature: float, seed: int
    ) -> OpenRequest:
        params = replace(
            GREEDY,
            temperature=temperature,
            seed=seed,
            max_tokens=min(self._context_length // 2, self._context_length - len(prompt)),
            stop_token_ids=[self.dialect.rules.end_id],
            logprobs=0,
        )
        return self._request(window, prompt, params, writes=True)

    def _judge(self, attempt: RequestRecord, probe: RequestRecord, language: str) -> Reading:
        (choice,) = attempt.choices
        token_ids = [t for t in choice.token_ids if t != self.dialect.rules.end_id]
        text = self.dialect.text(token_ids).strip().encode()
        assert probe.prompt_scores is not None
        return Reading(
            token_ids,
            choice.finish_reason == "length",
            language,
            attempt.request.params.temperature or 0.0,
            sum(score.logprob for score in choice.scores) / len(choice.scores),
            len(text) / len(zlib.compress(text)),
            math.exp(probe.prompt_scores[0].logprob),
        )

    def _request(
        self, window: EncoderInput, prompt: list[int], params: SamplingParams, writes: bool = False
    ) -> OpenRequest:
        request = Request(
            uuid.uuid4().hex,
            prompt,
            params,
            priority=self._options.priority,
            cache_salt=self._options.cache_salt,
            adapter=self._adapter,
            media=[window],
            timestamps=self.dialect.rules if writes and not self.grammar else None,
            grammar=self.grammar if writes else None,
        )
        return open_internal(request, self._codec)


def _ask(requests: list[OpenRequest]) -> Asking[None]:
    yield requests
    for request in requests:
        if error := request.record.exception():
            raise error
