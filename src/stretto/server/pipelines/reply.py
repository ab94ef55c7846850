"""A pipeline's answer as OpenAI's chat completion, with its audio, whole or in chunks."""

import base64
import itertools
import time
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
from starlette.responses import Response

from stretto.media.log_mel import RATE
from stretto.media.sound_encoders import SoundEncoder, SoundFormat, encode_sound
from stretto.media.values import Audio
from stretto.outputs import OmniRequestOutput, RequestOutput
from stretto.pipeline.graph import Stage
from stretto.pipeline.pieces import value_of
from stretto.pipeline.run import Run
from stretto.server.generation.chat_body import ChatBody
from stretto.server.generation.chat_message import reasoning_fields
from stretto.server.generation.reply import finish_fields
from stretto.server.generation.usage import usage
from stretto.server.media.pictures import as_data_url
from stretto.server.sending.events import DONE, event
from stretto.server.sending.responses import JSONResponse
from stretto.server.served.model import ServedGraph

_SILENCE = Audio(np.empty(0, np.float32), RATE)


class PipelineReply:
    """With audio, the text is its transcript and `content` is null, as OpenAI has it."""

    media_type: str | None = None

    def __init__(
        self,
        run: Run,
        model: ServedGraph,
        body: ChatBody,
        sources: dict[str, Stage],
        format: SoundFormat,
        keep: Callable[[str, str], int],  # as `SpokenAnswers.keep`
    ) -> None:
        self._run = run
        self._answerer = model.graph.answerer
        self._sources = {kind: stage.name for kind, stage in sources.items()}
        self._sources.setdefault("text", self._sources.get("audio", ""))
        self._format = format
        self._keep = keep
        self._include_usage = body.stream_options.include_usage
        self._envelope = {
            "id": run.request.request_id,
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": model.name,
        }
        self._audio_id = f"audio_{uuid.uuid4().hex}" if "audio" in sources else None
        self._encoder: SoundEncoder | None = None
        self._unsent = b""  # of the sound's file
        self._said: list[str] = []
        self._image_numbers = itertools.count()
        self._has_begun = False

    def whole(self, outputs: list[OmniRequestOutput]) -> Response:
        text = "".join(self._values(outputs, "text"))
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if self._audio_id:
            samples, rate = next(iter(self._values(outputs, "audio")), _SILENCE)
            message["content"] = None
            message["audio"] = {
                "id": self._audio_id,
                "data": base64.b64encode(encode_sound(samples, rate, self._format)).decode(),
                "expires_at": self._keep(self._audio_id, text),
                "transcript": text,
            }
        message |= self._reasoning(outputs) | self._images(outputs)
        choice = self._choice("message", message, is_last=True)
        return JSONResponse(self._head() | {"choices": [choice], "usage": self._usage()})

    def pieces(self, outputs: list[OmniRequestOutput]) -> bytes:
        self._said.append(text := "".join(self._values(outputs, "text")))
        delta = self._reasoning(outputs) | self._images(outputs)
        if self._audio_id:
            audio = {"transcript": text, "data": self._sound(self._values(outputs, "audio"))}
            if audio := {key: value for key, value in audio.items() if value}:
                delta["audio"] = audio
        elif text:
            delta["content"] = text
        return self._chunk(delta) if delta else b""

    def ending(self) -> bytes:
        events = b""
        if self._audio_id:
            self._sound([] if self._encoder else [_SILENCE], hold=True)
            assert self._encoder is not None
            rest = base64.b64encode(self._unsent + self._encoder.close()).decode()
            expires_at = self._keep(self._audio_id, "".join(self._said))
            events += self._chunk({"audio": {"data": rest, "transcript": ""}})
            events += self._chunk({"audio": {"expires_at": expires_at}})
        events += self._chunk({} if self._has_begun else {"content": ""}, is_last=True)
        if self._include_usage:
            events += event(self._head() | {"choices": [], "usage": self._usage()})
        return events + DONE

    def _values(self, outputs: list[OmniRequestOutput], kind: Any) -> list[Any]:
        own = (output for output in outputs if output.stage_id == self._sources.get(kind))
        return [value for output in own if (value := value_of(output, kind)) is not None]

    def _reasoning(self, outputs: list[OmniRequestOutput]) -> dict[str, Any]:
        own = (output for output in outputs if output.stage_id == self._sources["text"])
        return reasoning_fields("".join(c.reasoning or "" for each in own for c in each.outputs))

    def _images(self, outputs: list[OmniRequestOutput]) -> dict[str, Any]:
        made = [output for output in outputs if "preview" not in output.multimodal_output]
        urls = [as_data_url(image) for each in self._values(made, "image") for image in each]
        parts = [  # the SDK joins the lists of several chunks only by their items' `index`
            {"index": next(self._image_numbers), "type": "image_url", "image_url": {"url": url}}
            for url in urls
        ]
        return {"images": parts} if parts else {}

    def _sound(self, pieces: list[Audio], hold: bool = False) -> str:
        """In sixes, so that each piece is whole samples, and their base64 joins with no padding."""
        for samples, rate in pieces:
            self._encoder = self._encoder or SoundEncoder(self._format, rate)
            self._unsent += self._encoder.write(samples)
        count = 0 if hold else len(self._unsent) // 6 * 6
        ready, self._unsent = self._unsent[:count], self._unsent[count:]
        return base64.b64encode(ready).decode()

    def _chunk(self, delta: dict[str, Any], is_last: bool = False) -> bytes:
        if not self._has_begun:  # the SDK joins the strings of later chunks to this one's
            self._has_begun, delta = True, {"role": "assistant"} | delta
            if self._audio_id:
                delta["audio"] = {"id": self._audio_id} | delta.get("audio", {})
        chunk = self._head() | {"choices": [self._choice("delta", delta, is_last)]}
        return event(chunk | {"usage": None} if self._include_usage else chunk)

    def _choice(self, key: str, message: dict[str, Any], is_last: bool) -> dict[str, Any]:
        finish = self._finish() if is_last else finish_fields(None, None)
        return {"index": 0, key: message, "logprobs": None} | finish

    def _finish(self) -> dict[str, Any]:
        if self._run.cancelled:
            return finish_fields("abort", None)
        if (answer := self._answer()) is None:
            return finish_fields("stop", None)
        return finish_fields(answer.outputs[0].finish_reason, answer.outputs[0].stop_reason)

    def _head(self) -> dict[str, Any]:
        answer = self._answer()
        return self._envelope | ({"seed": answer.seed} if answer else {})

    def _answer(self) -> RequestOutput | None:
        latest = self._run.latest.get(self._answerer.name) if self._answerer else None
        return latest.request_output if latest else None  # type: ignore[return-value]

    def _usage(self) -> dict[str, Any]:
        inner = [output.request_output for output in list(self._run.latest.values())]
        return usage([each.metrics for each in inner if isinstance(each, RequestOutput)])
