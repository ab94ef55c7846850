"""Turns texts, and pairs of texts, into inputs that fit the model, or refuses them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tokenizers.normalizers import Lowercase

from stretto.errors import RequestError
from stretto.front.intake import Intake
from stretto.front.prompts import RawPrompt
from stretto.front.retrieval.frames import PairFrame, cut_keeping_end, share_room
from stretto.text.tokenizer import well_formed

TO_THE_LIMIT = -1  # as `truncate_prompt_tokens`
_TOKENISED_AT_ONCE = 128  # the library's record of a token is many times as large as its id


@dataclass(frozen=True, slots=True)
class Input:
    token_ids: list[int]
    token_types: Any = None  # an int32 column, for a pair
    cache_salt: str | None = None


def whole_number(name: str, value: object, least: int, most: int, why: str) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    raise RequestError(
        f"{name} must be a whole number from {least} to {most}, {why}, but is {value!r:.80}.", name
    )


class InputReader:
    """An input that is too long is refused, unless `truncate_prompt_tokens` says where to cut."""

    def __init__(self, intake: Intake, truncate_prompt_tokens: object) -> None:
        self._tokenizer = intake.codec.tokenizer
        self._lowers_case = intake.codec.reading.lowers_case
        self._info = intake.info
        self._truncate = truncate_prompt_tokens

    def texts(
        self, prompts: Sequence[RawPrompt], prefix: str, field: str, most_each: int | None = None
    ) -> list[Input]:
        """Reads `most_each` tokens of `prefix` and each text. Token ids are taken as they are."""
        conventions = self._tokenizer.conventions
        before, after = conventions.before, conventions.after
        length = self._cut_length(len(before) + len(after) + 1)
        texts = [prefix + p.content for p in prompts if isinstance(p.content, str)]
        tokenised, inputs = self._tokenise(texts), []
        for index, prompt in enumerate(prompts):
            if not isinstance(prompt.content, str):
                token_ids = prompt.content
            elif prompt.add_special_tokens:
                token_ids = [*before, *next(tokenised)[:most_each], *after]
            else:
                token_ids = next(tokenised)[:most_each]
            if length is not None:
                token_ids = cut_keeping_end(token_ids, after, length)
            self._check(token_ids, field, f"{field}[{index}]" if len(prompts) > 1 else field)
            inputs.append(Input(token_ids, None, prompt.cache_salt))
        return inputs

    def pairs(self, query: str, documents: Sequence[str], most_each: int | None) -> list[Input]:
        """`most_each` is the most tokens that are read of a document."""
        frame = PairFrame.of(self._tokenizer)
        length = self._cut_length(len(frame) + 2)
        (asked,), inputs = self._tokenise([query]), []
        for index, document in enumerate(self._tokenise(documents)):
            first, second = len(asked), min(len(document), most_each or len(document))
            if length is not None:
                first, second = share_room(first, second, length - len(frame))
            token_ids, types = frame.around(asked[:first], document[:second])
            self._check(token_ids, "documents", f"documents[{index}], with the query,")
            inputs.append(Input(token_ids, types))
        return inputs

    def _cut_length(self, least: int) -> int | None:
        if self._truncate is None:
            return None
        most = self._info.max_model_len
        length = most if self._truncate == TO_THE_LIMIT else self._truncate
        why = f"or {TO_THE_LIMIT} for as many as this model takes"
        return whole_number("truncate_prompt_tokens", length, least, most, why)

    def _tokenise(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), _TOKENISED_AT_ONCE):
            group = [well_formed(text) for text in texts[start : start + _TOKENISED_AT_ONCE]]
            if self._lowers_case:
                group = list(map(Lowercase().normalize_str, group))
            yield from self._tokenise_group(group)

    def _tokenise_group(self, texts: list[str]) -> list[list[int]]:
        if len(texts) > 1:
            with suppress(Exception):  # one at a time, the error says which text is at fault
                return [each.ids for each in self._tokenizer.backend.encode_batch_fast(texts)]
        return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def _check(self, token_ids: list[int], field: str, name: str) -> None:
        size, most = self._info.vocab_size, self._info.max_model_len
        if not token_ids:
            raise RequestError(f"{name} is empty. Give at least one token.", field)
        if len(token_ids) > most:
            raise RequestError(
                f"This model's maximum context length is {most} tokens, but {name} has "
                f"{len(token_ids)} tokens. Shorten it, or set truncate_prompt_tokens to "
                f"{TO_THE_LIMIT} to have it cut.",
                field,
                code="context_length_exceeded",
            )
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < size:
                raise RequestError(
                    f"{name} holds the token id {token_id!r:.80}, which is outside this model's "
                    f"vocabulary. Use ids from 0 to {size - 1}.",
                    field,
                )
