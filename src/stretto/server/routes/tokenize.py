"""vLLM's /tokenize and /detokenize."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.models.model import Task
from stretto.server.core.exchange import Exchange
from stretto.server.generation.chat_request import find_chat_model, tokenize_chat
from stretto.server.generation.refusals import refuse_unsupported
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.reading.unsupported import unsupported
from stretto.server.router import Router
from stretto.server.sending.errors import HTTPError
from stretto.server.sending.responses import JSONResponse
from stretto.server.served.model import ServedModel
from stretto.text.tokenizer import check_prompt_size

router = Router()

_TASKS: tuple[Task, ...] = ("generate", "embed", "score", "transcribe")


class TokenizeBody(msgspec.Struct, frozen=True, kw_only=True):
    """With `messages`, it has the other fields of a chat too."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    fields = await receive_fields(request)
    body = read_body(fields, TokenizeBody)
    refuse_unsupported(fields)
    if body.prompt is None and body.messages is None:
        raise RequestError("Neither prompt nor messages was sent. Put a text in prompt.", "prompt")
    if body.prompt is not None and body.messages is not None:
        raise RequestError("Send either prompt or messages, and not both.", "prompt")
    if body.messages is not None and body.add_special_tokens:
        raise unsupported("add_special_tokens", True, "a chat's template writes them")
    model = await (find_chat_model if body.prompt is None else _find_model)(request, body.model)
    engine, tokenizer = model.engine, model.engine.intake.codec.tokenizer
    if (prompt := body.prompt) is None:
        token_ids = await tokenize_chat(request, model, fields)
    else:
        check_prompt_size(len(prompt), "prompt")
        is_framed = body.add_special_tokens is not False
        token_ids = await engine.on_thread(lambda: tokenizer.encode(prompt, is_framed))

    def reply() -> Response:
        names = map(tokenizer.backend.id_to_token, token_ids)
        return JSONResponse(
            {
                "count": len(token_ids),
                "max_model_len": engine.intake.info.max_model_len,
                "tokens": token_ids,
                "token_strs": list(names) if body.return_token_strs else None,
            }
        )

    return await engine.on_thread(reply)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    body = read_body(await receive_fields(request), DetokenizeBody)
    engine = (await _find_model(request, body.model)).engine
    tokenizer = engine.intake.codec.tokenizer

    def reply() -> Response:
        size = max(engine.intake.info.vocab_size, tokenizer.backend.get_vocab_size())
        if (highest := max(body.tokens, default=0)) >= size:
            raise RequestError(
                f"tokens holds the token id {highest}, which is outside this model's vocabulary. "
                f"Use ids from 0 to {size - 1}.",
                "tokens",
            )
        return JSONResponse({"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)})

    return await engine.on_thread(reply)


async def _find_model(request: Request, name: str | None) -> ServedModel:
    """Any that reads tokens. With no name, one that generates comes before the others."""
    exchange = Exchange.of(request)
    catalogue = exchange.service.catalogue
    meant = list(catalogue.entries.values())
    if name:
        with suppress(HTTPError):  # it may be a stand-in
            meant = [await catalogue.named(name)]
    uses = {use for model in meant for use in model.uses}
    tasks = [task for task in _TASKS if task in uses]
    return await exchange.model(name, tasks[0] if tasks else "generate")
