"""Writes the OpenAPI 3.1 description of the routes, from the types that check their bodies."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, get_type_hints

import msgspec
from starlette.routing import Route

from stretto.version import __version__

JSON = "application/json"
EVENTS = "text/event-stream"
FORM = "multipart/form-data"
TEXT = "text/plain"

Schema = dict[str, Any]
Bounds = Mapping[str, tuple[type, float, float, bool]]  # type, lowest, highest, may be None

_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@dataclass(frozen=True)
class Operation:
    """What a route's own declaration does not say, since it reads its body by itself."""

    summary: str
    shapes: tuple[type, ...] = ()  # the body has the fields of all; a later one prevails
    example: Mapping[str, Any] | None = None
    takes: str = JSON
    gives: tuple[str, ...] = (JSON,)


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Error(msgspec.Struct):
    """Anthropic's routes give no `param` or `code`, and add `type` and `request_id`."""

    error: ErrorDetail


def shape_of(
    params: type, names: Collection[str], bounds: Bounds | None = None, title: str = ""
) -> type:
    """The fields of a dataclass that a route hands to it unread.

    Two shapes of one dataclass need different titles.
    """
    hints = get_type_hints(params)
    for name, (kind, low, high, is_optional) in (bounds or {}).items():
        limits = msgspec.Meta(extra_json_schema={"minimum": low, "maximum": high})
        number: Any = Annotated[kind, limits]
        hints[name] = number | None if is_optional else number
    fields = [
        (each.name, hints[each.name], None if each.default is dataclasses.MISSING else each.default)
        for each in dataclasses.fields(params)
        if each.name in names
    ]
    return msgspec.defstruct(title or params.__name__, fields)


def part_of(body: type[msgspec.Struct], names: Collection[str]) -> type:
    """The fields of another route's body that a route reads too. None is required."""
    fields = (each for each in msgspec.structs.fields(body) if each.name in names)
    return msgspec.defstruct(f"{body.__name__}Part", [(f.name, f.type, f.default) for f in fields])


def build_spec(families: Iterable[ModuleType], operations: Mapping[str, Operation]) -> Schema:
    """`families` are modules with a `router`, and `operations` are by path."""
    shapes = [Error, *{shape: None for each in operations.values() for shape in each.shapes}]
    refs, components = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    names = {shape: ref["$ref"].rpartition("/")[2] for shape, ref in zip(shapes, refs, strict=True)}
    # A body's shapes are merged in place, so nothing refers to them.
    parts = {shape: components.pop(names[shape]) for shape in shapes[1:]}
    paths: dict[str, Schema] = {}
    for family in families:
        for route in family.router.routes:
            path = route.path_format
            operation = operations.get(path) or Operation(route.name, gives=("*/*",))
            described = _describe(route, operation, parts, refs[0])
            described["tags"] = [family.__name__.rpartition(".")[2]]
            if getattr(family, "IS_PUBLIC", False):
                described["security"] = []
            for method in sorted(route.methods):
                paths.setdefault(path, {})[method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Stretto",
            "version": __version__,
            "description": "In a request's body, null counts as absent, and unknown fields are "
            "ignored. A key is needed only if the server has one.",
        },
        "paths": paths,
        "security": [{}, *({name: []} for name in _SCHEMES)],
        "components": {"schemas": components, "securitySchemes": _SCHEMES},
    }


def _describe(
    route: Route, operation: Operation, parts: Mapping[type, Schema], error: Schema
) -> Schema:
    described: Schema = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {
            "200": {"description": "Done.", "content": {kind: {} for kind in operation.gives}},
            "default": {"description": "Refused, or failed.", "content": {JSON: {"schema": error}}},
        },
    }
    if operation.shapes:
        schema = _merge([parts[shape] for shape in operation.shapes])
        content = {"schema": schema, "example": operation.example}
        described["requestBody"] = {"required": True, "content": {operation.takes: content}}
        if "request_id" in schema["properties"]:
            header = {"name": "X-Request-Id", "in": "header", "schema": {"type": "string"}}
            described["parameters"].append(header)
    return described


def _merge(objects: list[Schema]) -> Schema:
    return {
        "type": "object",
        "properties": {name: one for each in objects for name, one in each["properties"].items()},
        "required": sorted({name for each in objects for name in each.get("required", ())}),
    }
