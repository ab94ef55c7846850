"""Checks a request's OpenAI-shaped `tools`, and which of them its answer may call."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stretto.errors import RequestError, refusal

logger = logging.getLogger("stretto")

MOST_TOOLS = 512
_MOST_LOGGED = 8  # hosted tools of one request, which could otherwise flood the log

# A name ends at a quote or a bracket, and is written into JSON as it is.
_NAME = re.compile(r'(?! )[^"\\\[]{1,256}(?<! )')
_EXAMPLE = '{"type": "function", "function": {"name": "search", "parameters": {...}}}'


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    is_custom: bool = False  # it takes one text, which the model writes as the argument `input`

    @property
    def schema_title(self) -> str:
        """As errors name it."""
        return f"The schema of {self.name!r} in tools"

    def definition(self) -> dict[str, Any]:
        """As chat templates take it."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}


@dataclass(frozen=True)
class ToolChoice:
    allowed: tuple[Tool, ...]
    is_required: bool
    is_parallel: bool


def read_tools(tools: object) -> list[Tool]:
    hosted: list[str] = []
    read = list(_read_list([] if tools is None else tools, "tools", hosted))
    for kind in hosted[:_MOST_LOGGED]:
        logger.warning("The hosted tool %.80r is left out: no tool is run here.", kind)
    if len(read) > MOST_TOOLS:
        raise RequestError(
            f"tools has {len(read)} tools, and the limit is {MOST_TOOLS}. Send fewer.", "tools"
        )
    names: set[str] = set()
    for tool in read:
        if tool.name in names:
            raise RequestError(f"tools has two tools named {tool.name!r}. Rename one.", "tools")
        names.add(tool.name)
    return read


def read_choice(tools: list[Tool], choice: object, parallel: object) -> ToolChoice | None:
    """`None` if the answer may call nothing."""
    if not isinstance(parallel, bool | None):
        raise refusal("parallel_tool_calls", "be true or false", parallel)
    is_parallel = parallel is not False
    match choice:
        case "none":
            return None
        case None | "auto" | "required":
            allowed, is_required = tools, choice == "required"
        case (
            {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*named]}}
            | {"mode": "auto" | "required" as mode, "tools": [*named]}  # the Responses API's form
        ):
            allowed, is_required = [_find(tools, each) for each in named], mode == "required"
        case _:
            allowed, is_required, is_parallel = [_find(tools, choice)], True, False
    if is_required and not allowed:
        raise RequestError(
            "tool_choice requires a call, but there is no tool to call. Give one in tools.",
            "tool_choice",
        )
    return ToolChoice(tuple(allowed), is_required, is_parallel) if allowed else None


def _find(tools: list[Tool], named: object) -> Tool:
    match named:
        case {"function": {"name": name}} | {"custom": {"name": name}} | {"name": name}:
            if found := next((tool for tool in tools if tool.name == name), None):
                return found
            raise RequestError(
                f"tool_choice names {name!r:.80}, which is not in tools. Name one of "
                f"{[tool.name for tool in tools]!r:.200}.",
                "tool_choice",
            )
    rule = 'be none, auto, required or like {"type": "function", "function": {"name": "search"}}'
    raise refusal("tool_choice", rule, named)


def _read_list(tools: object, where: str, hosted: list[str], prefix: str = "") -> Iterator[Tool]:
    """Adds to `hosted` the type of each tool that it leaves out."""
    if not isinstance(tools, list | tuple) or not all(isinstance(t, Mapping) for t in tools):
        raise refusal(where, "be a list of objects", tools)
    for index, tool in enumerate(tools):
        kind, place = tool.get("type") or "function", f"{where}[{index}]"
        if not isinstance(kind, str):
            raise refusal(f"{place}.type", "be a string", kind)
        if kind != "function" and "function" in tool and tool["function"]:
            raise refusal(f"{place}.type", 'be "function", since it has one', kind)
        if kind not in ("function", "custom", "namespace"):
            hosted.append(kind)
            continue
        fields = tool.get(kind) or tool  # the Responses API has no inner object
        name = _read_name(fields, place)
        if kind != "namespace":
            yield _read_tool(prefix + name, fields, kind == "custom", place)
        elif prefix:
            raise refusal(f"{place}.type", "be function or custom, inside a namespace", kind)
        else:
            yield from _read_list(fields.get("tools"), f"{place}.tools", hosted, f"{name}.")


def _read_name(fields: object, where: str) -> str:
    if not isinstance(fields, Mapping) or not isinstance(name := fields.get("name"), str):
        raise refusal(where, f"have a name, as in {_EXAMPLE}", fields)
    if not (_NAME.fullmatch(name) and name.isprintable()):
        rule = 'have a name of 1 to 256 printable characters, with no ", \\, [ or outer space'
        raise refusal(where, rule, name)
    return name


def _read_tool(name: str, fields: Mapping[str, Any], is_custom: bool, where: str) -> Tool:
    if not isinstance(description := fields.get("description") or "", str):
        raise refusal(where, "have text as its description", description)
    if is_custom:
        text = _input_schema(fields.get("format"), where)
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(name, description, schema, is_custom)
    given = fields.get("parameters") or fields.get("input_schema")  # as Anthropic has it
    schema = given or {"type": "object", "properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise refusal(where, 'have a JSON schema of "type": "object" as its parameters', schema)
    return Tool(name, description, dict(schema))


def _input_schema(format: object, where: str) -> dict[str, str]:
    if isinstance(format, Mapping) and format.get("type") == "grammar":
        format = format.get("grammar") or format
    match format:
        case None | {"type": "text"}:
            return {"type": "string"}
        case {"syntax": "regex", "definition": str(pattern)}:
            return {"type": "string", "pattern": f"^(?:{pattern})$"}
        case {"syntax": "lark", "definition": str(grammar)}:
            # No grammar can be enforced through a JSON string's escapes, so the model is told it.
            return {"type": "string", "description": f"Text in this Lark grammar:\n{grammar}"}
    raise refusal(
        where, "have a format of text, or a grammar whose syntax is regex or lark", format
    )
