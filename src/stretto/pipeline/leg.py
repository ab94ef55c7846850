"""One request at one stage: its inputs as they arrive, and the means to pause its work."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from stretto.config import format_bytes
from stretto.errors import StageError
from stretto.front.prompts import Message
from stretto.media.values import ValueType, join, read_value, size_bytes
from stretto.outputs import RequestMetrics
from stretto.pipeline.channel import Channel
from stretto.pipeline.request import PipelineRequest
from stretto.pipeline.spec import REQUEST

MOST_WHOLE_BYTES = 2**30  # of all that is gathered for a reader who waits for the end


@dataclass(frozen=True, eq=False)
class Edge:
    name: str  # as a user's stage with several inputs knows it
    source: str
    sends: ValueType
    gives: ValueType  # after the transform
    stream: bool
    transform: Callable[[Any], Any] | None


class Input(NamedTuple):
    name: str
    kind: ValueType
    value: Any  # never empty


class Leg:
    def __init__(
        self,
        request: PipelineRequest,
        priority: int,
        edges: list[Edge],
        wanted: Collection[ValueType],
    ) -> None:
        self.request = request
        self.priority = priority
        self.wanted = wanted  # by the stages that read this one
        self.key = uuid.uuid4().hex  # names its work in an engine, as a client's id could not
        self.channels: dict[Edge, Channel[Any]] = {edge: Channel() for edge in edges}
        self.messages: list[Message] = []  # what a chat stage reads before its input
        self.exchange: list[Message] = []  # its question and its answer, once that is whole
        self.began_at_s = time.monotonic()
        self.has_upstream = any(edge.source != REQUEST for edge in edges)
        self.unsent_bytes = 0  # of a final output that is wanted whole
        self._holds: set[str] = set()
        self._set_paused: Callable[[bool], None] | None = None

    async def inputs(self) -> AsyncGenerator[tuple[list[Input], bool], None]:
        """Yields what has come, and whether that is the last. Whole inputs come all at once."""
        if not any(edge.stream for edge in self.channels):
            async with asyncio.TaskGroup() as group:
                wholes = [group.create_task(_gather(*each)) for each in self.channels.items()]
            yield [each for whole in wholes for each in whole.result()], True
            return
        ((edge, channel),) = self.channels.items()
        is_last = False
        while not is_last:
            pieces = await channel.take()
            is_last = channel.is_drained
            yield await _deliver(edge, pieces), is_last

    async def whole(self) -> list[Input]:
        """For a stage whose edges do not stream."""
        (inputs,) = [inputs async for inputs, _ in self.inputs()]
        self.began_at_s = time.monotonic()
        return inputs

    @contextmanager
    def steering(self, set_paused: Callable[[bool], None]) -> Iterator[None]:
        """Inside, `set_paused` hears whenever the work should stop or go on."""
        self._set_paused = set_paused
        try:
            if self._holds:
                set_paused(True)
            yield
        finally:
            self._set_paused = None

    def hold(self, reason: str, is_held: bool) -> None:
        """It is paused for as long as any reason stands."""
        was_paused = bool(self._holds)
        (self._holds.add if is_held else self._holds.discard)(reason)
        if self._set_paused is not None and was_paused != bool(self._holds):
            self._set_paused(not was_paused)

    def metrics(self) -> RequestMetrics:
        """For a stage that counts no tokens."""
        return RequestMetrics(e2e_ms=1000 * (time.monotonic() - self.began_at_s))


def check_whole(nbytes: int, name: str) -> None:
    if nbytes > MOST_WHOLE_BYTES:
        raise StageError(
            f"{name} has made over {format_bytes(MOST_WHOLE_BYTES)}, which is too much to hold "
            "whole. Stream it."
        )


async def _gather(edge: Edge, channel: Channel[Any]) -> list[Input]:
    pieces, nbytes = [], 0
    while taken := await channel.take():
        pieces += taken
        check_whole(nbytes := nbytes + sum(size_bytes(each) + 64 for each in taken), edge.source)
    return await _deliver(edge, [join(edge.sends, pieces)] if pieces else [])


async def _deliver(edge: Edge, values: list[Any]) -> list[Input]:
    if edge.transform is not None and values:
        values = await asyncio.to_thread(_transform, edge, values)
    return [Input(edge.name, edge.gives, value) for value in values if size_bytes(value)]


def _transform(edge: Edge, values: list[Any]) -> list[Any]:
    assert edge.transform is not None
    try:
        # A copy, since other readers of the source have the same value.
        results = [edge.transform(deepcopy(value)) for value in values]
        return [read_value(edge.gives, result) for result in results if result is not None]
    except BaseException as error:
        raise StageError(f"the transform of its input {edge.name} raised {error!r:.500}") from error
