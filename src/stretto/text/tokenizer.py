"""A model's tokenizer: text to token ids, and token ids to bytes and text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tokenizers

from stretto.errors import ModelError, RequestError
from stretto.loading.folder import read_text
from stretto.text.configured import configure, find_named_tokens, listed_tokens, read_config
from stretto.text.spelling import Spelling

MOST_PROMPT_CHARACTERS = 10_000_000  # beyond any context, and seconds of work to tokenise

# Only the library's batch calls release the GIL. They cost a hand-over to its thread pool, which
# is worth it from about a millisecond of work.
_LONG_TEXT_CHARS = 2000
# gpt-oss and Gemma 4 wait for a tool's result at these, which not every config lists as ends.
_CALL_ENDS = ("<|call|>", "<|tool_response>")


def well_formed(text: str) -> str:
    """Replaces each lone surrogate, which JSON can carry and UTF-8 cannot, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def check_prompt_size(characters: int, field: str) -> None:
    if characters > MOST_PROMPT_CHARACTERS:
        raise RequestError(
            f"The prompt has {characters} characters, and the limit is {MOST_PROMPT_CHARACTERS}. "
            f"Shorten the {field}.",
            field,
            code="context_length_exceeded",
        )


def starting_with(start: tuple[int, ...], ids: list[int]) -> list[int]:
    """Puts `start` before `ids`, unless it is there already."""
    return ids if tuple(ids[: len(start)]) == start else [*start, *ids]


@dataclass(frozen=True)
class Conventions:
    """What a model does with its tokens, beyond cutting a text into them."""

    before: tuple[int, ...] = ()  # a raw prompt
    after: tuple[int, ...] = ()
    before_chat: tuple[int, ...] = ()  # if its template did not write them
    end_token_ids: frozenset[int] = frozenset()
    silent_token_ids: frozenset[int] = frozenset()  # placeholders, which add nothing to a text
    control_token_ids: frozenset[int] = frozenset()  # a chat's own, though they are not special
    tidies_spaces: bool = False  # whether "tall ." in a new text becomes "tall."


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        conventions: Conventions,
    ) -> None:
        """Takes `backend` over. `named_tokens` maps names such as `eos_token` to their text."""
        backend.no_truncation()
        backend.no_padding()
        self.framer = backend.post_processor  # it also knows how two texts are joined
        backend.post_processor = None  # it would also trim the tokens' offsets
        self.backend = backend
        self.named_tokens = dict(named_tokens)
        self.conventions = conventions
        self.added_tokens: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self.special_token_ids = frozenset(i for i, t in self.added_tokens.items() if t.special)
        self._spelling = Spelling.of(backend.decoder)
        # Filled on use: a whole table would delay start-up.
        self._bytes = dict.fromkeys(conventions.silent_token_ids, b"")

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ModelError(
                f"{folder} has no tokenizer.json: write one with transformers' "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        source, config = read_text(path), read_config(folder)
        named_tokens = find_named_tokens(config)
        try:
            backend = tokenizers.Tokenizer.from_str(source)
            configure(backend, config)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(
                f"{path} or its config cannot be read ({error}): download the model again."
            ) from error
        return cls(backend, named_tokens, _conventions(backend, config, named_tokens))

    @property
    def end_token_ids(self) -> frozenset[int]:
        return self.conventions.end_token_ids

    @property
    def tidies_spaces(self) -> bool:
        return self.conventions.tidies_spaces

    @property
    def strips_first_space(self) -> bool:
        """Whether a space that starts a text is the tokenizer's own, as in SentencePiece."""
        return self._spelling.strips_first_space

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenises a raw prompt, in which control tokens are kept. BOS is never added twice."""
        text = well_formed(text)
        ids: list[int]
        try:
            if len(text) < _LONG_TEXT_CHARS:
                ids = self.backend.encode(text).ids
            else:
                ids = self.backend.encode_batch_fast([text])[0].ids
        except Exception as error:  # such as an unknown character, with no token to stand for it
            raise RequestError(
                f"The model's tokenizer cannot encode {text[:40]!r} ({error}). Change the text."
            ) from error
        if not add_special_tokens:
            return ids
        return [*starting_with(self.conventions.before, ids), *self.conventions.after]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Bytes that make no character become U+FFFD."""
        skipped = self.special_token_ids if skip_special_tokens else ()
        data = b"".join([self.token_bytes(i) for i in ids if i not in skipped])
        if self.strips_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. An id that has no token adds nothing."""
        data = self._bytes.get(token_id)
        if data is None:
            token = self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
            if token is None:
                return b""
            added = self.added_tokens.get(token_id)
            data = self._spelling.spell(added.content if added else token, added is not None)
            self._bytes[token_id] = data
        return data

    def token_text(self, token_id: int) -> str:
        """`token_bytes` as text, with U+FFFD for a part of a character."""
        return self.token_bytes(token_id).decode(errors="replace")

    def bad_word_ids(self, words: Iterable[str]) -> list[list[int]]:
        """The token sequences that write each word, at the start of a text and after a space."""
        sequences: dict[tuple[int, ...], None] = {}
        for word in words:
            bare = word.lstrip()
            for form in (bare, " " + bare) if bare else (word,):
                sequences[tuple(self.encode(form, add_special_tokens=False))] = None
        return [list(sequence) for sequence in sequences if sequence]


def _conventions(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], named_tokens: Mapping[str, str]
) -> Conventions:
    before, after = _framing(backend)
    ends = map(backend.token_to_id, filter(None, (named_tokens.get("eos_token"), *_CALL_ENDS)))
    controls = listed_tokens(config, "chat_control_tokens")
    added = backend.get_added_tokens_decoder() if controls else {}
    # Like transformers, never tidy BPE, whose tokens say exactly where the spaces are.
    is_bpe = isinstance(backend.model, tokenizers.models.BPE)
    return Conventions(
        before=tuple(before),
        after=tuple(after),
        end_token_ids=frozenset(end for end in ends if end is not None),
        control_token_ids=frozenset(i for i, token in added.items() if token.content in controls),
        tidies_spaces=bool(config.get("clean_up_tokenization_spaces")) and not is_bpe,
    )


def _framing(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    if backend.post_processor is None:
        return [], []
    # A one-word vocabulary has a token to frame, whatever the real one can encode.
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    probe.post_processor = backend.post_processor
    encoding = probe.encode("a")
    at = encoding.special_tokens_mask.index(0)
    return encoding.ids[:at], encoding.ids[at + 1 :]
