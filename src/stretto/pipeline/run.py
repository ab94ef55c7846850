"""One request on its way through a graph: a task for each stage, and channels between them."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import fields, replace
from functools import partial
from typing import Any

from stretto.errors import CANCELLED, EngineError, RequestError, StageError, StrettoError
from stretto.front.intake import check_options
from stretto.front.prompts import Message
from stretto.media.values import size_bytes
from stretto.outputs import FinishReason, OmniRequestOutput, RequestOutput, RequestStatus
from stretto.params import SamplingParams
from stretto.pipeline.channel import Channel
from stretto.pipeline.graph import Graph, Stage, read_params
from stretto.pipeline.history import recall
from stretto.pipeline.leg import Edge, Leg, check_whole
from stretto.pipeline.nodes.generate import GenerateNode
from stretto.pipeline.nodes.transcribe import TranscribeNode
from stretto.pipeline.pieces import is_preview, make_piece, merge, piece_bytes, value_of
from stretto.pipeline.request import PipelineRequest
from stretto.pipeline.spec import REQUEST, suggest

logger = logging.getLogger("stretto")

SPEECH_PRIORITY = -1  # of a request that is answered aloud, unless it gives its own


class Run:
    """Making one checks the request and starts it, on the running loop."""

    def __init__(self, graph: Graph, request: PipelineRequest, pause_timeout_s: float) -> None:
        self.request = request
        self.paused = False
        self.cancelled = False
        self.error: StrettoError | None = None
        self.latest: dict[str, OmniRequestOutput] = {}  # each stage's last piece so far
        self._graph = graph
        self._pause_timeout_s = pause_timeout_s
        self._finals = request.finals or [stage.name for stage in graph.finals]
        self._stages = graph.needed_by(self._finals)
        self._params = _read_all_params(graph, request.params, request.params_field_name)
        self._check_values()
        self.legs = self._make_legs()
        self._outputs: Channel[OmniRequestOutput] = Channel()
        self._unsent: dict[str, list[OmniRequestOutput]] = {name: [] for name in self._finals}
        self.task = asyncio.create_task(self._drive())
        self.task.add_done_callback(lambda _: self._close())

    @property
    def status(self) -> RequestStatus | None:
        """`None` once it has ended."""
        if self.cancelled or self.task.done():
            return None
        if self.paused:
            return RequestStatus.PAUSED
        return RequestStatus.DECODE if self.latest else RequestStatus.QUEUED

    @property
    def exchange(self) -> list[Message]:
        """What the answering stage was asked and what it said, once it has finished."""
        answerer = self._graph.answerer
        return self.legs[answerer.name].exchange if answerer and answerer.name in self.legs else []

    async def wait(self) -> None:
        """Until it has an output or has ended."""
        await self._outputs.wait()

    async def take(self) -> list[OmniRequestOutput]:
        """The outputs that have gathered, and none at the end. A failure is raised after them."""
        if not (outputs := await self._outputs.take()) and self.error is not None:
            raise self.error
        return outputs

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        for leg in self.legs.values():
            leg.hold("asked", paused)

    def cancel(self) -> None:
        """Each final stage that had not finished gives one last output, which says so."""
        if not self.task.done():
            self.cancelled = True
            self.task.cancel()

    def expire(self) -> None:
        logger.warning(
            "Request %.200r is cancelled: it was left paused or unread past pause_timeout (%g s).",
            self.request.request_id,
            self._pause_timeout_s,
        )
        self.cancel()

    def stop(self, reason: str) -> None:
        """Fails it, because the engine is going away."""
        if not self.task.done():
            self.error = EngineError(reason)
            self.task.cancel()

    def _check_values(self) -> None:
        values, takes, field = self.request.values, self._graph.takes, self.request.field_name
        for kind in values:
            if kind not in takes:
                raise RequestError(
                    f"{field} holds {kind}, but {self._graph.name} takes "
                    f"{' or '.join(takes) or 'no input'}. Leave it out.",
                    field,
                )
        first = [s for s in self._stages if all(edge.source == REQUEST for edge in s.edges)]
        prompted = [s for s in first if not s.node.needs_input(self._params[s.name])]
        if not values and not prompted:
            empty = "The last message" if field == "messages" else field
            raise RequestError(f"{empty} is empty. Give {' or '.join(takes)}.", field)
        for stage in () if values else prompted:
            if any(edge.sends == "image" for edge in stage.edges):
                how = "in an image_url part" if field == "messages" else "with --image or image="
                raise RequestError(
                    f"There is no image for {stage.name} to look at. Give one {how}.", field
                )

    def _make_legs(self) -> dict[str, Leg]:
        request, legs = self.request, {}
        if (priority := request.priority) is None:
            is_spoken = any(stage.node.gives[0] == "audio" for stage in self._stages)
            priority = SPEECH_PRIORITY if is_spoken else 0
        check_options(SamplingParams(), priority, request.cache_salt)
        edges = [edge for stage in self._stages for edge in stage.edges]
        for stage in self._stages:
            wanted = {edge.sends for edge in edges if edge.source == stage.name}
            legs[stage.name] = leg = Leg(request, priority, stage.edges, wanted)
            for edge, channel in leg.channels.items():
                if edge.source == REQUEST:
                    if edge.sends in request.values:
                        channel.put(request.values[edge.sends], 0)
                    channel.close()
        return legs

    async def _drive(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for stage in self._stages:
                    group.create_task(self._follow(stage))
        except* StrettoError as errors:
            error: Any = errors.exceptions[0]
            if getattr(error, "code", None) == CANCELLED:
                self.cancelled = True
            else:
                self.error = error

    async def _follow(self, stage: Stage) -> None:
        leg, last = self.legs[stage.name], None
        try:
            await self._remind(stage, leg)
            async with aclosing(stage.node.run(leg, self._params[stage.name])) as pieces:
                async for last in pieces:
                    await self._pass_on(stage, last)
            if last is None or not last.finished:
                await self._pass_on(stage, self._ending(stage, "stop"))
        except Exception as error:
            raise self._blame(stage, error) from error
        for _, channel in self._readers(stage):
            channel.close()

    async def _remind(self, stage: Stage, leg: Leg) -> None:
        if not isinstance(stage.node, GenerateNode):
            return
        is_told = stage is self._graph.answerer and self.request.system is not None
        if system := (self.request.system if is_told else stage.spec.system):
            leg.messages.append({"role": "system", "content": system})
        if stage.spec.remember:
            listeners = (
                partial(each.node.recall, leg, params=self._params[each.name])
                for each in self._graph.stages.values()
                if isinstance(each.node, TranscribeNode)
            )
            listen = next(listeners, None)
            leg.messages += await recall(self.request.history, listen, stage.node.sees)
        elif stage is self._graph.answerer:
            leg.messages += [each for each in self.request.history if each["role"] == "system"]

    async def _pass_on(self, stage: Stage, piece: OmniRequestOutput) -> None:
        self.latest[stage.name] = piece = self._label(stage, piece)
        channels, nbytes = list[Channel[Any]](), piece_bytes(piece)
        for edge, channel in () if is_preview(piece) else self._readers(stage):
            if size_bytes(value := value_of(piece, edge.sends)):
                channel.put(value, nbytes)
                channels.append(channel)
        if stage.name in self._unsent:
            self._send(stage, piece)
            channels.append(self._outputs)
        if not piece.finished and any(channel.is_full for channel in channels):
            await self._hold_until_read(self.legs[stage.name], channels)

    async def _hold_until_read(self, leg: Leg, channels: list[Channel[Any]]) -> None:
        leg.hold("unread", True)
        expiry = asyncio.get_running_loop().call_later(self._pause_timeout_s, self.expire)
        try:
            for channel in channels:
                await channel.room()
        finally:
            expiry.cancel()
        leg.hold("unread", False)

    def _send(self, stage: Stage, piece: OmniRequestOutput) -> None:
        leg, unsent = self.legs[stage.name], self._unsent[stage.name]
        unsent.append(piece)
        if self.request.stream or piece.finished:
            self._outputs.put(merge(unsent), piece_bytes(piece))
            unsent.clear()
        else:
            leg.unsent_bytes += piece_bytes(piece)
            check_whole(leg.unsent_bytes, stage.name)
        if piece.finished:
            del self._unsent[stage.name]

    def _close(self) -> None:
        try:
            for name in list(self._unsent) if self.cancelled else ():
                stage = self._graph.stages[name]
                self._send(stage, self._label(stage, self._ending(stage, "abort")))
        finally:
            self._outputs.close()

    def _readers(self, stage: Stage) -> list[tuple[Edge, Channel[Any]]]:
        edges = (each for leg in self.legs.values() for each in leg.channels.items())
        return [(edge, channel) for edge, channel in edges if edge.source == stage.name]

    def _ending(self, stage: Stage, reason: FinishReason) -> OmniRequestOutput:
        last = self.latest.get(stage.name)
        inner = last.request_output if last else None
        ending = make_piece(stage.node.gives[0], None, self.legs[stage.name].metrics(), reason)
        if not (isinstance(inner, RequestOutput) and inner.prompt_token_ids):
            return ending
        blank = ending.request_output
        assert isinstance(blank, RequestOutput)
        inner = replace(inner, outputs=blank.outputs, finished=True, status=blank.status)
        return replace(ending, request_output=inner)

    def _label(self, stage: Stage, piece: OmniRequestOutput) -> OmniRequestOutput:
        request_id, inner = self.request.request_id, piece.request_output
        if isinstance(inner, RequestOutput):
            inner = replace(inner, request_id=request_id)
        return replace(piece, request_id=request_id, stage_id=stage.name, request_output=inner)

    def _blame(self, stage: Stage, error: BaseException) -> StrettoError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, RequestError):
            return _refusal_by(stage, self._graph, error)
        if isinstance(error, EngineError) and stage.node.engine.failure:
            return error
        if not isinstance(error, StrettoError) or error.__cause__:
            logger.error("The stage %s failed.", stage.name, exc_info=error)
        cause = str(error) if isinstance(error, StrettoError) else repr(error)
        return StageError(f"The stage {stage.name} failed: {cause}")


def _refusal_by(stage: Stage, graph: Graph, error: RequestError) -> RequestError:
    message = str(error) if len(graph.stages) == 1 else f"In the stage {stage.name}: {error}"
    return RequestError(message, error.param, error.code)


def _read_all_params(graph: Graph, given: Mapping[str, Any], field: str) -> dict[str, Any]:
    for name in given:
        if name not in graph.stages:
            raise RequestError(
                f"{field} has {name!r:.80}, but its keys must be stages' names. "
                f"{suggest(name, graph.stages)}",
                field,
            )
    params = {}
    for name, stage in graph.stages.items():
        own = _as_mapping(name, given.get(name) or {})
        try:
            params[name] = read_params(stage, own)
        except RequestError as error:
            raise _refusal_by(stage, graph, error) from error
    return params


def _as_mapping(name: str, params: object) -> Mapping[str, Any]:
    """Of a `SamplingParams`, only what differs from the defaults."""
    if isinstance(params, SamplingParams):
        values = ((f.name, getattr(params, f.name)) for f in fields(params))
        return {key: value for key, value in values if value != getattr(SamplingParams(), key)}
    if not isinstance(params, Mapping):
        raise RequestError(
            f"The params of {name} must be a dict, but are {params!r:.80}.", "params"
        )
    return params
