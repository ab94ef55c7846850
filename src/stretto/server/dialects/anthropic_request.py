"""Reads a request of Anthropic's Messages API as a chat."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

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
from stretto.server.reading.fields import Fields
from stretto.server.reading.unsupported import Refusals, refuse_listed, unsupported

_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "thinking_token_budget": "thinking.budget_tokens",
    "continue_final_message": "the assistant's message that ends messages",
}
_NEVER_EDITED = "a conversation is never shortened here"
_NO_TOOLS = "the server runs no tools of its own"
_UNSUPPORTED: Refusals = {
    **CHAT_ONLY,
    "compaction": (_NEVER_EDITED, ()),
    "container": (_NO_TOOLS, ()),
    "mcp_servers": (_NO_TOOLS, ([],)),
    "resumption": ("an answer is continued by sending it back", ({"type": "disabled"},)),
    "thread": ("nothing is stored here, so send the whole conversation in messages", ()),
}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
# Claude Code's system prompt begins so. The line changes, and all after it would miss the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

Blocks = str | list[dict[str, Any]]
Effort = Literal["low", "medium", "high", "xhigh", "max"]


class SchemaFormat(msgspec.Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct, frozen=True):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class Turn(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: Blocks | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class ThinkingConfig(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ContextManagement(msgspec.Struct, frozen=True):
    edits: list[dict[str, Any]] | None = None


class MessagesBody(SharedBody, frozen=True, kw_only=True):
    messages: list[Turn]
    system: Blocks = msgspec.field(default_factory=list)
    max_tokens: int | None = None
    stop_sequences: list[str] = msgspec.field(default_factory=list)
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement = ContextManagement()


def translate(fields: Fields, body: MessagesBody) -> Translation:
    refuse_listed(fields, _UNSUPPORTED)
    for edit in body.context_management.edits or ():
        if edit.get("keep") not in ("all", {"type": "all"}):
            raise unsupported("context_management", edit, _NEVER_EDITED)
    messages, tools = _read_conversation(body)
    choice, format = body.tool_choice, body.output_config.format or body.output_format
    thinking = body.thinking or ThinkingConfig("disabled")
    chat = body.chat_fields(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=list(map(_as_function, tools)),
        tool_choice=_CHOICES.get(choice.type) or {"name": choice.name},
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=format
        and {"type": "json_schema", "json_schema": {"schema": format.schema}},
        reasoning_effort=_read_effort(body),
        thinking_token_budget=thinking.budget_tokens if thinking.type == "enabled" else None,
    )
    return Translation(body, chat, _NAMES)


def _read_conversation(body: MessagesBody) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The messages, and the tools as the conversation leaves them."""
    conversation = Conversation()
    added: dict[str, dict[str, Any]] = {}
    removed: set[str] = set()
    if system := list(_read_system(body.system)):
        conversation.say("system", system)
    last_user = max((i for i, turn in enumerate(body.messages) if turn.role == "user"), default=-1)
    for index, turn in enumerate(body.messages):
        is_cleared = turn.clear_at == "next_user_message" and index < last_user
        for block, where in each(turn.content, f"messages[{index}].content"):
            match block:
                case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                    added.pop(name, None)
                    added[name] = tool
                    removed.discard(name)
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    removed.discard(name)
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    removed.add(name)
                case _ if not is_cleared:
                    _add_block(conversation, turn.role, block, where)
    messages = conversation.messages()
    if not (body.messages and messages):
        raise refuse("messages", "hold at least one message with content", [])
    tools = [*(tool for tool in body.tools if str(tool.get("name")) not in added), *added.values()]
    return messages, [tool for tool in tools if str(tool.get("name")) not in removed]


def _read_system(system: Blocks) -> Iterator[Part]:
    for block, where in each(system, "system"):
        match block:
            case {"type": "text", "text": str(text)}:
                if text := _BILLING_LINE.sub("", text):
                    yield text_part(text)
            case _:
                raise refuse(where, 'be like {"type": "text", "text": "Be brief."}', block)


def _add_block(conversation: Conversation, role: str, block: dict[str, Any], where: str) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            conversation.think(text or unseal(block.get("signature")))
        case "assistant", {"type": "redacted_thinking"}:
            pass  # only Anthropic can read it
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
            conversation.call(call_id, name, block.get("input"))
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            parts = list(_read_blocks(block.get("content"), f"{where}.content"))
            conversation.result(
                call_id, [text_part("Error:")] * bool(block.get("is_error")) + parts
            )
        case _:
            conversation.say(role, list(_read_block(block, where)))


def _read_blocks(content: object, where: str) -> Iterator[Part]:
    for block, place in each(content, where):
        yield from _read_block(block, place)


def _read_block(block: Any, where: str) -> Iterator[Part]:
    match block:
        case {"type": "text", "text": str(text)}:
            yield text_part(text)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            yield image_part(f"data:;base64,{data}", where)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            yield image_part(url, where)
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield text_part(f"The tool {name} can be called.")
        case {"citations": {"enabled": True}}:
            raise unsupported(f"{where}.citations", block["citations"], "answers have none")
        case (
            {"type": "document", "source": {"type": "text", "data": content}}
            | {"type": "document", "source": {"type": "content", "content": content}}
            | {"type": "search_result", "content": content}
        ):
            labels = map(block.get, ("title", "source", "context"))
            yield from (text_part(label) for label in labels if isinstance(label, str))
            yield from _read_blocks(content, f"{where}.content")
        case _:
            rule = (
                "be text, an image in base64 or at a URL, a document of plain text, an "
                "assistant's thinking or tool_use, or a user's tool_result, with all its members"
            )
            raise refuse(where, rule, block)


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Here "custom" means a function. The other types are Anthropic's own, and get left out."""
    return tool | {"type": "function"} if tool.get("type") == "custom" else tool


def _read_effort(body: MessagesBody) -> str | None:
    """Clients that do not ask for thinking take the first block for the text."""
    configs = [body.output_config, *(turn.output_config for turn in body.messages)]
    effort = next((each.effort for each in reversed(configs) if each and each.effort), None)
    if body.thinking is None:
        return effort or (None if body.chat_template_kwargs else "none")
    return "none" if body.thinking.type == "disabled" else effort or "high"
