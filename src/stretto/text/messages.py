"""Checks OpenAI-shaped chat messages, and brings them to one form."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from stretto.errors import RequestError

# It has a `role` and a string `content`, and no value is None. `tool_calls`, if there, is not empty
# and each call's arguments are an object. It stays a dict because templates read any of its keys.
Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each is some template's name
_MAX_DEPTH = 100


def read_messages(messages: object) -> list[Message]:
    """Checks a request's `messages`, which it leaves unchanged."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _refuse("messages", "be a list of at least one message", messages)
    return [_read_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def map_strings(value: Any, change: Callable[[str], str], param: str, depth: int = 0) -> Any:
    """Copies JSON data, with `change` applied to every string and key.

    Anything else is refused, since a template could call its methods.
    """
    if isinstance(value, str):
        return change(str.__str__(value))
    if value is None or isinstance(value, int | float):
        return value
    if depth == _MAX_DEPTH:
        raise RequestError(f"{param} is nested over {_MAX_DEPTH} deep. Flatten it.", param=param)
    if isinstance(value, list | tuple):
        return [map_strings(item, change, param, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {
            change(str(key)): map_strings(item, change, param, depth + 1)
            for key, item in value.items()
        }
    raise RequestError(
        f"{param} must hold only JSON values, but holds a {type(value).__name__}.", param=param
    )


def _read_message(raw: object, where: str) -> Message:
    if not isinstance(raw, Mapping):
        raise _refuse(where, "be an object with a role and content", raw)
    message = {key: value for key, value in raw.items() if value is not None}
    if message.get("role") == "function":  # with `function_call`, OpenAI's older form of tools
        message["role"] = "tool"
    if message.get("role") not in _ROLES:
        raise _refuse(f"{where}.role", f"be one of {', '.join(_ROLES)}", message.get("role"))
    for key in ("name", "tool_call_id"):
        if not isinstance(message.get(key, ""), str):
            raise _refuse(f"{where}.{key}", "be a string", message[key])
    if "audio" in message:
        raise _refuse_media(where, "audio")

    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise _refuse(f"{where}.tool_calls", "be a list", calls)
    if "function_call" in message:
        calls = [*calls, {"function": message.pop("function_call")}]
    if calls:
        if message["role"] != "assistant":
            raise _refuse(f"{where}.role", "be assistant, since it has calls", message["role"])
        message["tool_calls"] = [
            _read_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)
        ]

    if message["role"] in ("assistant", "tool"):  # either may have had nothing to say
        message.setdefault("content", message.get("refusal", ""))
    message["content"] = _read_content(message.get("content"), f"{where}.content")
    if reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None):
        message = dict.fromkeys(_REASONING_KEYS, reasoning) | message
    return message


def _read_content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _refuse(where, "be a string or a list of parts", content)
    return "\n".join(_read_part(part, f"{where}[{i}]") for i, part in enumerate(content))


def _read_part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        raise _refuse(where, 'be a part such as {"type": "text", "text": "Hello"}', part)
    if kind not in _TEXT_KEYS:
        raise _refuse_media(where, kind)
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise _refuse(f"{where}.{_TEXT_KEYS[kind]}", "be a string", text)
    return text


def _read_call(call: object, where: str) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise _refuse(where, "be an object with a function", call)
    if not isinstance(name := function.get("name"), str):
        raise _refuse(f"{where}.function.name", "be a string", name)
    return {key: value for key, value in call.items() if value is not None} | {
        "type": "function",
        "function": {"name": name, "arguments": _read_arguments(function.get("arguments"))},
    }


def _read_arguments(arguments: object) -> Mapping[str, Any]:
    parsed = arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = arguments
    if parsed is None:
        return {}
    # A client replays a model's broken call on every later turn, so a refusal would end the chat.
    return parsed if isinstance(parsed, Mapping) else {"arguments": parsed}


def _refuse(where: str, rule: str, value: object) -> RequestError:
    return RequestError(f"{where} must {rule}, but is {value!r:.80}.", param="messages")


def _refuse_media(where: str, kind: str) -> RequestError:
    return RequestError(
        f"{where} holds {kind!r:.40} content, but only text is supported. Remove it.",
        param="messages",
    )
