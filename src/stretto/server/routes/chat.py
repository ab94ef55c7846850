"""/v1/chat/completions."""

from typing import Any

from fastapi import APIRouter, Request, Response

from stretto.front.async_engine import AsyncEngine
from stretto.front.open_request import Piece
from stretto.front.submission import Submission
from stretto.server.core.exchange import Exchange
from stretto.server.generation.chat_body import ChatBody
from stretto.server.generation.chat_message import call_delta, reasoning_fields, whole_call
from stretto.server.generation.chat_request import submit_chat
from stretto.server.generation.logprobs import chat_logprobs, prompt_logprobs
from stretto.server.generation.reply import OpenAIReply
from stretto.server.pipelines.request import answer_by_pipeline
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.sending.delivery import Delivery
from stretto.server.served.model import ServedGraph

router = APIRouter()


@router.post("/v1/chat/completions")
async def create_chat_completion(request: Request) -> Response:
    fields = await receive_fields(request)
    body = read_body(fields, ChatBody)
    exchange = Exchange.of(request)
    exchange.name("chatcmpl", body)
    model = await exchange.find(body.model, "chat")
    if isinstance(model, ServedGraph):
        return await answer_by_pipeline(request, model, fields, body)
    chat = await submit_chat(request, fields, "chatcmpl")
    reply = ChatReply(chat.engine, chat.submission, chat.model_name, body)
    return Delivery(chat.engine, chat.submission, reply, body.stream)


class ChatReply(OpenAIReply):
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, engine: AsyncEngine, submission: Submission, model_name: str, body: ChatBody
    ) -> None:
        super().__init__(engine, submission, model_name, body)
        (self._request,) = submission.requests
        self._is_scored = body.logprobs
        self._begun: set[int] = set()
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
            if piece.choice not in self._begun:
                self._begun.add(piece.choice)
                delta = {"role": "assistant"} | delta
            choices.append(self._choice(piece, "delta", delta))
        return choices

    def whole_choices(self) -> list[dict[str, Any]]:
        return [self._choice(piece, "message", _message(piece)) for piece in self._request.take()]

    def whole(self) -> dict[str, Any]:
        reply = super().whole()
        record = self._request.record
        if (count := record.request.params.prompt_logprobs) is not None:
            scores = record.prompt_scores or []
            reply["prompt_logprobs"] = prompt_logprobs(scores, count, self.tokenizer)
        return reply

    def _choice(self, piece: Piece, key: str, message: object) -> dict[str, Any]:
        choice = {
            "index": piece.choice,
            key: message,
            "logprobs": chat_logprobs(piece.scores, self.tokenizer) if self._is_scored else None,
            "finish_reason": piece.finish_reason,
        }
        if piece.finish_reason is not None:
            choice["stop_reason"] = piece.stop_reason
        return choice


def _message(piece: Piece) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": piece.text, "refusal": None}
    if piece.tool_calls:
        message["content"] = piece.text or None
        message["tool_calls"] = list(map(whole_call, piece.tool_calls))
    return message | reasoning_fields(piece.reasoning)
