"""A model's deployment: a `Relay` in each replica, with Ray's object store as its depot."""

import asyncio
import logging
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from stretto.cluster.layout import Group
from stretto.cluster.on_ray.autoscaling import QUEUE_LENGTH, autoscaling_config
from stretto.cluster.on_ray.router import ByName
from stretto.cluster.recipe import Whereabouts
from stretto.cluster.relay import Relay
from stretto.cluster.sessions import Logbook
from stretto.errors import ConfigError
from stretto.startup import find_any_model

_MOST_CALLS = 10_000  # each front has up to three open


class ObjectStore:
    async def put(self, part: Any) -> Any:
        return await asyncio.to_thread(ray.put, part)

    async def get(self, ticket: Any) -> Any:
        return await ticket


class Replica:
    async def __init__(self, group: Group, whereabouts: Whereabouts) -> None:  # type: ignore[misc]
        self._version = group.version
        whereabouts.enter()
        logger = logging.getLogger("stretto")
        logger.addHandler(logbook := Logbook())
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
        self._relay = await asyncio.to_thread(
            lambda: Relay(find_any_model(group.wanted), ObjectStore(), logbook)
        )
        self._relay.supervisor.attach()

    async def answer(self, _: str | None, method: str, *arguments: Any) -> Any:
        """The first argument is for the router."""
        return await getattr(self._relay, method)(*arguments)

    async def introduce(self, _: None) -> tuple[str, Any]:
        return self._version, await self._relay.describe()

    async def check_health(self) -> None:
        await self._relay.describe()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {QUEUE_LENGTH: self._relay.queue_length}

    def __del__(self) -> None:
        if relay := getattr(self, "_relay", None):
            relay.close()


def bind_group(group: Group, whereabouts: Whereabouts) -> Any:
    custom = dict(group.resources)
    names = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    actor: dict[str, Any] = {names[key]: custom.pop(key) for key in names.keys() & custom.keys()}
    size: dict[str, Any] = {"num_replicas": group.replicas}
    if group.autoscaling:
        size = {"autoscaling_config": autoscaling_config(group.autoscaling)}
    try:
        deployment = serve.deployment(
            Replica,
            name=group.name,
            ray_actor_options=actor | {"resources": custom},
            max_ongoing_requests=_MOST_CALLS,
            request_router_config=RequestRouterConfig(request_router_class=ByName),
            max_constructor_retry_count=2,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,  # its requests have moved
            logging_config={"enable_access_log": False},
            **size,
        )
    except ValueError as error:
        raise ConfigError(f"Ray refuses the deployment {group.name}: {error}") from error
    return deployment.bind(group, whereabouts)
