"""Writes what a chat's answer holds as OpenAI's message, or as a chunk's delta."""

from typing import Any

from stretto.outputs import ToolCall

_ARGUMENTS = {"function": "arguments", "custom": "input"}


def reasoning_fields(reasoning: str) -> dict[str, Any]:
    return {"reasoning": reasoning} if reasoning else {}


def whole_call(call: ToolCall) -> dict[str, Any]:
    inner = {"name": call.name, _ARGUMENTS[call.type]: call.arguments}
    return {"id": call.id, "type": call.type, call.type: inner}


def call_delta(call: ToolCall, is_first: bool) -> dict[str, Any]:
    """Clients join the strings of a call's deltas, so only the first has its id and name."""
    if is_first:
        return {"index": call.index} | whole_call(call)
    return {"index": call.index, call.type: {_ARGUMENTS[call.type]: call.arguments}}
