"""What the routes for embedding and reranking share: their limits, and how they are answered."""

import asyncio
import uuid
from collections.abc import Callable, Sequence, Sized
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.front.retrieval.inputs import Input
from stretto.front.retrieval.jobs import Vector
from stretto.front.retrieval.requests import Opener
from stretto.front.retrieval.waves import pool_in_waves
from stretto.server.responses import JSONResponse
from stretto.server.service import Service

_MOST_CHARACTERS = 20_000_000  # in one request: OpenAI takes 300,000 tokens
_FEW = 16  # vectors, whose reply takes less time than waking a thread for it
_INT64 = msgspec.Meta(ge=-(2**63), le=2**63 - 1)


class PoolingBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    priority: Annotated[int, _INT64] = 0
    cache_salt: str | None = None
    request_id: str | None = None


class Work(NamedTuple):
    inputs: list[Input]
    reply: Callable[[list[Vector]], dict[str, Any]]  # its part of the body, from their vectors


def check_size(field: str, items: Sequence[Sized], most: int) -> None:
    if not 1 <= len(items) <= most:
        raise RequestError(f"{field} has {len(items)} entries. Send from 1 to {most}.", field)
    if (size := sum(map(len, items))) > _MOST_CHARACTERS:
        raise RequestError(
            f"{field} has {size} characters, and the limit is {_MOST_CHARACTERS}. Send it in "
            "several requests.",
            field,
        )


async def answer(
    request: Request, body: PoolingBody, prefix: str, prepare: Callable[[], Work]
) -> Response:
    """`prepare` runs on another thread. If the client hangs up, the work stops."""
    service = Service.of(request)
    engine, model = service.engine, service.model(body.model)
    chosen = body.request_id or request.headers.get("x-request-id") or uuid.uuid4().hex
    client_id = f"{prefix}-{chosen}"

    work: Work

    def begin() -> tuple[Opener, list[Input]]:
        nonlocal work
        opener = Opener(engine.intake.codec, model.source(engine.intake.adapters), body.priority)
        work = prepare()
        return opener, work.inputs

    def end(vectors: list[Vector]) -> Response:
        tokens = sum(len(each.token_ids) for each in work.inputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        content = {"id": client_id, "model": model.name, **work.reply(vectors), "usage": usage}
        return JSONResponse(content, headers={"x-request-id": quote(client_id)})

    async def respond() -> Response:
        vectors = await pool_in_waves(engine, client_id, begin)
        return end(vectors) if len(vectors) <= _FEW else await asyncio.to_thread(end, vectors)

    responding = asyncio.create_task(respond())
    hang_up = asyncio.create_task(_wait_for_hang_up(request))
    try:
        await asyncio.wait([responding, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not responding.done():
            raise ClientDisconnect
        return responding.result()
    finally:
        responding.cancel()
        hang_up.cancel()


async def _wait_for_hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
