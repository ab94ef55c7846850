"""/v1/requests: lists the caller's open requests, and pauses, resumes or cancels one by its id."""

import time
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from stretto.outputs import RequestStatus
from stretto.server.core.exchange import Exchange, Tokens
from stretto.server.core.guard import Key
from stretto.server.core.service import Service
from stretto.server.router import Router
from stretto.server.sending.errors import HTTPError
from stretto.server.sending.responses import JSONResponse
from stretto.server.watch.load import cache_use

IS_CONTROL = True

Action = Literal["pause", "resume", "cancel"]

router = Router(prefix="/v1/requests")


@router.get("")
async def list_requests(request: Request) -> Response:
    service = Service.of(request)
    cache = await cache_use(service.fleet)
    lists = await service.everywhere(describe_open, Exchange.of(request).key)
    data = [each for listed in lists for each in listed]
    return JSONResponse({"object": "list", "data": data, "cache": cache})


@router.post("/{id:path}/pause")  # an id that a client chose may hold a slash
async def pause(request: Request) -> Response:
    return await _apply("pause", request)


@router.post("/{id:path}/resume")
async def resume(request: Request) -> Response:
    return await _apply("resume", request)


@router.post("/{id:path}/cancel")
async def cancel(request: Request) -> Response:
    return await _apply("cancel", request)


async def describe_open(service: Service, key: Key | None) -> list[dict[str, Any]]:
    return list(map(_describe, service.traffic.owned_by(key)))


async def steer(
    service: Service, key: Key | None, client_id: str, action: Action
) -> RequestStatus | None:
    """`None` if this front has no such request."""
    named = [each for each in service.traffic.owned_by(key) if each.id == client_id]
    for exchange in named:
        if action == "cancel":
            exchange.cancel()
        else:
            exchange.set_paused(action == "pause")
    return (named[0].status or RequestStatus.CANCELLED) if named else None


def _describe(exchange: Exchange) -> dict[str, Any]:
    work = exchange.work
    tokens = Tokens.of(work.metrics() if work else [])
    return {
        "id": exchange.id,
        "object": "request",
        "route": exchange.route,
        "model": exchange.model_name,
        "status": exchange.status,
        "priority": work.priority if work else 0,
        "prompt_tokens": tokens.prompt,
        "cached_tokens": tokens.cached,
        "completion_tokens": tokens.completion,
        "age_s": round(time.monotonic() - exchange.arrived_at_s, 3),
    }


async def _apply(action: Action, request: Request) -> Response:
    client_id, key = request.path_params["id"], Exchange.of(request).key
    statuses = await Service.of(request).everywhere(steer, key, client_id, action)
    if (status := next(filter(None, statuses), None)) is None:
        raise HTTPError(
            404,
            f"No open request has the id {client_id!r:.200}: it has ended, or never began. Use the "
            "id of a completion that is under way, with its prefix.",
            param="id",
            code="request_not_found",
        )
    return JSONResponse({"id": client_id, "object": "request", "status": status})
