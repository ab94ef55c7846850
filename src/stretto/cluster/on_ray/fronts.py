"""Lets the replicas of the front's deployment act as one server."""

import asyncio
import logging
import time
from typing import Any, cast

from ray import serve

from stretto.cluster.dispatcher import Dispatcher
from stretto.cluster.on_ray.directory import apart
from stretto.cluster.pool import HEARSAY_S, News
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
        self._heard: dict[str, tuple[float, int]] = {}  # by front: when, and its open requests

    @property
    def open_elsewhere(self) -> int:
        oldest_s = time.monotonic() - HEARSAY_S
        self._heard = {front: each for front, each in self._heard.items() if each[0] > oldest_s}
        return sum(count for _, count in self._heard.values())

    def hear(self, front: str, open_there: int, news: dict[str, News]) -> None:
        self._heard[front] = time.monotonic(), open_there
        self._dispatcher.hear(front, news)

    async def ask_others(
        self, question: Question[..., T], *arguments: Any, needs_all: bool = False
    ) -> list[T]:
        if not _count_others():
            return []
        try:
            asked = apart(self._handle.broadcast, "answer", self.name, question, arguments)
            replies = await asked.results_async(timeout_s=_ANSWER_S, return_exceptions=True)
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
            await asyncio.sleep(min(_TELL_S * _count_others(), _REPEAT_S) or _REPEAT_S)
            news = self._dispatcher.tell()
            load = len(traffic), [each.loads for each in news.values() if each.loads]
            is_due = any(load) and time.monotonic() - told_at_s > _REPEAT_S
            if is_due or load != told or any(each.routed for each in news.values()):
                told, told_at_s = load, time.monotonic()
                await self.ask_others(hear, self.name, len(traffic), news)


async def hear(service: Service, front: str, open_there: int, news: dict[str, News]) -> None:
    cast(ServeFronts, service.fronts).hear(front, open_there, news)


def _count_others() -> int:
    return max(int(serve.get_replica_context().world_size) - 1, 0)
