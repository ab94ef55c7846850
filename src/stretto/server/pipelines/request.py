"""Reads a request for a chat completion as one for a pipeline."""

import asyncio
from collections import ChainMap
from functools import partial
from threading import Event
from typing import Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.pipeline.graph import Graph, Stage
from stretto.pipeline.messages import read_turn
from stretto.pipeline.nodes.diffuse import DiffuseNode
from stretto.pipeline.nodes.generate import GenerateNode
from stretto.pipeline.nodes.speak import SpeakNode
from stretto.pipeline.request import PipelineRequest
from stretto.server.core.exchange import Exchange
from stretto.server.core.guard import Key
from stretto.server.core.service import Service
from stretto.server.generation.chat_body import ChatBody, read_chat_params, read_template_kwargs
from stretto.server.generation.params import PLAIN_PARAMS
from stretto.server.generation.refusals import refuse_tools
from stretto.server.media.voices import Voice, choose_speaker, sound_format
from stretto.server.pipelines.reply import PipelineReply
from stretto.server.pipelines.spoken import SpokenAnswers, as_text, bare_ids
from stretto.server.reading.fields import Fields, read_body, without_nulls
from stretto.server.reading.unsupported import Refusals, refuse_listed
from stretto.server.sending.hang_up import unless_hung_up
from stretto.server.sending.run_delivery import RunDelivery
from stretto.server.served.model import ServedGraph

_NOT_SCORED = "a pipeline's answer is not scored"
_ONE_TURN = "a pipeline answers the user's last message"
_UNSUPPORTED: Refusals = {
    "n": ("a pipeline gives one answer", (1,)),
    "logprobs": (_NOT_SCORED, (False,)),
    "prompt_logprobs": (_NOT_SCORED, ()),
    "continue_final_message": (_ONE_TURN, (False,)),
    "add_generation_prompt": (_ONE_TURN, (True,)),
}
_UNDER_OTHER_NAMES = ("max_tokens", "extra_args", "structured_outputs", "thinking_token_budget")
_NO_WRITER = "no stage of this pipeline is a model that writes"
_NEED_A_WRITER: Refusals = {
    "max_tokens": (_NO_WRITER, ()),
    "stop": (_NO_WRITER, ([],)),
    "structured_outputs": (_NO_WRITER, (None,)),
}


class AudioOptions(msgspec.Struct, frozen=True):
    voice: Voice = None
    format: Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"] | None = None


class PipelineBody(msgspec.Struct, frozen=True, kw_only=True):
    modalities: list[Literal["text", "audio", "image"]] = []
    audio: AudioOptions | None = None
    stage_params: dict[str, dict[str, Any] | None] = {}


async def answer_by_pipeline(
    request: Request, client_id: str, model: ServedGraph, fields: Fields, body: ChatBody
) -> Response:
    exchange = Exchange.of(request)
    service, graph, own = exchange.service, model.graph, read_body(fields, PipelineBody)
    refuse_listed(fields, _UNSUPPORTED)
    refuse_tools(fields, "a pipeline has no tool calling, though its model has when asked by name")
    sources = _choose_sources(model, own)
    audio = own.audio or AudioOptions()
    params = _read_params(graph, fields, body, own)
    if "audio" in sources and isinstance(node := (stage := sources["audio"]).node, SpeakNode):
        speaker = choose_speaker(audio.voice, node.traits, "audio")
        params[stage.name] = speaker | params.get(stage.name, {})
    ids = bare_ids(body.messages)
    texts = await service.everywhere(recall, exchange.key, ids) if ids else []
    messages, abandoned = as_text(body.messages, ChainMap(*texts)), Event()
    reading = asyncio.to_thread(read_turn, messages, service.access, abandoned)
    try:
        (system, history), values = await unless_hung_up(request.receive, reading)
    finally:
        abandoned.set()
    run = exchange.run(
        graph,
        PipelineRequest(
            request_id=client_id,
            values=values,
            field_name="messages",
            params=params,
            params_field_name="stage_params",
            system=system,
            history=history,
            finals=[stage.name for stage in sources.values()],
            stream=body.stream,
            priority=fields.get("priority"),
            cache_salt=body.cache_salt,
        ),
    )
    format = sound_format(audio.format or ("pcm16" if body.stream else "wav"))
    try:
        keep = partial(service.kept(SpokenAnswers).keep, exchange.key)
        reply = PipelineReply(run, model, body, sources, format, keep)
    except BaseException:  # such as a format whose library is missing
        run.cancel()
        raise
    return RunDelivery(run, reply, may_refuse=True)


async def recall(service: Service, key: Key | None, audio_ids: list[str]) -> dict[str, str]:
    return service.kept(SpokenAnswers).recall(key, audio_ids)


def _choose_sources(model: ServedGraph, body: PipelineBody) -> dict[str, Stage]:
    """For each modality, the last final stage that gives it. A voice can stand in for the text."""
    offered: dict[str, Stage] = {stage.node.gives[0]: stage for stage in model.graph.finals}
    asked = body.modalities or (["text", "audio"] if body.audio else ["text"])
    sources: dict[str, Stage] = {
        kind: offered[kind] for kind in ("text", *asked) if kind in offered
    }
    lacking = [kind for kind in asked if kind not in offered and (kind != "text" or not sources)]
    if lacking:
        raise RequestError(
            f"modalities asks for {lacking[0]}, but the final stages of {model.name} give "
            f"{' and '.join(offered)}. Ask for that.",
            "modalities",
        )
    return sources


def _read_params(
    graph: Graph, fields: Fields, body: ChatBody, own: PipelineBody
) -> dict[str, dict[str, Any]]:
    """A sampling field that was not sent is left to the pipeline's file."""
    fields = {name: value for name, value in fields.items() if name not in own.__struct_fields__}
    sampling = read_chat_params(fields, body)
    sent = {name for name in (*PLAIN_PARAMS, "logit_bias") if name in fields}
    sent |= {name for name in _UNDER_OTHER_NAMES if getattr(sampling, name) is not None}
    given = {name: getattr(sampling, name) for name in sent}
    params = {name: without_nulls(each or {}) for name, each in own.stage_params.items()}
    for name, stage in graph.stages.items():
        if isinstance(stage.node, GenerateNode):
            refuse_listed(params.get(name, {}), _UNSUPPORTED)
        elif isinstance(stage.node, DiffuseNode) and "seed" in given:
            params[name] = {"seed": given["seed"]} | params.get(name, {})
    if (answerer := graph.answerer) and isinstance(writer := answerer.node, GenerateNode):
        kwargs = read_template_kwargs(body, writer.engine.intake.codec.template)
        given |= without_nulls({"chat_template_kwargs": kwargs})
        params[answerer.name] = given | params.get(answerer.name, {})
    else:
        refuse_listed(given, _NEED_A_WRITER)
    return params
