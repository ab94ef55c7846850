"""/v1/load_lora_adapter and /v1/unload_lora_adapter, with vLLM's bodies and replies."""

import asyncio
from pathlib import Path
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from stretto.errors import RequestError
from stretto.server.core.service import Service
from stretto.server.options import ServerOptions
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.router import Router
from stretto.server.served.catalogue import Catalogue
from stretto.server.served.model import ServedModel

router = Router()

_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
Loaded = tuple[str, str, str]  # an adapter that a client has loaded: its name, model and folder


class LoadBody(msgspec.Struct, frozen=True):
    lora_name: _Text
    lora_path: _Text
    load_inplace: bool = False
    model: str | None = None  # by default, the first that was named at start-up


class UnloadBody(msgspec.Struct, frozen=True):
    lora_name: _Text


def is_offered(options: ServerOptions) -> bool:
    return options.lora_dir is not None


@router.post("/v1/load_lora_adapter")
async def load_adapter(request: Request) -> Response:
    service = Service.of(request)
    catalogue = service.catalogue
    body = read_body(await receive_fields(request), LoadBody)
    await catalogue.refresh()
    _refuse_the_model_itself(catalogue, body.lora_name)
    entry = await catalogue.named(body.model or _first_model(catalogue))
    if entry.parent or not isinstance(base := await catalogue.load(entry), ServedModel):
        raise RequestError(f"{entry.name} cannot take an adapter. Name a model that can.", "model")
    model = base.with_adapter(body.lora_name, Path(body.lora_path), service.options.lora_dir)
    with catalogue.hold(base):
        await asyncio.to_thread(model.source, "lora_path")
        if model.name in catalogue.models and not body.load_inplace:
            raise RequestError(
                f"The adapter {model.name!r:.200} has already been loaded. Unload it first, or set "
                "load_inplace to true.",
                "lora_name",
            )
        loading = [(model.name, base.name, body.lora_path)]
        await service.fronts.ask_others(adopt, loading, needs_all=True)
        catalogue.add_adapter(model)
    return PlainTextResponse(f"Success: LoRA adapter '{model.name}' added successfully.")


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(request: Request) -> Response:
    """Only the name goes. An open request carries its own adapter, and so it finishes."""
    service = Service.of(request)
    catalogue = service.catalogue
    name = read_body(await receive_fields(request), UnloadBody).lora_name
    _refuse_the_model_itself(catalogue, (await catalogue.named(name, "lora_name")).name)
    await service.fronts.ask_others(forget, name, needs_all=True)
    catalogue.remove_adapter(name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


async def adopt(service: Service, adapters: list[Loaded]) -> None:
    """Another front has checked them."""
    for name, base_name, folder in adapters:
        if isinstance(base := service.catalogue.models.get(base_name), ServedModel):
            model = base.with_adapter(name, Path(folder), service.options.lora_dir)
            service.catalogue.add_adapter(model)


async def forget(service: Service, name: str) -> None:
    service.catalogue.remove_adapter(name)


async def loaded(service: Service) -> list[Loaded]:
    models = service.catalogue.models.values()
    chosen = (each for each in models if isinstance(each, ServedModel) and each.lora_dir)
    return [(each.name, str(each.parent), str(each.adapter)) for each in chosen]


async def catch_up(service: Service) -> None:
    """For a front that starts beside others."""
    for adapters in await service.fronts.ask_others(loaded):
        await adopt(service, adapters)


def _first_model(catalogue: Catalogue) -> str:
    if catalogue.first_name is None:
        raise RequestError("Set model to the one that the adapter is for.", "model")
    return catalogue.first_name


def _refuse_the_model_itself(catalogue: Catalogue, name: str) -> None:
    if (entry := catalogue.entries.get(name)) and not entry.parent:
        raise RequestError(
            f"lora_name is {name!r:.200}, which is the model itself. Give an adapter's name.",
            "lora_name",
        )
