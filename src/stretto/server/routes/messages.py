"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Request, Response

from stretto.errors import RequestError
from stretto.server.dialects.anthropic_reply import MessagesReply, in_anthropics_words
from stretto.server.dialects.anthropic_request import MessagesBody, translate
from stretto.server.reading.body import aside_if_large
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.sending.delivery import Delivery
from stretto.server.sending.responses import JSONResponse

router = APIRouter()


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    fields = await receive_fields(request)
    body = read_body(fields, MessagesBody)
    translation = await aside_if_large(request, lambda: translate(fields, body))
    try:
        chat = await translation.submit(request, "msg_")
    except RequestError as error:
        raise in_anthropics_words(error) from None
    reply = MessagesReply(chat.submission, chat.model_name, body)
    return Delivery(chat.engine, chat.submission, reply, body.stream)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(request: Request) -> Response:
    fields = await receive_fields(request)
    body = read_body(fields, MessagesBody)
    translation = await aside_if_large(request, lambda: translate(fields, body))
    return JSONResponse({"input_tokens": await translation.count(request)})
