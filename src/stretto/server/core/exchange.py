"""One HTTP request, from its arrival to its last byte: whose it is, and what it has set going."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, Self

from starlette.requests import Request
from starlette.types import Scope

from stretto.front.async_engine import AsyncEngine
from stretto.front.submission import Follow, Submission
from stretto.front.tasks import Use
from stretto.models.model import Task
from stretto.outputs import RequestMetrics, RequestStatus
from stretto.pipeline.graph import Graph
from stretto.pipeline.request import PipelineRequest
from stretto.pipeline.run import Run
from stretto.server.core.guard import Key
from stretto.server.core.work import ModelWork, RunWork, Work
from stretto.server.limits import check_sizes
from stretto.server.sending.errors import ERROR_KEY, HTTPError
from stretto.server.sending.responses import ID_KEY
from stretto.server.served.model import Served, ServedGraph, ServedModel

if TYPE_CHECKING:
    from stretto.server.core.service import Service

SCOPE_KEY = "stretto.exchange"


class NamedBody(Protocol):
    @property
    def request_id(self) -> str | None: ...


@dataclass(frozen=True)
class Tokens:
    prompt: int
    cached: int
    completion: int

    @classmethod
    def of(cls, metrics: Sequence[RequestMetrics]) -> Self:
        return cls(
            prompt=sum(each.input_tokens for each in metrics),
            cached=sum(each.cached_tokens for each in metrics),
            completion=sum(each.output_tokens for each in metrics),
        )


class Exchange:
    """Routes reach models only through it, so that nothing escapes its key's bounds or the log."""

    def __init__(self, service: "Service", scope: Scope) -> None:
        self.service = service
        self.request = Request(scope)  # for its headers: the body is the route's
        self.arrived_at_s = time.monotonic()
        self.key: Key | None = None
        self.id: str | None = None  # its reply's, by which its client controls it
        self.model_name: str | None = None
        self.work: Work | None = None
        self.input_bytes = 0  # of its JSON and its resized pixels
        self.status_code: int | None = None
        self.is_abandoned = False  # its client hung up
        self.is_cancelled = False
        self.held = ExitStack()  # closed when it ends
        self._is_paused = False
        self._read = asyncio.Event()  # its client keeps up with what it is sent
        self._read.set()
        scope[SCOPE_KEY] = self
        # Or its prompt and pixels would stay while the connection does, and then in a cycle.
        self.held.callback(scope.pop, SCOPE_KEY)

    @staticmethod
    def of(request: Request | Scope) -> "Exchange":
        exchange: Exchange = request[SCOPE_KEY]
        return exchange

    @property
    def error(self) -> HTTPError | None:
        """Also one that was sent inside a stream."""
        return self.request.scope.get(ERROR_KEY)

    @property
    def route(self) -> str:
        """The pattern that its path matched. Unlike paths, there are only a few."""
        return getattr(self.request.scope.get("route"), "path", "other")

    @property
    def status(self) -> RequestStatus | None:
        """`None` if its work has ended."""
        if self.work is not None:
            return self.work.status
        if self.is_cancelled:
            return None
        return RequestStatus.PAUSED if self._is_paused else RequestStatus.QUEUED

    def name(self, prefix: str, body: NamedBody) -> str:
        """Gives it its id. As in vLLM, the client may choose the part after the prefix.

        A hyphen follows the prefix, unless that ends in an underscore.
        """
        if self.id is None:
            own = body.request_id or self.request.headers.get("x-request-id") or uuid.uuid4().hex
            check_sizes({"request_id": own})
            self.id = f"{prefix}{'' if prefix.endswith('_') else '-'}{own}"
            self.request.scope[ID_KEY] = self.id
        return self.id

    def salt(self, cache_salt: str | None) -> str | None:
        """No salt that one key sends can equal another's."""
        return cache_salt if self.key is None else ascii((self.key.digest, cache_salt))

    async def find(self, name: str | None, use: Use) -> Served:
        """The model stays loaded until this ends."""
        catalogue = self.service.catalogue
        model = await catalogue.find(name, use)
        self.held.enter_context(catalogue.hold(model))
        self.model_name = model.name
        self.service.metrics.follow(catalogue.models.values())
        return model

    async def model(self, name: str | None, task: Task) -> ServedModel:
        model = await self.find(name, task)
        assert isinstance(model, ServedModel)
        return model

    async def graph(self, name: str | None, use: Use) -> ServedGraph:
        model = await self.find(name, use)
        assert isinstance(model, ServedGraph)
        return model

    def follow(self, engine: AsyncEngine) -> Follow:
        """To be given to the engine with each submission."""
        work = ModelWork(engine)

        def add(submission: Submission) -> None:
            work.submissions.append(submission)
            self._begin(work)

        return add

    def run(self, graph: Graph, request: PipelineRequest) -> Run:
        runs = self.service.runs
        run = runs.start(graph, replace(request, cache_salt=self.salt(request.cache_salt)))
        self._begin(RunWork(runs, run))
        return run

    def set_paused(self, paused: bool) -> None:
        self._is_paused = paused
        self._steer()

    def set_unread(self, unread: bool) -> None:
        (self._read.clear if unread else self._read.set)()
        self._steer()

    async def until_read(self) -> None:
        await self._read.wait()

    def cancel(self) -> None:
        self.is_cancelled = True
        self._steer()

    def _begin(self, work: Work) -> None:
        """Its client may have spoken already, while a model was loading or a picture was read."""
        self.work = work
        if self.is_cancelled or self._is_paused:
            self._steer()

    def _steer(self) -> None:
        if self.work is None:
            return
        if self.is_cancelled:
            self.work.cancel()
        else:
            self.work.set_paused(self._is_paused, not self._read.is_set())
