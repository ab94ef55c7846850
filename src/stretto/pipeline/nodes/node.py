"""What a graph needs from a stage, and what the kinds share."""

import asyncio
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import AbstractContextManager, aclosing
from typing import Any, Generic, TypeVar

from stretto.engine.request import AdapterSource
from stretto.errors import RequestError, cancelled
from stretto.front.async_engine import AsyncEngine
from stretto.front.jobs import OpenJob
from stretto.front.record import RequestRecord
from stretto.media.values import ValueType
from stretto.outputs import OmniRequestOutput, RequestStatus
from stretto.pipeline.leg import Input, Leg
from stretto.pipeline.spec import suggest
from stretto.stages.jobs import Piece
from stretto.startup import Engine

_P = TypeVar("_P")

Pieces = AsyncGenerator[OmniRequestOutput, None]

UNKNOWN_PARAM = "unknown_parameter"  # a code too, as at OpenAI


class Node(ABC, Generic[_P]):
    engine: Engine
    takes: tuple[ValueType, ...]
    gives: tuple[ValueType, ...]  # the first unless an edge asks for another
    takes_pieces = False  # it can start before its input has ended
    streams_by_default = False
    adapter: str | None = None  # the name of the one that its stage has in `lora`

    @abstractmethod
    def read_params(self, given: Mapping[str, Any]) -> _P:
        """Raises a `RequestError` that names the key."""

    @abstractmethod
    def run(self, leg: Leg, params: _P) -> Pieces:
        """Yields what is new. If no piece says that it is finished, the run adds one that does."""

    def needs_input(self, params: _P) -> bool:
        return True


def check_keys(given: Mapping[str, Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            problem = f"{key!s:.80} is not one of its params. {suggest(key, known)}"
            raise RequestError(problem, key, UNKNOWN_PARAM)


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def values_of(inputs: list[Input], kind: ValueType) -> list[Any]:
    return [each.value for each in inputs if each.kind == kind]


def text_of(inputs: list[Input]) -> str:
    """Several inputs' texts are a line each, in the order in which the stage names them."""
    return "\n".join(text for text in values_of(inputs, "text") if text.strip())


def adapter_of(engine: AsyncEngine) -> AdapterSource | None:
    """A stage runs with the adapter that it names. This reads files."""
    adapters = engine.intake.adapters
    return adapters.find(next(iter(adapters.named), None))


def steering(leg: Leg, engine: AsyncEngine) -> AbstractContextManager[None]:
    """For work that was submitted under the leg's key."""
    return leg.steering(lambda paused: (engine.pause if paused else engine.resume)(leg.key))


def raise_if_ended_early(record: RequestRecord) -> None:
    if error := record.exception():
        raise error
    if record.status is RequestStatus.CANCELLED:
        raise cancelled()


async def converse(
    leg: Leg, job: OpenJob, pack: Callable[[list[Input]], list[Piece]]
) -> AsyncGenerator[Piece, None]:
    """Feeds a job the leg's inputs as it asks for them, and yields what it makes."""

    async def feed() -> None:
        try:
            async with aclosing(leg.inputs()) as batches:
                async for inputs, is_last in batches:
                    for piece in pack(inputs):
                        job.feed(piece)
                    if is_last:
                        job.feed(None)
                    elif inputs:
                        await job.hungry()
        except Exception as error:
            job.fail(error)

    feeder = asyncio.create_task(feed())
    try:
        with job, leg.steering(job.set_paused):
            async for piece in job:
                yield piece
    finally:
        feeder.cancel()
