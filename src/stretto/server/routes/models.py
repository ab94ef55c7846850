"""/v1/models: what is served."""

from typing import Any

from fastapi import APIRouter, Request, Response

from stretto.server.responses import JSONResponse
from stretto.server.service import Service

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    service = Service.of(request)
    return JSONResponse({"object": "list", "data": [_describe(service, service.model_name)]})


@router.get("/v1/models/{model:path}")  # a hub id has a slash in it
async def get_model(request: Request) -> Response:
    if not (model := request.path_params["model"]):
        return await list_models(request)
    return JSONResponse(_describe(Service.of(request), model))


def _describe(service: Service, model: str) -> dict[str, Any]:
    return {
        "id": model,
        "object": "model",
        "created": service.created,
        "owned_by": "stretto",
        "max_model_len": service.engine_for(model).intake.info.max_model_len,
    }
