"""Turns a prompt into a request that the engine can trust, or refuses it."""

import dataclasses
import secrets
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from stretto.engine.request import AdapterSource, Request
from stretto.errors import RequestError
from stretto.front.adapters import AdapterChecker
from stretto.front.codec import Codec
from stretto.front.guidance import guide_answer
from stretto.front.open_request import OpenRequest
from stretto.front.prompts import ChatPrompt, RawPrompt
from stretto.front.record import ChoiceRecord, RequestRecord
from stretto.front.tasks import require_task
from stretto.front.transfer import read_transfer
from stretto.params import SamplingParams
from stretto.sampling.processor import LogitsProcessor
from stretto.stages.stage import StageInfo
from stretto.text.tokenizer import well_formed

_T = TypeVar("_T")

_SEED_BITS = 31  # exact in every JSON client, even one that reads integers as int32


def new_seed() -> int:
    return secrets.randbits(_SEED_BITS)


class Intake:
    """Any thread may call it."""

    def __init__(
        self,
        codec: Codec,
        info: StageInfo,
        processors: Sequence[type[LogitsProcessor]] = (),
        lora: Mapping[str, str] | None = None,
    ) -> None:
        self.codec = codec
        self.info = info
        self.adapters = AdapterChecker(info.adaptable, lora or {})
        self._processors = processors
        self._suppressed = [[t] for t in codec.defaults.suppressed_ids if 0 <= t < info.vocab_size]

    def open(
        self,
        client_id: str,
        prompt: RawPrompt | ChatPrompt,
        params: SamplingParams | None = None,
        priority: int = 0,
        adapter: AdapterSource | None = None,
    ) -> OpenRequest:
        """Raises `RequestError` if the request cannot be honoured."""
        arrived_at_s = time.monotonic()
        require_task(self.info, "generate")
        if params is None:
            params = SamplingParams()
        check_options(params, priority, prompt.cache_salt)
        params, exports, imports = read_transfer(params, self.info.system_fingerprint)
        encoded = self.codec.encode(prompt)
        field = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        album = encoded.album
        image_tokens = album.tokens if album else 0
        if image_tokens and not self.info.takes_images:
            self.codec.refuse_images(field)
        if not encoded.token_ids and isinstance(prompt, ChatPrompt):
            raise RequestError(
                "The chat template made no text of these messages. Check it, or give another "
                "with --chat-template.",
                field,
            )
        if not encoded.token_ids:
            raise RequestError(f"{field} is empty. Give at least one token to continue.", field)
        encoder_ids, prompt_ids = [], encoded.token_ids
        if self.info.decoder_start_id is not None:
            _check_encoder_input(prompt, params)
            encoder_ids, prompt_ids = encoded.token_ids, [self.info.decoder_start_id]
        self._check_vocabulary(field, encoded.token_ids)
        room = self._room(len(encoder_ids) + len(prompt_ids), image_tokens, params, field)
        self._check_vocabulary("logit_bias", params.logit_bias)
        self._check_vocabulary("allowed_token_ids", params.allowed_token_ids)
        self._check_vocabulary("stop_token_ids", params.stop_token_ids)
        params = self._resolve(params, room)
        bad_word_ids = self.codec.tokenizer.bad_word_ids(params.bad_words or []) + self._suppressed
        _check_a_token_is_left(params, bad_word_ids)
        self._ask_processors(params)
        layout, grammar = guide_answer(encoded.layout, params)
        media, axes = album.media(len(prompt_ids), prompt.cache_salt) if album else ([], None)
        request = Request(
            request_id=uuid.uuid4().hex,  # never the client's, which two requests may share
            prompt_token_ids=prompt_ids,
            params=params,
            priority=priority,
            bad_word_ids=bad_word_ids,
            cache_salt=prompt.cache_salt,
            adapter=adapter,
            encoder_token_ids=encoder_ids,
            media=media,
            axes=axes,
            grammar=grammar,
            exports=exports,
            imports=imports,
        )
        record = RequestRecord(
            request=request,
            client_id=client_id,
            prompt=encoded.text,
            continues_prompt=encoded.is_continued and not encoder_ids,
            arrived_at_s=arrived_at_s,
            choices=[ChoiceRecord() for _ in range(params.n)],
            layout=layout,
            fingerprint=self.info.system_fingerprint,
        )
        return OpenRequest(record, self.codec)

    def _room(
        self, input_tokens: int, image_tokens: int, params: SamplingParams, field: str
    ) -> int:
        """Returns how many tokens of the context are left for the answer."""
        room = self.info.max_model_len - input_tokens
        if room < (0 if params.max_tokens == 0 else 1):
            images = f' Its images take {image_tokens}: send fewer, or set their detail to "low".'
            raise RequestError(
                f"This model's maximum context length is {self.info.max_model_len} tokens, for "
                f"prompt and answer together, but the prompt has {input_tokens} tokens. "
                f"Shorten the {field}.{images if image_tokens else ''}",
                field,
                code="context_length_exceeded",
            )
        return room

    def _check_vocabulary(self, field: str, token_ids: Collection[int] | None) -> None:
        size = self.info.vocab_size
        for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token_id < size:
                raise RequestError(
                    f"{field} holds the token id {token_id}, which is outside this model's "
                    f"vocabulary. Use ids from 0 to {size - 1}.",
                    field,
                )

    def _resolve(self, params: SamplingParams, room: int) -> SamplingParams:
        defaults = self.codec.defaults
        stop_token_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            # Some configs name an end token that the model has no logit for.
            stop_token_ids |= {t for t in self.codec.end_token_ids if 0 <= t < self.info.vocab_size}
        return dataclasses.replace(
            params,
            temperature=_first(params.temperature, defaults.temperature, 1.0),
            top_k=_first(params.top_k, defaults.top_k, 0),
            top_p=_first(params.top_p, defaults.top_p, 1.0),
            min_p=_first(params.min_p, defaults.min_p, 0.0),
            repetition_penalty=_first(params.repetition_penalty, defaults.repetition_penalty, 1.0),
            seed=new_seed() if params.seed is None else params.seed,
            max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            min_tokens=min(params.min_tokens, room),
            stop_token_ids=sorted(stop_token_ids),
        )

    def _ask_processors(self, params: SamplingParams) -> None:
        for processor in self._processors:
            try:
                processor.validate_params(params)
            except RequestError:
                raise
            except Exception as error:  # whatever it trips over, only this request is at fault
                cause = str(error) if isinstance(error, ValueError) else repr(error)
                raise RequestError(
                    f"{processor.__name__} refused the request: {cause}", "extra_args"
                ) from error


