"""How one request wants its tokens chosen, and with which adapter, under vLLM's names."""

import enum
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from stretto.errors import RequestError, refusal

GREEDY_BELOW = 1e-5  # a lower temperature is greedy
MAX_CHOICES = 128
MAX_LOGPROBS = 100


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # only what is new
    FINAL_ONLY = 2  # one output, at the end


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT LoRA folder. Its content says which adapter it is: the name and id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise refusal("lora_path", "be the path of a folder", self.lora_path)


if TYPE_CHECKING:
    _Schema: TypeAlias = str | Mapping[str, Any] | type | None
    _Structure: TypeAlias = "StructuredOutputsParams | Mapping[str, Any] | type | None"
else:  # the worker decodes by annotation, and a class cannot be one of a union's members there
    _Schema = _Structure = Any


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the answer's text is held to. Exactly one field is given."""

    _FIELD: ClassVar[str] = "structured_outputs"  # what errors call it

    json: _Schema = None  # a JSON schema, its text, or a Pydantic class; kept as text
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool = False

    def __post_init__(self) -> None:
        names = [each.name for each in fields(self)]
        unset = dict.fromkeys(names) | {"json_object": False}
        given = [name for name in names if getattr(self, name) not in (None, unset[name])]
        if len(given) != 1:
            raise refusal(self._FIELD, f"set exactly one of {', '.join(names)}", given)
        (name,) = given
        where, value = f"{self._FIELD}.{name}", getattr(self, name)
        if name == "json":
            object.__setattr__(self, name, _schema_text(self._FIELD, value))
        elif name == "choice":
            object.__setattr__(self, name, value := _items(where, value))
            if not value or not all(map(_is_text, value)):
                raise refusal(where, "be a list of at least one string", value)
        elif name == "json_object":
            if value is not True:
                raise refusal(where, "be true or false", value)
        elif not _is_text(value):
            raise refusal(where, "be a string", value)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A field left as `None` comes from the model's generation config, or has no effect.

    The engine, and so every logits processor, sees a resolved copy: `temperature`, `top_k`,
    `top_p`, `min_p`, `repetition_penalty`, `seed` and `max_tokens` are set, and `stop_token_ids`
    also holds the model's end tokens unless `ignore_eos` is true.
    """

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = field(default_factory=list)
    stop_token_ids: list[int] | None = field(default_factory=list)
    min_tokens: int = 0
    max_tokens: int | None = None
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = field(default_factory=list)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    extra_args: dict[str, Any] | None = None
    structured_outputs: _Structure = None  # also its fields as a dict, or a Pydantic class
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        # Values become plain Python ones and containers are copied, so that a request can cross
        # to another process and cannot change under the engine.
        for name, (kind, low, high, optional) in SAMPLING_NUMBERS.items():
            value = getattr(self, name)
            if value is not None or not optional:
                self._set(name, as_number(name, value, kind, low, high))
        for name in ("stop", "bad_words"):
            self._set(name, _texts(name, getattr(self, name)))
        self._set("stop_token_ids", _token_ids("stop_token_ids", self.stop_token_ids))
        if self.allowed_token_ids is not None:
            self._set("allowed_token_ids", _token_ids("allowed_token_ids", self.allowed_token_ids))
            if not self.allowed_token_ids:
                raise refusal("allowed_token_ids", "hold at least one id", [])
        self._set("logit_bias", _biases(self.logit_bias))
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            if not isinstance(getattr(self, name), bool):
                raise refusal(name, "be true or false", getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise refusal("output_kind", "be a RequestOutputKind", self.output_kind)
        if not isinstance(self.extra_args, dict | None):
            raise refusal("extra_args", "be a dict", self.extra_args)
        self._set("extra_args", self.extra_args and dict(self.extra_args))
        self._set("structured_outputs", as_structure(self.structured_outputs))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refusal(
                "min_tokens", f"not exceed max_tokens ({self.max_tokens})", self.min_tokens
            )

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


_INT64_MAX = 2**63 - 1
# name: (type, lowest, highest, may be None). The bounds on floats keep every logit finite.
SAMPLING_NUMBERS: dict[str, tuple[type, float, float, bool]] = {
    "n": (int, 1, MAX_CHOICES, False),
    "temperature": (float, 0, 1e6, True),
    "top_k": (int, -1, _INT64_MAX, True),
    "top_p": (float, 0, 1, True),
    "min_p": (float, 0, 1, True),
    "presence_penalty": (float, -2, 2, False),
    "frequency_penalty": (float, -2, 2, False),
    "repetition_penalty": (float, 1e-6, 1e6, True),
    "seed": (int, -(2**63), 2**64 - 1, True),
    "min_tokens": (int, 0, _INT64_MAX, False),
    "max_tokens": (int, 0, _INT64_MAX, True),
    "logprobs": (int, 0, MAX_LOGPROBS, True),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS, True),
    "thinking_token_budget": (int, 0, _INT64_MAX, True),
}


def as_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # JSON has one kind of number
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
        raise refusal(name, "be a whole number" if kind is int else "be a number", value)
    number: Any = value
    if not low <= number <= high:
        if high == _INT64_MAX and number < low:
            raise refusal(name, f"be at least {low}", value)
        raise refusal(name, f"be between {low} and {high}", value)
    return kind(value)


def _items(name: str, values: Any) -> list[Any]:
    if values is None:
        return []
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise refusal(name, "be a list", values)
    return list(values)


def _texts(name: str, values: Any) -> list[str]:
    texts = [values] if isinstance(values, str) else _items(name, values)
    if not all(isinstance(text, str) for text in texts):
        raise refusal(name, "be a string or a list of strings", values)
    return [text for text in texts if text]


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def as_structure(given: Any) -> StructuredOutputsParams | None:
    """Any form of `structured_outputs`, in one type."""
    if given is None or isinstance(given, StructuredOutputsParams):
        return given
    if hasattr(given, "model_json_schema"):
        return StructuredOutputsParams(json=given)
    names = [each.name for each in fields(StructuredOutputsParams)]
    if isinstance(given, Mapping):
        asked = {key: value for key, value in given.items() if value not in (None, False)}
        if not (unknown := [key for key in asked if key not in names]):
            return StructuredOutputsParams(**asked) if asked else None
        if len(unknown) < len(asked):
            raise refusal(StructuredOutputsParams._FIELD, f"not have {unknown[0]!r:.80}", given)
    rule = f'have one of the keys {", ".join(names)}, as in {{"json": schema}}'
    raise refusal(StructuredOutputsParams._FIELD, rule, given)


def _schema_text(name: str, given: Any) -> str:
    try:
        schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is {schema!r:.80}")
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"The schema in {name} is not a JSON object ({error!s:.200}). Correct it.", name
        ) from error


def _token_ids(name: str, values: Any) -> list[int]:
    return [as_number(name, value, int, 0, _INT64_MAX) for value in _items(name, values)]


def _biases(biases: Any) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise refusal("logit_bias", "map token ids to numbers", biases)
    token_ids = _token_ids("logit_bias", list(biases))
    return dict(zip(token_ids, map(_bias, biases.values()), strict=True)) or None


def _bias(value: Any) -> float:
    """As in vLLM and OpenAI's API, it is held to ±100. NaN stays NaN, and is refused."""
    is_number = isinstance(value, Real)
    held = min(max(value, -100), 100) if is_number else value
    return float(as_number("logit_bias", held, float, -100, 100))
