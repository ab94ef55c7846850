"""What every route needs to know: the model being served, and who may use it."""

import secrets
import time
from dataclasses import dataclass, field

from starlette.requests import Request

from stretto.front.async_engine import AsyncEngine
from stretto.server.errors import HTTPError


@dataclass(frozen=True)
class Service:
    engine: AsyncEngine
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    created: int = field(default_factory=lambda: int(time.time()))

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    def engine_for(self, model: str | None) -> AsyncEngine:
        """A request that names no model gets the only one."""
        if model and model != self.model_name:
            raise HTTPError(
                404,
                f"The model {model!r:.200} is not served here. Known models: {self.model_name}.",
                param="model",
                code="model_not_found",
            )
        return self.engine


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
