"""Puts the routes together. Each module in `routes` has a `router`, and may set these flags:

`IS_PUBLIC`: it needs no key. `IS_CONTROL`: it is answered even when the server is full or stopping.
`is_offered(options)`: whether this server has it at all.
"""

import pkgutil
from importlib import import_module
from types import ModuleType

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stretto.server import routes
from stretto.server.core.service import Service
from stretto.server.gate import Gate, guarded
from stretto.server.options import ServerOptions
from stretto.server.sending.errors import ERROR_HANDLERS
from stretto.server.sending.responses import ID_HEADERS


def route_families(options: ServerOptions) -> list[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(routes.__path__))
    families = (import_module(f"{routes.__name__}.{name}") for name in names)
    return [each for each in families if getattr(each, "is_offered", bool)(options)]


def build_app(service: Service) -> ASGIApp:
    declared = [
        guarded(
            route,
            needs_key=not getattr(family, "IS_PUBLIC", False),
            needs_room=not getattr(family, "IS_CONTROL", False),
        )
        for family in route_families(service.options)
        for route in family.router.routes
    ]
    app = Starlette(routes=declared, exception_handlers=ERROR_HANDLERS)
    app.state.service = service
    gate = Gate(app, service)
    if not (origins := service.options.allowed_origins):
        return gate
    exposed = [*ID_HEADERS, "retry-after", "x-should-retry"]
    return CORSMiddleware(gate, origins, ["*"], ["*"], expose_headers=exposed)