def check_options(params: object, priority: object, cache_salt: object) -> None:
    if not isinstance(params, SamplingParams):
        raise RequestError(f"Expected a SamplingParams, but got {params!r:.80}.", "sampling_params")
    if type(priority) is not int or not -(2**63) <= priority < 2**63:
        raise RequestError(
            f"priority must be a whole number of at most 64 bits, but is {priority!r:.80}.",
            "priority",
        )
    if cache_salt is not None and not (
        isinstance(cache_salt, str) and well_formed(cache_salt) == cache_salt
    ):
        raise RequestError(f"cache_salt must be text, but is {cache_salt!r:.80}.", "cache_salt")


def _check_encoder_input(prompt: RawPrompt | ChatPrompt, params: SamplingParams) -> None:
    if params.prompt_logprobs is not None:
        raise RequestError(
            f"prompt_logprobs is {params.prompt_logprobs}, but an encoder-decoder model does not "
            "predict its prompt. Leave it out.",
            "prompt_logprobs",
        )
    if isinstance(prompt, ChatPrompt) and prompt.continue_final_message:
        raise RequestError(
            "continue_final_message is true, but an encoder-decoder model always begins a new "
            "text. Leave it out.",
            "continue_final_message",
        )


def _check_a_token_is_left(params: SamplingParams, bad_word_ids: list[list[int]]) -> None:
    banned = {word[0] for word in bad_word_ids if len(word) == 1}
    if params.min_tokens:
        banned.update(params.stop_token_ids or ())
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        raise RequestError(
            f"allowed_token_ids is {params.allowed_token_ids!r:.80}, but each of them is a bad "
            "word, one of the model's suppress_tokens, or a stop token that min_tokens forbids. "
            "Allow another token.",
            "allowed_token_ids",
        )


def _first(asked: _T | None, default: _T | None, neutral: _T) -> _T:
    if asked is not None:
        return asked
    return neutral if default is None else default
