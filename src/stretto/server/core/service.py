"""All that one server has: its models, its open requests, its guard, and those who watch it."""

import time
from typing import TYPE_CHECKING, Any

from starlette.requests import Request

from stretto.media.images.access import Access
from stretto.pipeline.runs import Runs
from stretto.server.core.fronts import Fronts, Question, T
from stretto.server.core.guard import Guard
from stretto.server.core.traffic import Traffic
from stretto.server.options import ServerOptions
from stretto.server.served.catalogue import Catalogue
from stretto.server.watch.log import log_request
from stretto.server.watch.metrics import Metrics
from stretto.server.watch.summary import Summary

if TYPE_CHECKING:
    from stretto.server.watch.traces import Traces


class Service:
    def __init__(
        self, catalogue: Catalogue, options: ServerOptions, fronts: Fronts | None = None
    ) -> None:
        config = catalogue.config
        self.catalogue = catalogue
        self.fleet = catalogue.fleet
        self.options = options
        self.fronts = fronts or Fronts()
        self.guard = Guard(options)
        self.access = Access.of(config)
        self.traffic = Traffic(self._most_open)
        self.runs = Runs(config.pause_timeout)
        self.created = int(time.time())
        self.metrics = Metrics()
        self.metrics.follow(catalogue.models.values())
        self._traces = _open_traces(options.otlp_traces_endpoint)
        self._kept: dict[type, Any] = {}

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    def kept(self, kind: type[T]) -> T:
        """This server's one instance of `kind`, for what a route remembers between requests."""
        if kind not in self._kept:
            self._kept[kind] = kind()
        instance: T = self._kept[kind]
        return instance

    async def everywhere(self, question: Question[..., T], *arguments: Any) -> list[T]:
        """The answer of each front, and first that of this one."""
        own = await question(self, *arguments)
        return [own, *await self.fronts.ask_others(question, *arguments)]

    def report(self, summary: Summary) -> None:
        self.metrics.record(summary)
        log_request(summary)
        if self._traces is not None:
            self._traces.record(summary)

    def close(self) -> None:
        """Sends the spans that are left."""
        if self._traces is not None:
            self._traces.close()

    def _most_open(self) -> int:
        running = self.catalogue.config.max_num_seqs * self.fleet.replicas
        return running + self.options.max_queue - self.fronts.open_elsewhere


def _open_traces(endpoint: str | None) -> "Traces | None":
    if endpoint is None:
        return None
    from stretto.server.watch.traces import Traces

    return Traces(endpoint)
