"""The whole server as one Serve application: fronts behind Serve's proxies, and the models."""

import asyncio
import gc
import logging
from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from starlette.types import ASGIApp, Receive, Scope, Send

from stretto.cluster.arguments import Arguments
from stretto.cluster.connect import Connector
from stretto.cluster.layout import FRONT, Layout
from stretto.cluster.on_ray.directory import ServeDirectory
from stretto.cluster.on_ray.fronts import ServeFronts
from stretto.cluster.on_ray.replica import bind_group
from stretto.cluster.on_ray.session import cluster_room
from stretto.cluster.recipe import Whereabouts
from stretto.errors import EngineError
from stretto.front.threads import new_threads
from stretto.server.app import build_app
from stretto.server.core.fronts import Question
from stretto.server.core.guard import warn_if_exposed
from stretto.server.core.service import Service
from stretto.server.routes.adapters import catch_up
from stretto.server.served.catalogue import Catalogue

_MOST_CALLS = 100_000  # a front has its own limit, and answers past that with 429

Handle = tuple[Any, str]  # Serve's, and the version of the replicas that were deployed with it


class Front:
    async def __init__(  # type: ignore[misc]
        self, arguments: Arguments, whereabouts: Whereabouts, handles: Mapping[str, Handle]
    ) -> None:
        whereabouts.enter()
        logger = logging.getLogger("stretto")
        logger.handlers = logging.getLogger("ray.serve").handlers  # they follow `logging_config`
        logger.setLevel(logging.getLogger("ray.serve").level)
        logger.propagate = False
        asyncio.get_running_loop().set_default_executor(new_threads())
        lineup = arguments.recipe.lineup()
        options = arguments.options(_get_global_client().http_config.host)
        warn_if_exposed(options)
        connector = await asyncio.to_thread(Connector, Layout.of(lineup, arguments.scale))
        directories = {name: ServeDirectory(*handle) for name, handle in handles.items()}
        fleet = await asyncio.to_thread(connector.connect, directories)
        fleet.attach()
        self._dispatcher = connector.dispatcher
        self._fronts = ServeFronts(self._dispatcher)
        self._service = Service(Catalogue(lineup, fleet, options), options, self._fronts)
        self._telling = asyncio.create_task(self._fronts.keep_telling(self._service.traffic))
        gc.freeze()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _Entrance(self._service)

    async def answer(self, asker: str, question: Question[..., Any], arguments: Any) -> list[Any]:
        return [] if asker == self._fronts.name else [await question(self._service, *arguments)]

    async def check_health(self) -> None:
        if self._dispatcher.is_outdated:
            raise EngineError("The replicas now have another model than this front began with.")

    async def __del__(self) -> None:
        if hasattr(self, "_telling"):
            self._telling.cancel()
            self._service.close()
            await self._dispatcher.leave()


class _Entrance:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._app = build_app(service)
        self._caught_up: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # Only by its first request is a front sure to be told of all that happens later.
            self._caught_up = self._caught_up or asyncio.create_task(catch_up(self._service))
            await asyncio.shield(self._caught_up)
            await self._app(scope, receive, send)


def bind_application(arguments: Arguments) -> Any:
    layout = Layout.of(arguments.recipe.lineup(), arguments.scale).fitted(cluster_room())
    whereabouts = Whereabouts()
    front = serve.deployment(
        serve.ingress()(Front),
        name=FRONT,
        num_replicas=arguments.fronts,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_MOST_CALLS,
        max_constructor_retry_count=2,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=max(arguments.options().drain_timeout, 1),
        logging_config={"enable_access_log": False},  # it writes its own
    )
    groups = {g.name: (bind_group(g, whereabouts), g.version) for g in layout.groups}
    return front.bind(arguments, whereabouts, groups)
