"""What the routes for embedding and reranking share: their limits, and how they are answered."""

from collections.abc import Callable, Sequence, Sized
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.front.intake import Intake
from stretto.front.retrieval.inputs import Input
from stretto.front.retrieval.jobs import Vector
from stretto.front.retrieval.requests import Opener
from stretto.front.retrieval.waves import pool_in_waves
from stretto.models.model import Task
from stretto.server.core.exchange import Exchange
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.reading.unsupported import refuse_listed
from stretto.server.sending.hang_up import unless_hung_up
from stretto.server.sending.responses import JSONResponse

_MOST_CHARACTERS = 10_000_000  # in one request: OpenAI takes 300,000 tokens
_FEW = 16  # vectors, whose reply takes less time than waking a thread for it
_SHORT_BYTES = 1024  # likewise, of a body to tokenise
_INT64 = msgspec.Meta(ge=-(2**63), le=2**63 - 1)

# vLLM's fields that would change the answer: why they cannot, and the values that ask for nothing.
Refusals = dict[str, tuple[str, tuple[object, ...]]]
_UNSUPPORTED: Refusals = {
    "embed_dtype": ("embeddings are float32", ("float32",)),
    "endianness": ("base64 holds little-endian values", ("native", "little")),
    "truncation_side": ("an input always keeps its beginning", ("right",)),
}


class PoolingBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    priority: Annotated[int, _INT64] = 0
    cache_salt: str | None = None
    request_id: str | None = None


class Work(NamedTuple):
    inputs: list[Input]
    reply: Callable[[list[Vector]], dict[str, Any]]  # its part of the body, from their vectors


_Body = TypeVar("_Body", bound=PoolingBody)


async def receive_body(request: Request, shape: type[_Body], refused: Refusals) -> _Body:
    fields = await receive_fields(request)
    refuse_listed(fields, _UNSUPPORTED | refused)
    body = read_body(fields, shape)
    return msgspec.structs.replace(body, cache_salt=Exchange.of(request).salt(body.cache_salt))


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
    request: Request, body: PoolingBody, task: Task, prefix: str, prepare: Callable[[Intake], Work]
) -> Response:
    """`prepare` may run on another thread. If the client hangs up, the work stops."""
    exchange = Exchange.of(request)
    client_id = exchange.name(prefix, body)
    model = await exchange.model(body.model, task)
    engine = model.engine
    work: Work

    def begin() -> tuple[Opener, list[Input]]:
        nonlocal work
        opener = Opener(engine.intake.codec, model.source(), body.priority)
        work = prepare(engine.intake)
        return opener, work.inputs

    def end(vectors: list[Vector]) -> Response:
        tokens = sum(len(each.token_ids) for each in work.inputs)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        content = {"id": client_id, "model": model.name, **work.reply(vectors), "usage": usage}
        return JSONResponse(content)

    async def respond() -> Response:
        follow = exchange.follow(engine)
        is_quick = (
            exchange.input_bytes <= _SHORT_BYTES and model.adapter is None
        )  # which is on disk
        vectors = await pool_in_waves(engine, client_id, begin, follow, is_quick=is_quick)
        return (
            end(vectors) if len(vectors) <= _FEW else await engine.on_thread(lambda: end(vectors))
        )

    return await unless_hung_up(request.receive, respond())
