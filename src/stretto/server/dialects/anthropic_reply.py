"""Writes an answer as a message of Anthropic's Messages API, or as its events."""

import json
import re

import msgspec

from stretto.errors import RequestError
from stretto.front.submission import Submission
from stretto.server.dialects.anthropic_request import MessagesBody
from stretto.server.dialects.blocks import Block, BlockReply, Json
from stretto.server.dialects.seal import seal
from stretto.server.generation.usage import reasoning_tokens
from stretto.server.sending.errors import HTTPError

_COUNTS = re.compile(r"context length is (?P<most>\d+) tokens.*? has (?P<prompt>\d+) tokens")


class MessagesReply(BlockReply):
    def __init__(self, submission: Submission, model_name: str, body: MessagesBody) -> None:
        super().__init__(submission)
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")
        self._is_clamped = self.record.request.params.max_tokens != body.max_tokens
        self._envelope = {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "seed": self.record.seed,
        }

    @property
    def heartbeat(self) -> bytes:
        return self.write([{"type": "ping"}])

    def first_events(self) -> list[Json]:
        message = self._envelope | {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._input_usage() | {"output_tokens": 0}
        return [{"type": "message_start", "message": message | {"usage": usage}}]

    def opened(self, block: Block) -> list[Json]:
        return [_block_event("start", block) | {"content_block": _empty(block)}]

    def extended(self, block: Block, new: str) -> list[Json]:
        if block.call_id:
            return [_delta(block, "input_json_delta", partial_json=new)]
        if block.kind == "text":
            return [_delta(block, "text_delta", text=new)]
        return [_delta(block, "thinking_delta", thinking=new)] if self._shows_thinking else []

    def closed(self, block: Block) -> list[Json]:
        stop = _block_event("stop", block)
        if block.kind == "reasoning":
            return [_delta(block, "signature_delta", signature=seal(block.text)), stop]
        return [stop]

    def last_events(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def failure(self, error: HTTPError) -> bytes:
        return self.write([error.anthropic_body()])

    def body(self) -> Json:
        content = list(map(self._content, self.blocks))
        return self._envelope | {"content": content, "usage": self._usage()} | self._stop()

    def _content(self, block: Block) -> Json:
        if block.call_id:
            return _empty(block) | {"input": _as_object(block.text)}
        if block.kind == "text":
            return _empty(block) | {"text": block.text}
        thinking = block.text if self._shows_thinking else ""
        return _empty(block) | {"thinking": thinking, "signature": seal(block.text)}

    def _stop(self) -> Json:
        (choice,) = self.record.choices
        reason: str | None
        sequence = None
        match choice.finish_reason, choice.stop_reason:
            case "stop", str():
                reason, sequence = "stop_sequence", choice.stop_reason
            case "stop", _:
                reason = "end_turn"
            case "tool_calls", _:
                reason = "tool_use"
            case "length", _:
                reason = "model_context_window_exceeded" if self._is_clamped else "max_tokens"
            case _:
                reason = None  # it was cancelled, and each of Anthropic's words would be untrue
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _input_usage(self) -> Json:
        """The three counts add up to the prompt."""
        counts = self.record.metrics()
        return {
            "input_tokens": counts.input_tokens - counts.cached_tokens,
            "cache_read_input_tokens": counts.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        return self._input_usage() | {
            "output_tokens": self.record.metrics().output_tokens,
            "output_tokens_details": {"thinking_tokens": reasoning_tokens(self.request)},
        }


def in_anthropics_words(error: RequestError) -> RequestError:
    """Claude Code compacts a conversation when it reads this sentence, and sizes that by it."""
    counts = _COUNTS.search(str(error))
    if error.code != "context_length_exceeded" or counts is None:
        return error
    return RequestError(
        f"prompt is too long: {counts['prompt']} tokens > {int(counts['most']) - 1} maximum, which "
        f"leaves one token of this model's {counts['most']} for the answer. Shorten the messages.",
        error.param,
        error.code,
    )


def _empty(block: Block) -> Json:
    if block.call_id:
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _block_event(step: str, block: Block) -> Json:
    return {"type": f"content_block_{step}", "index": block.index}


def _delta(block: Block, kind: str, **members: str) -> Json:
    return _block_event("delta", block) | {"delta": {"type": kind} | members}


def _as_object(arguments: str) -> object:
    """As the model wrote them, so that no number is rounded. A call that was cut short has none."""
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return msgspec.Raw(arguments)
