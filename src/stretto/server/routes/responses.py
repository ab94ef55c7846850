"""/v1/responses and /v1/responses/input_tokens."""

from starlette.requests import Request
from starlette.responses import Response

from stretto.server.dialects.responses_reply import ResponsesReply
from stretto.server.dialects.responses_request import ResponsesBody, translate
from stretto.server.dialects.translation import Translation
from stretto.server.reading.body import aside_if_large
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.router import Router
from stretto.server.sending.delivery import Delivery
from stretto.server.sending.responses import JSONResponse

router = Router()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    body, translation = await _receive(request)
    model, submission = await translation.submit(request, "resp_")
    reply = ResponsesReply(submission, model.name, body, translation.fields["tools"])
    submission.notify()  # so that `response.created` does not wait for the first token
    return Delivery(model.engine, submission, reply, body.stream)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(request: Request) -> Response:
    _, translation = await _receive(request)
    count = await translation.count(request)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": count})


async def _receive(request: Request) -> tuple[ResponsesBody, Translation]:
    fields = await receive_fields(request)
    body = read_body(fields, ResponsesBody)
    return body, await aside_if_large(request, lambda: translate(fields, body))
