"""/v1/requests/{id}: pauses, resumes or cancels an open request, by its completion's id."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from stretto.front.async_engine import AsyncEngine
from stretto.outputs import RequestStatus
from stretto.server.errors import HTTPError
from stretto.server.responses import JSONResponse
from stretto.server.service import Service

router = APIRouter(prefix="/v1/requests/{id:path}")  # an id that a client chose may hold a slash


@router.post("/pause")
async def pause(request: Request) -> Response:
    return _apply(AsyncEngine.pause, request)


@router.post("/resume")
async def resume(request: Request) -> Response:
    return _apply(AsyncEngine.resume, request)


@router.post("/cancel")
async def cancel(request: Request) -> Response:
    return _apply(AsyncEngine.abort, request)


def _apply(action: Callable[[AsyncEngine, str], None], request: Request) -> Response:
    engine, client_id = Service.of(request).engine, request.path_params["id"]
    if engine.status(client_id) is None:
        raise HTTPError(
            404,
            f"No open request has the id {client_id!r:.200}: it has ended, or never began. Use the "
            "id of a completion that is under way, with its prefix.",
            param="id",
            code="request_not_found",
        )
    action(engine, client_id)
    status = engine.status(client_id) or RequestStatus.CANCELLED
    return JSONResponse({"id": client_id, "object": "request", "status": status})
