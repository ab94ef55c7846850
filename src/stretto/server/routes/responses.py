"""/v1/responses."""

from starlette.requests import Request
from starlette.responses import Response

from stretto.server.dialects.responses_reply import ResponsesReply
from stretto.server.dialects.responses_request import ResponsesBody, translate
from stretto.server.reading.body import aside_if_large
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.router import Router
from stretto.server.sending.delivery import Delivery

router = Router()


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    fields = await receive_fields(request)
    body = read_body(fields, ResponsesBody)
    translation = await aside_if_large(request, lambda: translate(fields, body))
    model, submission = await translation.submit(request, "resp_")
    reply = ResponsesReply(submission, model.name, body, translation.fields["tools"])
    submission.notify()  # so that `response.created` does not wait for the first token
    return Delivery(model.engine, submission, reply, body.stream)
