"""The one internal request: the fields of OpenAI's chat, into which every dialect is translated."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from starlette.requests import Request

from stretto.errors import RequestError
from stretto.front.open_request import OpenRequest
from stretto.front.prompts import ChatPrompt
from stretto.front.submission import Submission
from stretto.server.core.exchange import Exchange
from stretto.server.generation.chat_body import ChatBody, read_chat_params, read_template_kwargs
from stretto.server.reading.fields import Fields, read_body
from stretto.server.sending.hang_up import unless_hung_up
from stretto.server.served.model import ServedModel


async def find_chat_model(request: Request, name: str | None) -> ServedModel:
    model = await Exchange.of(request).find(name, "chat")
    if not isinstance(model, ServedModel):
        raise RequestError(
            f"{model.name} is a pipeline, which only /v1/chat/completions serves. Use that route, "
            "or name one of its models.",
            "model",
        )
    return model


async def submit_chat(
    request: Request, client_id: str, model: ServedModel, fields: Fields, body: ChatBody
) -> Submission:
    """Hand the submission to a `Delivery`, which ends it."""
    exchange, engine = Exchange.of(request), model.engine
    with _prompt(exchange, model, body) as prompt:

        def prepare() -> list[OpenRequest]:
            params = read_chat_params(fields, body)  # it may list a whole vocabulary
            opened = engine.intake.open(client_id, prompt, params, body.priority, model.source())
            if pixel_bytes := sum(each.data.nbytes for each in opened.record.request.media):
                exchange.service.traffic.count_input(exchange, pixel_bytes)
            return [opened]

        submitting = engine.submit(client_id, prepare, exchange.follow(engine))
        return await unless_hung_up(request.receive, submitting)


async def tokenize_chat(request: Request, model: ServedModel, fields: Fields) -> list[int]:
    body = read_body(fields, ChatBody)
    with _prompt(Exchange.of(request), model, body) as prompt:
        encoding = model.engine.on_thread(lambda: model.engine.intake.codec.encode(prompt))
        return (await unless_hung_up(request.receive, encoding)).token_ids


@contextmanager
def _prompt(exchange: Exchange, model: ServedModel, body: ChatBody) -> Iterator[ChatPrompt]:
    abandoned = Event()
    try:
        yield ChatPrompt(
            body.messages,
            cache_salt=exchange.salt(body.cache_salt),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=read_template_kwargs(body, model.engine.intake.codec.template),
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            abandoned=abandoned,
        )
    finally:
        abandoned.set()  # in case a thread is still at work on it
