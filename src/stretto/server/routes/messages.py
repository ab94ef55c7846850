"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.server.dialects.anthropic_reply import MessagesReply, in_anthropics_words
from stretto.server.dialects.anthropic_request import MessagesBody, translate
from stretto.server.dialects.translation import Translation
from stretto.server.reading.body import aside_if_large
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.router import Router
from stretto.server.sending.delivery import Delivery
from stretto.server.sending.responses import JSONResponse

router = Router()


@router.post("/v1/messages")
async def create_message(request: Request) -> Response:
    body, translation = await _receive(request)
    try:
        model, submission = await translation.submit(request, "msg_")
    except RequestError as error:
        raise in_anthropics_words(error) from None
    reply = MessagesReply(submission, model.name, body)
    return Delivery(model.engine, submission, reply, body.stream)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(request: Request) -> Response:
    _, translation = await _receive(request)
    return JSONResponse({"input_tokens": await translation.count(request)})


async def _receive(request: Request) -> tuple[MessagesBody, Translation]:
    fields = await receive_fields(request)
    body = read_body(fields, MessagesBody)
    return body, await aside_if_large(request, lambda: translate(fields, body))
