"""Lets the replicas of the front's deployment act as one server."""

import asyncio
import logging
import time
from typing import Any, cast

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from stretto.cluster.dispatcher import Dispatcher
from stretto.cluster.hearsay import Hearsay
from stretto.cluster.on_ray.directory import apart
from stretto.cluster.pool import News
from stretto.errors import EngineError
from stretto.server.core.fronts import Fronts, Question, T
from stretto.server.core.service import Service
from stretto.server.core.traffic import Traffic

logger = logging.getLogger("stretto")

_ANSWER_S = 5
_TELL_S = 0.1  # for each other front, so that more of them cost each no more
_REPEAT_S = 2  # while it has any load, since the others stop believing it


class ServeFronts(Fronts):
    def __init__(self, dispatcher: Dispatcher) -> None:
        context = serve.get_replica_context()
        self.name = context.replica_tag
        self._dispatcher = dispatcher
        self._handle = serve.get_deployment_handle(context.deployment, context.app_name)
        self._open_elsewhere = Hearsay[int]()
        # Only a first guess: Serve does not tell a replica when that number changes.
        self._others: int = context.world_size - 1

    @property
    def open_elsewhere(self) -> int:
        return sum(self._open_elsewhere.recent())

    def hear(self, front: str, open_there: int, news: dict[str, News]) -> None:
        self._open_elsewhere.hear(front, open_there)
        self._dispatcher.hear(front, news)

    async def ask_others(
        self, question: Question[..., T], *arguments: Any, needs_all: bool = False
    ) -> list[T]:
        try:
            replies = await self._broadcast(question, arguments)
        except DeploymentUnavailableError:
            return []  # this one is stopping, and none has taken its place yet
        except Exception as error:
            replies = [error]
        for failure in (each for each in replies if isinstance(each, BaseException)):
            logger.warning("Another front did not answer: %.300r", failure)
            if needs_all:
                raise EngineError("Not every front could be told of this. Send it again.")
        return [answer for each in replies if isinstance(each, list) for answer in each]

    async def keep_telling(self, traffic: Traffic) -> None:
        told: tuple[int, list[dict[str, int]]] = (0, [])
        told_at_s = 0.0
        while True:
            await asyncio.sleep(min(_TELL_S * self._others, _REPEAT_S) or _REPEAT_S)
            news = self._dispatcher.tell()
            load = len(traffic), [each.loads for each in news.values() if each.loads]
            is_due = any(load) and time.monotonic() - told_at_s > _REPEAT_S
            if is_due or load != told or any(each.routed for each in news.values()):
                told, told_at_s = load, time.monotonic()
                await self.ask_others(hear, self.name, len(traffic), news)

    async def _broadcast(self, question: Question[..., Any], arguments: Any) -> list[Any]:
        """Each has its own time. With Serve's one for all, a hung front would lose every reply."""
        asked = apart(self._handle.broadcast, "answer", self.name, question, arguments)
        calls = await asyncio.wait_for(asked._fetch_replica_results_async(), _ANSWER_S)
        self._others = len(calls) - 1
        replies = (asyncio.wait_for(call.get_async(), _ANSWER_S) for call in calls)
        return await asyncio.gather(*replies, return_exceptions=True)


async def hear(service: Service, front: str, open_there: int, news: dict[str, News]) -> None:
    cast(ServeFronts, service.fronts).hear(front, open_there, news)
