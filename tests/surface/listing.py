"""Lists the public surface as it is now.

Each thing has a set of words. `name` is a member, argument, flag, field or value that it offers,
and `name@0` an argument that may be given by position. `!name` is one that callers must supply.
"""

import dataclasses
import dis
import enum
import inspect
import tomllib
import typing
from importlib import import_module
from pathlib import Path

import typer.main

from stretto.cli.app import app
from stretto.cluster import arguments
from stretto.pipeline import spec as pipeline_spec
from stretto.sampling.registry import ENTRY_POINT_GROUP
from stretto.server.app import route_families
from stretto.server.description.spec import build_spec
from stretto.server.options import ServerOptions
from stretto.server.routes.openapi import OPERATIONS
from stretto.server.watch.load import CacheUse
from stretto.server.watch.metrics import Metrics, render

ROOT = Path(__file__).parents[2]
MODULES = ("stretto", "stretto.logits", "stretto.compat.vllm", "stretto.cluster")
_PROTOCOLS = {"__enter__", "__aenter__"}


def present():
    surface = {}
    for source in (_python, _commands, _routes, _files, _metrics):
        for thing, words in source():
            surface.setdefault(thing, set()).update(words)
    return surface


def _python():
    seen = set()
    for module in map(import_module, MODULES):
        yield module.__name__, module.__all__
        for name in module.__all__:
            value = getattr(module, name)
            if id(value) not in seen and getattr(value, "__module__", "").startswith("stretto"):
                seen.add(id(value))
                describe = describe_class if inspect.isclass(value) else describe_function
                yield from describe(f"{module.__name__}.{name}", value)


def describe_class(path, cls):
    if issubclass(cls, enum.Enum):
        yield path, [f"{each.name}={each.value}" for each in cls]
        return
    own = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    names = {name for base in own for name in vars(base) if name[0] != "_" or name in _PROTOCOLS}
    names |= set(getattr(cls, "__dataclass_fields__", ())) - {"_FIELD", "_multimodal_output"}
    names |= {name for base in own for name in _assigned_by(vars(base).get("__init__"))}
    bases = cls.__mro__[1:-2] if issubclass(cls, Exception) else ()
    yield path, [*names, *(f"is:{base.__name__}" for base in bases)]
    yield path, [f"!{name}" for name in getattr(cls, "__abstractmethods__", ())]
    if inspect.isfunction(cls.__init__):
        yield from describe_function(path, cls)
    for name in names - _PROTOCOLS:
        if inspect.isfunction(member := getattr(cls, name, None)) or inspect.ismethod(member):
            yield from describe_function(f"{path}.{name}", member)


def _assigned_by(method):
    """The public attributes that it sets."""
    steps = dis.get_instructions(method) if inspect.isfunction(method) else ()
    return {each.argval for each in steps if each.opname == "STORE_ATTR" and each.argval[0] != "_"}


def describe_function(path, function):
    words = ["is:awaited" if inspect.iscoroutinefunction(function) else "is:called"]
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(given):
        if each.kind is each.VAR_KEYWORD:
            words.append("**")
        elif not each.name.startswith("_"):
            words.append(each.name if each.kind is each.KEYWORD_ONLY else f"{each.name}@{position}")
            words += [f"!{each.name}"] * (each.default is each.empty)
            words += _choices(each.name, each.annotation)
    yield f"{path}()", words


def _choices(name, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return [f"{name}={value}" for value in typing.get_args(annotation)]
    return [word for inner in typing.get_args(annotation) for word in _choices(name, inner)]


def _commands():
    group = typer.main.get_command(app)
    yield "$ stretto", [*group.commands, *(flag for each in group.params for flag in each.opts)]
    for name, command in group.commands.items():
        declared = inspect.signature(command.callback).parameters
        positional = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            flags = [*each.opts, *each.secondary_opts]
            names = [f"@{positional.index(each)}"] if each in positional else flags
            values = _choices(names[0], declared[each.name].annotation)
            yield f"$ stretto {name}", [*names, *values, *[f"!{names[0]}"] * each.required]


def _routes():
    families = route_families(ServerOptions(lora_dir=ROOT))
    spec = build_spec(families, OPERATIONS)
    for route in (route for family in families for route in family.router.routes):
        for method in route.methods:
            words = []
            operation = spec["paths"].get(route.path_format, {}).get(method.lower(), {})
            for content in operation.get("requestBody", {}).get("content", {}).values():
                words += _fields(content["schema"], spec["components"]["schemas"], "")
                words += [f"!{name}" for name in content["schema"]["required"]]
            yield f"{method} {route.path_format}", words


def _fields(schema, components, path, within=()):
    if reference := schema.get("$ref"):
        if reference not in within:
            named = components[reference.rpartition("/")[2]]
            yield from _fields(named, components, path, (*within, reference))
        return
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for name, each in schema.get("properties", {}).items():
        yield (inner := f"{path}.{name}".lstrip("."))
        yield from _fields(each, components, inner, within)
    for each in (*schema.get("anyOf", ()), schema.get("items")):
        yield from _fields(each, components, path, within) if each else ()


def _files():
    yield "pipeline stage", pipeline_spec._STAGE_KEYS
    yield "pipeline params", pipeline_spec._PARAM_KEYS
    yield "pipeline edge", pipeline_spec._EDGE_KEYS
    yield "pipeline types", pipeline_spec.VALUE_TYPES
    yield "cluster args", [*arguments._LISTS, *arguments._SERVER]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield "extras", project["optional-dependencies"].keys() - {"dev"}
    yield "entry points", [ENTRY_POINT_GROUP]


def _metrics():
    cache = CacheUse(**{each.name: 0 for each in dataclasses.fields(CacheUse)})
    lines = render({"": Metrics().own([], [])}, cache, []).decode().splitlines()
    names = (line.split()[2] for line in lines if line.startswith("# TYPE"))
    yield "metrics", [name for name in names if name.startswith("stretto")]
