"""Writes an answer as a response of OpenAI's Responses API, or as its events."""

import itertools
import time
from typing import NamedTuple

from stretto.front.submission import Submission
from stretto.server.dialects.blocks import Block, BlockReply, Json, Kind
from stretto.server.dialects.responses_request import ResponsesBody
from stretto.server.dialects.seal import seal
from stretto.server.generation.usage import reasoning_tokens
from stretto.server.sending.errors import HTTPError


class _Names(NamedTuple):
    item: str
    id_prefix: str
    events: str  # how the names of the events for its text begin
    text: str  # the member that holds all of that


_NAMES: dict[Kind, _Names] = {
    "reasoning": _Names("reasoning", "rs", "response.reasoning_text", "text"),
    "text": _Names("message", "msg", "response.output_text", "text"),
    "function": _Names("function_call", "fc", "response.function_call_arguments", "arguments"),
    "custom": _Names("custom_tool_call", "ctc", "response.custom_tool_call_input", "input"),
}
_STATUSES: dict[str | None, str] = {"length": "incomplete", "abort": "cancelled"}


class ResponsesReply(BlockReply):
    def __init__(
        self, submission: Submission, model_name: str, body: ResponsesBody, tools: list[Json]
    ) -> None:
        """`tools` are all that the request has, and the engine has accepted them."""
        super().__init__(submission)
        self._numbers = itertools.count()
        self._seals = "reasoning.encrypted_content" in body.include
        self._namespaced = _namespaced(tools)
        params = self.record.request.params
        self._envelope = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "seed": self.record.seed,
            "store": False,
            "temperature": params.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": _offered(body.tools),
            "top_p": params.top_p,
            "truncation": "disabled",
        }

    @property
    def heartbeat(self) -> bytes:
        """Codex gives up on a stream that has only comments.

        It has the output so far, since a client may take it in place of what it has gathered.
        """
        output = list(map(self._finished_item, self.blocks))
        output[-1:] = [item | {"status": "in_progress"} for item in output[-1:]]
        return self.write([self._in_progress("response.in_progress", output)])

    def encode(self, body: Json) -> bytes:
        return super().encode(body | {"sequence_number": next(self._numbers)})

    def first_events(self) -> list[Json]:
        return [
            self._in_progress(name, []) for name in ("response.created", "response.in_progress")
        ]

    def opened(self, block: Block) -> list[Json]:
        events = [_item_event("added", block, self._item(block, "in_progress"))]
        return events + _part_events("added", block)

    def extended(self, block: Block, new: str) -> list[Json]:
        return [_text_event("delta", block) | {"delta": new}]

    def closed(self, block: Block) -> list[Json]:
        item = self._finished_item(block)
        done = _text_event("done", block) | {_NAMES[block.kind].text: block.text}
        if block.kind == "function":
            done["name"] = item["name"]
        return [done, *_part_events("done", block), _item_event("done", block, item)]

    def last_events(self) -> list[Json]:
        name = "response.completed" if self._status() == "completed" else "response.incomplete"
        return [{"type": name, "response": self.body()}]

    def failure(self, error: HTTPError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": str(error)}
        response = self.body() | {"status": "failed", "completed_at": None, "error": cause}
        # The schema has the cause at the top, but OpenAI's clients raise only if it is in `error`.
        alarm = {"type": "error", "param": error.param} | cause | error.body()
        return self.write([alarm, {"type": "response.failed", "response": response}])

    def body(self) -> Json:
        status, counts = self._status(), self.record.metrics()
        return self._envelope | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": (
                {"reason": "max_output_tokens"} if status == "incomplete" else None
            ),
            "output": list(map(self._finished_item, self.blocks)),
            "usage": {
                "input_tokens": counts.input_tokens,
                "input_tokens_details": {
                    "cached_tokens": counts.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": counts.output_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(self.request)},
                "total_tokens": counts.input_tokens + counts.output_tokens,
            },
        }

    def _status(self) -> str:
        if self.record.error is not None:
            return "failed"
        return _STATUSES.get(self.record.choices[0].finish_reason, "completed")

    def _in_progress(self, name: str, output: list[Json]) -> Json:
        response = self._envelope | {"status": "in_progress", "output": output}
        return {"type": name, "response": response}

    def _finished_item(self, block: Block) -> Json:
        is_cut = block is self.blocks[-1] and self._status() != "completed"
        item = self._item(block, "incomplete" if is_cut else "completed")
        if block.call_id:
            return item | {_NAMES[block.kind].text: block.text}
        if block.kind == "reasoning" and self._seals:
            item["encrypted_content"] = seal(block.text)
        return item | {"content": [_part(block)]}

    def _item(self, block: Block, status: str) -> Json:
        """As yet with no text."""
        names = _NAMES[block.kind]
        item = {"type": names.item, "id": _item_id(block), "status": status}
        if block.kind == "text":
            return item | {"role": "assistant", "content": []}
        if block.kind == "reasoning":
            return item | {"summary": [], "content": []}
        tool = self._namespaced.get(block.name, {"name": block.name})
        return item | {"call_id": block.call_id, names.text: ""} | tool


def _item_id(block: Block) -> str:
    return f"{_NAMES[block.kind].id_prefix}_{block.key}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item_event(step: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{step}", "output_index": block.index, "item": item}


def _part_events(step: str, block: Block) -> list[Json]:
    if block.call_id:
        return []
    return [{"type": f"response.content_part.{step}", "part": _part(block)} | _address(block)]


def _text_event(step: str, block: Block) -> Json:
    event = {"type": f"{_NAMES[block.kind].events}.{step}"} | _address(block)
    return event | {"logprobs": []} if block.kind == "text" else event


def _address(block: Block) -> Json:
    address = {"item_id": _item_id(block), "output_index": block.index}
    return address if block.call_id else address | {"content_index": 0}


def _namespaced(tools: list[Json]) -> dict[str, Json]:
    """The members that name each tool of a namespace, by the name that the model calls."""
    spaces = (tool.get("namespace") or tool for tool in tools if tool.get("type") == "namespace")
    return {
        f"{space['name']}.{tool['name']}": {"namespace": space["name"], "name": tool["name"]}
        for space in spaces
        for tool in space["tools"]
        if "name" in tool
    }


def _offered(tools: list[Json]) -> list[Json]:
    """Without the hosted ones, and with the members that only a reply must have."""
    defaults: dict[object, Json] = {
        "function": {"parameters": None, "strict": None},
        "custom": {},
        "namespace": {"description": ""},
    }
    return [defaults[tool["type"]] | tool for tool in tools if tool.get("type") in defaults]
