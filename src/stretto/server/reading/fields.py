"""Reads the body of a request, and the fields that all routes for generating text share."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, cast

import msgspec
import msgspec.inspect
from starlette.requests import Request

from stretto.errors import RequestError
from stretto.front.transfer import KEY
from stretto.params import RequestOutputKind, SamplingParams
from stretto.server.generation.response_format import read_response_format
from stretto.server.limits import check_sizes
from stretto.server.reading.body import receive_json

Fields = dict[str, Any]
Contents = str | list[str | int | list[int]]  # a text, its token ids, or a list of either
_T = TypeVar("_T")
_S = TypeVar("_S", bound=msgspec.Struct)

# These go to `SamplingParams` as they come, and it checks them. The rest differ on the wire.
PLAIN_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "extra_args",
    "logit_bias",
    "logprobs",
    "output_kind",
}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class GenerationBody(msgspec.Struct, frozen=True, kw_only=True):
    """The shared fields, other than those of `PLAIN_PARAMS`."""

    model: str | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[str, float] = {}
    extra_args: dict[str, Any] = {}
    vllm_xargs: dict[str, Any] = {}
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None


async def receive_fields(request: Request) -> Fields:
    """A JSON object. A field that is `null` is left out, as if it had not been sent."""
    parsed = await receive_json(request)
    if not isinstance(parsed, dict):
        raise RequestError(f"The request's body must be a JSON object, but is {parsed!r:.80}.")
    return without_nulls(parsed)


def split_contents(name: str, sent: Contents) -> list[str | list[int]]:
    """Each text or list of token ids that the field `name` holds."""
    items = [sent] if isinstance(sent, str) else sent
    token_ids = [item for item in items if isinstance(item, int)]
    contents = [item for item in items if not isinstance(item, int)]
    if token_ids and contents:
        raise RequestError(
            f"{name} mixes token ids with whole {name}s: {items!r:.80}. Send one or the other.",
            name,
        )
    return [token_ids] if token_ids else contents


def without_nulls(value: _T) -> _T:
    """Drops the `null` members of an object. Any other value is returned as it is."""
    if not isinstance(value, dict):
        return value
    return cast(_T, {name: member for name, member in value.items() if member is not None})


def read_body(fields: Fields, shape: type[_S]) -> _S:
    """Checks the types of the fields that `shape` names, and ignores the others."""
    check_sizes(fields)
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        found = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        name = found[found.lastindex or 0] if found else "The body"
        cause, _, place = str(error).partition(" - at ")
        if cause.startswith("Invalid enum value"):
            known = _choices(msgspec.inspect.type_info(shape), re.findall(r"\.(\w+)", place))
            cause = f"Use one of: {', '.join(map(str, known))}" if known else cause
        if name not in fields:
            raise RequestError(f"{name} is required, but was not sent.", name) from error
        raise RequestError(f"{name} cannot be {fields[name]!r:.80}. {cause}.", name) from error


def _choices(kind: msgspec.inspect.Type, path: list[str]) -> list[object]:
    """The values that the member at `path` may have."""
    match kind:
        case msgspec.inspect.LiteralType():
            return list(kind.values)
        case msgspec.inspect.UnionType():
            return [value for each in kind.types for value in _choices(each, path)]
        case msgspec.inspect.ListType():
            return _choices(kind.item_type, path)
        case msgspec.inspect.StructType() if path:
            members = (field.type for field in kind.fields if field.encode_name == path[0])
            return [value for each in members for value in _choices(each, path[1:])]
    return []


def read_params(fields: Fields, body: GenerationBody, **overrides: Any) -> SamplingParams:
    """`overrides` are the values that the route has read from its own dialect's fields."""
    if body.stream and "prompt_logprobs" in fields:
        raise RequestError(
            "prompt_logprobs cannot be streamed. Leave it out, or set stream to false.",
            "prompt_logprobs",
        )
    if KEY in body.vllm_xargs | body.extra_args:
        raise RequestError(f"extra_args cannot hold {KEY} over HTTP. Leave it out.", "extra_args")
    values = {name: fields[name] for name in PLAIN_PARAMS & fields.keys()} | overrides
    if body.max_completion_tokens is not None:
        values["max_tokens"] = body.max_completion_tokens
    params = SamplingParams(
        **values,
        logit_bias=_read_biases(body.logit_bias),
        extra_args=(body.vllm_xargs | body.extra_args) or None,
        output_kind=RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY,
    )
    if (format := read_response_format(fields.get("response_format"))) is None:
        return params
    if params.structured_outputs is not None:
        raise RequestError(
            "response_format and structured_outputs are both set. Leave one out.", "response_format"
        )
    return dataclasses.replace(params, structured_outputs=format)


def _read_biases(biases: Mapping[str, float]) -> dict[int, float]:
    try:
        return {int(token_id): bias for token_id, bias in biases.items()}
    except ValueError as error:
        raise RequestError(
            f"logit_bias must have token ids as its keys, but is {biases!r:.80}.", "logit_bias"
        ) from error
