"""/v1/chat/completions."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stretto.front.async_engine import AsyncEngine
from stretto.front.open_request import Piece
from stretto.front.submission import Submission
from stretto.server.core.exchange import Exchange
from stretto.server.generation.chat_body import ChatBody
from stretto.server.generation.chat_message import call_delta, reasoning_fields, whole_call
from stretto.server.generation.chat_request import submit_chat
from stretto.server.generation.logprobs import chat_logprobs, prompt_logprobs
from stretto.server.generation.params import receive_generation
from stretto.server.generation.reply import OpenAIReply, finish_fields
from stretto.server.pipelines.request import answer_by_pipeline
from stretto.server.reading.fields import read_body
from stretto.server.router import Router
from stretto.server.sending.delivery import Delivery
from stretto.server.served.model import ServedGraph

router = Router()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    fields = await receive_generation(request)
    body = read_body(fields, ChatBody)
    exchange = Exchange.of(request)
    client_id = exchange.name("chatcmpl", body)
    model = await exchange.find(body.model, "chat")
    if isinstance(model, ServedGraph):
        return await answer_by_pipeline(request, client_id, model, fields, body)
    submission = await submit_chat(request, client_id, model, fields, body)
    reply = ChatReply(model.engine, submission, model.name, body)
    return Delivery(model.engine, submission, reply, body.stream)


class ChatReply(OpenAIReply):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"
    HAS_NULL_USAGE = True

    def __init__(
        self, engine: AsyncEngine, submission: Submission, model_name: str, body: ChatBody
    ) -> None:
        super().__init__(engine, submission, model_name, body)
        (self._request,) = submission.requests
        self._is_scored = body.logprobs
        self._no_content = None if body.tools else ""
        self._has_begun = False
        self._named: set[str] = set()  # the ids of the calls that have begun

    def new_choices(self) -> list[dict[str, Any]]:
        choices = []
        for piece in self._request.take():
            delta = reasoning_fields(piece.reasoning)
            if calls := piece.tool_calls:
                delta["tool_calls"] = [call_delta(c, c.id not in self._named) for c in calls]
                self._named.update(call.id for call in calls)
            if not (delta or piece.text or piece.scores or piece.finish_reason):
                continue
            if piece.text or not (delta or self._request.record.choices[piece.choice].tool_calls):
                delta["content"] = piece.text
            choices.append(self._choice(piece, "delta", delta))
        return self._begin(choices) if choices and not self._has_begun else choices

    def whole_choices(self) -> list[dict[str, Any]]:
        return [self._choice(piece, "message", _message(piece)) for piece in self._request.take()]

    def whole(self) -> dict[str, Any]:
        reply = super().whole()
        record = self._request.record
        if (count := record.request.params.prompt_logprobs) is not None:
            scores = record.prompt_scores or []
            reply["prompt_logprobs"] = prompt_logprobs(scores, count, self.tokenizer)
        return reply

    def _begin(self, choices: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Several choices are opened together, in order and empty.

        OpenAI's SDK fails on one that begins out of turn, and counts its first logprobs twice.
        """
        self._has_begun = True
        if (count := len(self._request.record.choices)) == 1:
            (only,) = choices
            return [only | {"delta": {"role": "assistant"} | only["delta"]}]
        delta = {"role": "assistant", "content": self._no_content}
        opening = {"delta": delta, "logprobs": None, "finish_reason": None}
        return [*({"index": index} | opening for index in range(count)), *choices]

    def _choice(self, piece: Piece, key: str, message: object) -> dict[str, Any]:
        return {
            "index": piece.choice,
            key: message,
            "logprobs": chat_logprobs(piece.scores, self.tokenizer) if self._is_scored else None,
        } | finish_fields(piece.finish_reason, piece.stop_reason)


def _message(piece: Piece) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": piece.text, "refusal": None}
    if piece.tool_calls:
        message["content"] = piece.text or None
        message["tool_calls"] = list(map(whole_call, piece.tool_calls))
    return message | reasoning_fields(piece.reasoning)
