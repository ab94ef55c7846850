"""The probes. They need no key, and never wait for the worker."""

from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import EngineError
from stretto.server.core.service import Service
from stretto.server.router import Router
from stretto.server.sending.responses import JSONResponse

IS_PUBLIC = True

router = Router()


@router.get("/health", head=True)
async def health(request: Request) -> Response:
    """Fails only if the server must be started again."""
    if failure := Service.of(request).fleet.failure:
        raise EngineError(failure)
    return JSONResponse({"status": "ok"})


@router.get("/ready", head=True)
async def ready(request: Request) -> Response:
    """Fails while new requests had better go elsewhere."""
    service = Service.of(request)
    service.traffic.refuse_if_draining()
    if not service.fleet.is_ready:
        raise EngineError(service.fleet.failure or "The worker is starting again.")
    return JSONResponse({"status": "ok"})
