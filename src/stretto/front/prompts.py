"""The forms that a prompt takes, before and after it is tokenised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NotRequired, TypedDict

from stretto.errors import RequestError


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str | None]


Prompt = str | TextPrompt | TokensPrompt
Message = Mapping[str, Any]


@dataclass(frozen=True)
class RawPrompt:
    """Text or token ids that the answer continues, with no template around them."""

    content: str | list[int]
    cache_salt: str | None = None
    add_special_tokens: bool = True


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation, and how the chat template is to render it."""

    messages: Sequence[Message]
    cache_salt: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # overrides `add_generation_prompt`
    chat_template_kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class EncodedPrompt:
    """What the model reads."""

    token_ids: list[int]
    text: str | None  # None if it came as ids
    is_continued: bool  # the answer joins this text, so its first token keeps a leading space


def read_prompt(prompt: object) -> RawPrompt:
    """Checks the shape of a prompt as users write it."""
    if isinstance(prompt, str):
        return RawPrompt(prompt)
    if not isinstance(prompt, Mapping):
        raise _wrong_shape(prompt)
    salt = prompt.get("cache_salt")
    keys = {key for key, value in prompt.items() if value is not None} - {"cache_salt"}
    if keys == {"prompt"} and isinstance(prompt["prompt"], str):
        return RawPrompt(prompt["prompt"], salt)
    if keys == {"prompt_token_ids"}:
        return RawPrompt(_read_token_ids(prompt["prompt_token_ids"]), salt)
    raise _wrong_shape(prompt)


def _read_token_ids(values: Any) -> list[int]:
    try:
        token_ids = list(values)
    except TypeError:
        token_ids = [None]
    if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, token_ids))):
        raise RequestError(
            f"prompt_token_ids must be a list of whole numbers, but is {values!r:.80}.", "prompt"
        )
    return list(map(int, token_ids))


def _wrong_shape(prompt: object) -> RequestError:
    return RequestError(
        'A prompt must be a string, {"prompt": text} or {"prompt_token_ids": ids}, with an '
        f'optional "cache_salt", but is {prompt!r:.120}.',
        "prompt",
    )
