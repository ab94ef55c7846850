"""Tokenises only as much of each text as a model could read, since the rest costs memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tokenizers.normalizers import Lowercase

from stretto.errors import RequestError
from stretto.front.codec import Codec
from stretto.text.tokenizer import well_formed

# A cut changes the tokens of the word that it falls in, so this many more are made than are used.
_MARGIN_TOKENS = 256
_CHARACTERS_A_TOKEN = 8  # above the mean of any vocabulary
# The library takes up to some hundred bytes for each character.
_GROUP_CHARACTERS = 2**17
_SPARE_CHARACTERS = 2**18


class Beginning(NamedTuple):
    token_ids: list[int]
    is_whole: bool


class BeginningReader:
    """Gives a text's first `tokens` tokens and some more, or all that it has.

    A text of up to `whole_characters` is always read to its end.
    """

    def __init__(self, codec: Codec, field: str, tokens: int, whole_characters: int) -> None:
        self._tokenizer = codec.tokenizer
        self._lowers_case = codec.reading.lowers_case
        self._field = field
        self._enough = tokens + _MARGIN_TOKENS
        self._first_try = max(_CHARACTERS_A_TOKEN * self._enough, whole_characters)

    def read(self, texts: Iterable[str]) -> Iterator[Beginning]:
        for group in self._groups(texts):
            tokenised = self._tokenise([text[: self._first_try] for text in group])
            yield from map(self._read_on, group, tokenised)

    def _groups(self, texts: Iterable[str]) -> Iterator[list[str]]:
        group, size = list[str](), 0
        for text in texts:
            group.append(text)
            size += min(len(text), self._first_try)
            if size >= _GROUP_CHARACTERS:
                yield group
                group, size = [], 0
        yield group

    def _read_on(self, text: str, token_ids: list[int]) -> Beginning:
        length, most = self._first_try, 2 * self._first_try + _SPARE_CHARACTERS
        while length < len(text) and len(token_ids) < self._enough:
            if length == most:
                raise RequestError(
                    f"A text in {self._field} has {len(text)} characters, and its first {length} "
                    f"make only {len(token_ids)} tokens. Remove its padding, or shorten it.",
                    self._field,
                )
            length = min(2 * length, most)
            (token_ids,) = self._tokenise([text[:length]])
        return Beginning(token_ids, length >= len(text))

    def _tokenise(self, texts: list[str]) -> list[list[int]]:
        texts = list(map(well_formed, texts))
        if self._lowers_case:
            texts = list(map(Lowercase().normalize_str, texts))
        if len(texts) > 1:
            with suppress(Exception):  # one at a time, the error says which text is at fault
                return [each.ids for each in self._tokenizer.backend.encode_batch_fast(texts)]
        return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
