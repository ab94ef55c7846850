"""/v1/models: what is served, in a shape that both OpenAI's and Anthropic's clients read."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from stretto.server.core.service import Service
from stretto.server.demand.offer import Offer
from stretto.server.router import Router
from stretto.server.sending.responses import JSONResponse
from stretto.server.served.choice import Entry
from stretto.server.served.model import ServedModel

router = Router()


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    service = Service.of(request)
    await service.catalogue.refresh()
    models = [_describe(service, model) for model in service.catalogue.entries.values()]
    first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
    page = {"has_more": False, "first_id": first, "last_id": last}
    return JSONResponse({"object": "list", "data": models, **page})


@router.get("/v1/models/{model:path}")  # a hub id has a slash in it
async def get_model(request: Request) -> Response:
    if not (name := request.path_params["model"]):
        return await list_models(request)
    service = Service.of(request)
    return JSONResponse(_describe(service, await service.catalogue.named(name)))


def _describe(service: Service, model: Entry) -> dict[str, Any]:
    length = model.engine.intake.info.max_model_len if isinstance(model, ServedModel) else None
    abilities = model.abilities
    return {
        "id": model.name,
        "object": "model",
        "created": service.created,
        "owned_by": "stretto",
        "parent": model.parent,
        "max_model_len": length,
        "tasks": abilities.tasks,
        "input_modalities": abilities.inputs,
        "output_modalities": abilities.outputs,
        "loaded": not isinstance(model, Offer),
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(service.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": length,
    }
