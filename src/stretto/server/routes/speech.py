"""/v1/audio/speech."""

import base64
from typing import Literal

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError, cancelled
from stretto.media.sound_encoders import MEDIA_TYPES, SoundEncoder, SoundFormat, encode_sound
from stretto.outputs import OmniRequestOutput
from stretto.pipeline.nodes.speak import SpeakNode
from stretto.pipeline.pieces import value_of
from stretto.pipeline.request import PipelineRequest
from stretto.server.core.exchange import Exchange
from stretto.server.demand.offer import Offer
from stretto.server.media.voices import Voice, choose_speaker, is_named, sound_format, voice_name
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.reading.unsupported import Refusals, refuse_listed
from stretto.server.router import Router
from stretto.server.sending.events import DONE, event
from stretto.server.sending.run_delivery import RunDelivery
from stretto.server.served.catalogue import Catalogue
from stretto.server.served.model import ServedGraph, ServedModel
from stretto.stages.speak.params import VoiceTraits

router = Router()

SPEECH_PARAMS = ("speed", "noise_scale", "noise_w_scale")
_MOST_CHARACTERS = 32_768  # about 40 minutes. OpenAI takes 4,096.
_UNSUPPORTED: Refusals = {
    "instructions": ("a Piper voice has one manner of speaking", ("",)),
}


class SpeechBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    input: str
    voice: Voice = None
    response_format: SoundFormat | Literal["pcm16"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True
    priority: int | None = None
    request_id: str | None = None


@router.post("/v1/audio/speech")
async def create_speech(request: Request) -> Response:
    exchange, fields = Exchange.of(request), await receive_fields(request)
    refuse_listed(fields, _UNSUPPORTED)
    body = read_body(fields, SpeechBody)
    if not body.input.strip():
        raise RequestError("input is empty, or only white space. Send the text to say.", "input")
    if len(body.input) > _MOST_CHARACTERS:
        raise RequestError(
            f"input has {len(body.input)} characters. Send at most {_MOST_CHARACTERS}.", "input"
        )
    client_id = exchange.name("speech", body)
    model = await exchange.graph(await _voice_model(exchange.service.catalogue, body), "speak")
    traits = _traits(model)
    params = {name: fields[name] for name in SPEECH_PARAMS if name in fields}
    reply = SpeechReply(body, traits.sample_rate)  # first, since it may refuse the format
    run = exchange.run(
        model.graph,
        PipelineRequest(
            request_id=client_id,
            values={"text": body.input},
            params={"model": params | choose_speaker(body.voice, traits, "voice")},
            stream=body.stream or body.stream_format == "sse",
            priority=body.priority,
        ),
    )
    return RunDelivery(run, reply, may_refuse=True)


async def _voice_model(catalogue: Catalogue, body: SpeechBody) -> str | None:
    """`voice` may name one of several that are served, unless `model` does."""
    if not catalogue.is_unnamed(body.model, "speak"):
        return body.model
    await catalogue.refresh()
    name = voice_name(body.voice)
    for model in catalogue.entries.values():
        if isinstance(model, ServedModel) or "speak" not in model.uses:
            continue
        own = model.stored.path.stem if isinstance(model, Offer) else _traits(model).name
        if name == model.name or is_named(own, name):
            return model.name
    return body.model


def _traits(model: ServedGraph) -> VoiceTraits:
    node = model.graph.stages["model"].node
    assert isinstance(node, SpeakNode)
    return node.traits


class SpeechReply:
    def __init__(self, body: SpeechBody, rate: int) -> None:
        self._format, self._rate = sound_format(body.response_format), rate
        self._encoder = SoundEncoder(self._format, rate)
        self.media_type = None if body.stream_format == "sse" else MEDIA_TYPES[self._format]

    def whole(self, outputs: list[OmniRequestOutput]) -> Response:
        file = encode_sound(_samples(outputs), self._rate, self._format)
        return Response(file, media_type=self.media_type)

    def pieces(self, outputs: list[OmniRequestOutput]) -> bytes:
        return self._wrap(self._encoder.write(_samples(outputs)))

    def ending(self) -> bytes:
        rest = self._wrap(self._encoder.close())
        if self.media_type:
            return rest
        usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
        return rest + event({"type": "speech.audio.done", "usage": usage}) + DONE

    def _wrap(self, data: bytes) -> bytes:
        if self.media_type or not data:
            return data
        return event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()})


def _samples(outputs: list[OmniRequestOutput]) -> np.ndarray:
    if any(each.finish_reason == "abort" for output in outputs for each in output.outputs):
        raise cancelled()
    sounds = filter(None, (value_of(output, "audio") for output in outputs))
    return np.concatenate([np.empty(0, np.float32), *(sound.samples for sound in sounds)])
