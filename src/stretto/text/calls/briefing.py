"""Tells a model of its tools in a system message, when its template has no variable for them."""

from collections.abc import Mapping, Sequence
from typing import Any

from stretto.text.calls.notation import as_json
from stretto.text.messages import Message

_BRIEFING = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come between <tool_response> and </tool_response>."""
_BEFORE_LIST = "You are a helpful assistant with some tools."  # as its model card has it


def with_briefing(chat: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    lines = "\n".join(map(as_json, tools))
    briefing, (first, *rest) = _BRIEFING.format(tools=lines), chat
    if rest and first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{briefing}"}, *rest]
    return [{"role": "system", "content": briefing}, *chat]


def with_tool_list(chat: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Phi-4-mini's template takes the functions as JSON, in a field of the system message."""
    functions = as_json([tool.get("function", tool) for tool in tools])
    if chat[0]["role"] not in ("system", "developer"):
        chat = [{"role": "system", "content": _BEFORE_LIST}, *chat]
    return [chat[0] | {"role": "system", "tools": functions}, *chat[1:]]


def as_response(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"
