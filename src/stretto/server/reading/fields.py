"""Reads the fields of a request's body, and checks their types."""

import re
from typing import Any, TypeVar, cast

import msgspec
import msgspec.inspect
from starlette.requests import Request

from stretto.errors import RequestError
from stretto.server.limits import check_sizes
from stretto.server.reading.body import receive_json

Fields = dict[str, Any]
Contents = str | list[str | int | list[int]]  # a text, its token ids, or a list of either
_T = TypeVar("_T")
_S = TypeVar("_S", bound=msgspec.Struct)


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
