"""What every route needs to know: the models being served, and who may use it."""

import secrets
import time
from pathlib import Path

from starlette.requests import Request

from stretto.front.async_engine import AsyncEngine
from stretto.server.errors import HTTPError
from stretto.server.model import ServedModel


class Service:
    def __init__(
        self,
        engine: AsyncEngine,
        model_name: str,
        api_key: str | None = None,
        lora_dir: Path | None = None,
    ) -> None:
        self.engine = engine
        self.model_name = model_name
        self.api_key = api_key
        self.lora_dir = lora_dir
        self.created = int(time.time())
        folders = {model_name: None, **engine.intake.adapters.named}
        self.models = {name: ServedModel(name, folder) for name, folder in folders.items()}

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    def model(self, name: str | None, field: str = "model") -> ServedModel:
        """A request that names no model gets the model itself, with no adapter."""
        if model := self.models.get(name or self.model_name):
            return model
        raise HTTPError(
            404,
            f"The model {name!r:.200} is not served here. Known models: {', '.join(self.models)}.",
            param=field,
            code="model_not_found",
        )


async def require_key(request: Request) -> None:
    key = Service.of(request).api_key
    if key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Header values arrive decoded as Latin-1, which gives their bytes back unchanged.
    is_right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
    if scheme.lower() != "bearer" or not is_right:
        raise HTTPError(
            401,
            "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`.",
            code="invalid_api_key",
        )
