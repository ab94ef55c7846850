"""Puts the routes together. Each module in `routes` has a `router`, and may set these flags:

`IS_PUBLIC`: it needs no key. `IS_CONTROL`: it is answered even when the server is full or stopping.
`is_offered(options)`: whether this server has it at all.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

from fastapi import Depends, FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stretto.server import routes
from stretto.server.core.service import Service
from stretto.server.gate import Gate, require_key, require_room
from stretto.server.options import ServerOptions
from stretto.server.sending.errors import ERROR_HANDLERS
from stretto.server.sending.responses import ID_HEADERS
from stretto.version import __version__


def route_families(options: ServerOptions) -> list[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(routes.__path__))
    families = (import_module(f"{routes.__name__}.{name}") for name in names)
    return [each for each in families if getattr(each, "is_offered", bool)(options)]


def build_app(service: Service) -> ASGIApp:
    app = FastAPI(
        title="Stretto", version=__version__, openapi_url=None, exception_handlers=ERROR_HANDLERS
    )
    app.state.service = service
    for family in route_families(service.options):
        checks = [] if getattr(family, "IS_PUBLIC", False) else [Depends(require_key)]
        checks += [] if getattr(family, "IS_CONTROL", False) else [Depends(require_room)]
        app.include_router(family.router, dependencies=checks)
    gate = Gate(app, service)
    if not (origins := service.options.allowed_origins):
        return gate
    exposed = [*ID_HEADERS, "retry-after", "x-should-retry"]
    return CORSMiddleware(gate, origins, ["*"], ["*"], expose_headers=exposed)
