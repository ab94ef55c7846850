"""Receives a request's JSON body, and stops as soon as it is past a limit."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from stretto.config import format_bytes
from stretto.errors import RequestError
from stretto.server.core.exchange import Exchange
from stretto.server.limits import MOST_BODY_BYTES, MOST_JSON_VALUES, check_depth, too_deep
from stretto.server.sending.errors import HTTPError
from stretto.text.tokenizer import well_formed

_T = TypeVar("_T")

_LARGE_BYTES = 256 * 1024  # beyond which checking it would be felt by every stream


async def receive_json(request: Request) -> Any:
    exchange = Exchange.of(request)
    declared = int(request.headers.get("content-length", 0))
    body, values = bytearray(), 0
    async for chunk in request.stream():
        body += chunk
        if max(declared, len(body)) > MOST_BODY_BYTES:
            raise HTTPError(
                413,
                f"The request's body is larger than {format_bytes(MOST_BODY_BYTES)}, which is the "
                "limit. Send fewer images, or scale them down.",
            )
        values += sum(map(chunk.count, b",[{"))  # those inside strings too, which is quicker
        if values > MOST_JSON_VALUES:
            raise HTTPError(
                413,
                f"The request's body has more than {MOST_JSON_VALUES} commas and brackets, which "
                "is the limit. Send it as several requests.",
            )
        exchange.service.traffic.count_input(exchange, len(chunk))
    return await aside_if_large(request, lambda: parse_json(body))


async def aside_if_large(request: Request, work: Callable[[], _T]) -> _T:
    """For work that grows with the body. A large one's is done on a thread."""
    is_large = Exchange.of(request).input_bytes > _LARGE_BYTES
    return await asyncio.to_thread(work) if is_large else work()


def parse_json(body: bytes | bytearray) -> Any:
    try:
        parsed = _decode(body)
    except RecursionError as error:
        raise too_deep() from error
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from error
    check_depth(parsed)
    return parsed


def _decode(body: bytes | bytearray) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        # JavaScript writes a lone surrogate when it cuts a string inside an emoji. Only the
        # standard parser reads that, and it also lets a byte order mark pass.
        return json.loads(well_formed(json.dumps(json.loads(body), ensure_ascii=False)))
