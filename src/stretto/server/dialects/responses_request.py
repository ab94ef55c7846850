"""Reads a request of OpenAI's Responses API as a chat."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from stretto.errors import RequestError
from stretto.server.dialects.conversation import (
    Conversation,
    Part,
    each,
    image_part,
    refuse,
    text_part,
)
from stretto.server.dialects.seal import unseal
from stretto.server.dialects.translation import CHAT_ONLY, SharedBody, Translation
from stretto.server.generation.chat_body import ReasoningEffort
from stretto.server.reading.fields import Fields
from stretto.server.reading.unsupported import Refusals, refuse_listed, unsupported

_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_STATELESS = "nothing is stored here, so send the whole conversation in input"
_NOT_SCORED = "only /v1/chat/completions gives logprobs"
_UNSUPPORTED: Refusals = {
    **CHAT_ONLY,
    "previous_response_id": (_STATELESS, ("",)),
    "conversation": (_STATELESS, ("",)),
    "prompt": ("no prompts are stored here, so send instructions and input", ({},)),
    "background": ("nothing is stored here to be fetched later", (False,)),
    "context_management": ("a conversation is never compacted here", ([],)),
    "moderation": ("there is no moderation model", ({},)),
    "prompt_cache_options.prewarm": ("max_output_tokens=0 fills the cache", (False,)),
    "reasoning.mode": ("thinking is set by reasoning.effort alone", ("standard",)),
    "image.context_compression": ("an image's size is set by its detail", ("auto", "disabled")),
    "top_logprobs": (_NOT_SCORED, (0,)),
}
_LOGPROBS = "message.output_text.logprobs"
_ITEMS = (
    "be a message with a role and content, reasoning, a function_call or custom_tool_call with "
    "its call_id and name, or the output of one with its call_id"
)


class Reasoning(msgspec.Struct, frozen=True):
    effort: ReasoningEffort | None = None


class TextOptions(msgspec.Struct, frozen=True):
    format: dict[str, Any] | None = None


class ResponsesBody(SharedBody, frozen=True, kw_only=True):
    input: str | list[dict[str, Any]] = msgspec.field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, str] = msgspec.field(default_factory=dict)


def translate(fields: Fields, body: ResponsesBody) -> Translation:
    refuse_listed(fields, _UNSUPPORTED)
    if _LOGPROBS in body.include:
        raise unsupported("include", _LOGPROBS, _NOT_SCORED)
    conversation, tools = Conversation(), list(body.tools)
    if body.instructions:
        conversation.say("system", [text_part(body.instructions)])
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for item, where in each(items, "input"):
        if item.get("type") == "additional_tools":
            tools += [tool for tool, _ in each(item.get("tools"), f"{where}.tools")]
        else:
            _add_item(conversation, item, where)
    if not (messages := conversation.messages()):
        raise refuse("input", "be a string or a list of at least one message", body.input)
    chat = body.chat_fields(
        messages=messages,
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        tools=tools,
        tool_choice=_read_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_read_format(body.text.format),
        reasoning_effort=body.reasoning.effort,
    )
    return Translation(body, chat, _NAMES)


def _add_item(conversation: Conversation, item: dict[str, Any], where: str) -> None:
    match item | {"type": item.get("type") or "message"}:
        case {"type": "message", "role": "system" | "developer" | "user" | "assistant" as role}:
            conversation.say(role, list(_read_parts(item.get("content"), f"{where}.content")))
        case {"type": "reasoning"}:
            conversation.think(_read_thinking(item, where))
        case {"type": "function_call", "call_id": str(call_id), "name": str()}:
            conversation.call(call_id, _full_name(item), item.get("arguments"))
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str()}:
            conversation.call(call_id, _full_name(item), {"input": item.get("input") or ""})
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id)}:
            conversation.result(call_id, list(_read_parts(item.get("output"), f"{where}.output")))
        case {"type": "item_reference"}:
            raise RequestError(
                f"{where} refers to a stored item, but nothing is stored here. Send the item "
                "itself: most clients do once store is false.",
                "input",
            )
        case _:
            raise refuse(where, _ITEMS, item)


def _read_parts(content: object, where: str) -> Iterator[Part]:
    for part, place in each(content, where):
        match part:
            case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {
                "type": "refusal",
                "refusal": str(text),
            }:
                yield text_part(text)
            case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
                yield image_part(url, place, part.get("detail"))
            case _:
                rule = "be input_text with its text, or input_image with its image_url"
                raise refuse(place, rule, part)


def _read_thinking(item: dict[str, Any], where: str) -> str:
    """Clients keep different members of it."""

    def texts(key: str) -> Iterator[str]:
        for part, place in each(item.get(key), f"{where}.{key}"):
            match part:
                case {"text": str(text)}:
                    yield text
                case _:
                    raise refuse(place, "have a text", part)

    content, summary = "".join(texts("content")), "\n\n".join(texts("summary"))
    return content or unseal(item.get("encrypted_content")) or summary


def _full_name(named: dict[str, Any]) -> str:
    """As the model knows a tool."""
    namespace = named.get("namespace")
    return f"{namespace}.{named['name']}" if namespace else str(named["name"])


def _read_choice(choice: object) -> object:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
            return {"mode": mode, "tools": list(map(_read_named, tools))}
    return _read_named(choice)


def _read_named(tool: Any) -> dict[str, str]:
    match tool:
        case {"type": "function" | "custom", "name": str()}:
            return {"name": _full_name(tool)}
    rule = 'name a function or a custom tool, as in {"type": "function", "name": "search"}'
    raise refuse("tool_choice", rule, tool)


def _read_format(format: dict[str, Any] | None) -> dict[str, Any] | None:
    match format or None:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise RequestError(
        'text.format must be {"type": "text"}, {"type": "json_object"} or {"type": "json_schema", '
        f'"schema": {{...}}}}, but is {format!r:.80}.',
        "text.format",
    )
