"""/v1/images/generations."""

import time
from typing import Annotated, Any, Literal

import msgspec
from PIL.Image import Image
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError, cancelled
from stretto.outputs import OmniRequestOutput
from stretto.pipeline.request import PipelineRequest
from stretto.pipeline.run import Run
from stretto.server.core.exchange import Exchange
from stretto.server.media.pictures import ImageFormat, as_base64, as_data_url
from stretto.server.reading.fields import read_body, receive_fields
from stretto.server.reading.unsupported import Refusals, refuse_listed
from stretto.server.router import Router
from stretto.server.sending.events import event
from stretto.server.sending.responses import JSONResponse
from stretto.server.sending.run_delivery import RunDelivery

router = Router()

IMAGE_PARAMS = (
    *("prompt", "negative_prompt", "n", "size", "seed"),
    *("num_inference_steps", "guidance_scale", "partial_images"),
)
_STILL = "images are still, and made of pixels"
_UNSUPPORTED: Refusals = {
    "quality": ("quality is set by num_inference_steps", ("auto", "standard")),
    "complexity": ("an image is not planned, so use num_inference_steps", ()),
    "frame_count": (_STILL, ()),
    "frame_duration_ms": (_STILL, ()),
    "svg": (_STILL, ()),
    "style": ("a style goes in the prompt", ("vivid",)),
    "background": ("images are opaque", ("auto", "opaque")),
}
_NO_TOKENS = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0) | {
    "input_tokens_details": {"text_tokens": 0, "image_tokens": 0}
}


class ImageBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: ImageFormat = "png"
    output_compression: Annotated[int, msgspec.Meta(ge=0, le=100)] = 100
    stream: bool = False
    priority: int = 0
    request_id: str | None = None


@router.post("/v1/images/generations")
async def create_image(request: Request) -> Response:
    exchange, fields = Exchange.of(request), await receive_fields(request)
    refuse_listed(fields, _UNSUPPORTED)
    body = read_body(fields, ImageBody)
    client_id = exchange.name("image", body)
    graph = (await exchange.graph(body.model, "diffuse")).graph
    if graph.takes and "prompt" not in fields:
        raise RequestError("prompt is required, but was not sent.", "prompt")
    if fields.get("partial_images") and not body.stream:
        raise RequestError("partial_images needs a stream. Set stream to true.", "partial_images")
    run = exchange.run(
        graph,
        PipelineRequest(
            request_id=client_id,
            params={"model": {name: fields[name] for name in IMAGE_PARAMS if name in fields}},
            stream=body.stream,
            priority=body.priority,
        ),
    )
    return RunDelivery(run, ImageReply(run, body))


class ImageReply:
    media_type: str | None = None

    def __init__(self, run: Run, body: ImageBody) -> None:
        self._run = run
        self._body = body
        self._about = {"background": "opaque", "output_format": body.output_format}

    def whole(self, outputs: list[OmniRequestOutput]) -> Response:
        self._refuse_if_cancelled()
        (output,) = outputs
        key = self._body.response_format
        data = [
            {key: self._file(image, key == "url"), "seed": output.metrics["seed"] + index}
            for index, image in enumerate(output.images)
        ]
        body = {"created": int(time.time()), "data": data, "size": output.metrics["size"]}
        return JSONResponse(body | self._about)

    def pieces(self, outputs: list[OmniRequestOutput]) -> bytes:
        events = b""
        for output in outputs:
            marks = output.multimodal_output
            own: dict[str, Any]
            kind, own = "completed", {"usage": _NO_TOKENS}
            if "preview" in marks:
                kind, own = "partial_image", {"partial_image_index": marks["preview"]}
            for image, index in zip(output.images, marks.get("indices", ()), strict=True):
                body = {
                    "type": f"image_generation.{kind}",
                    "b64_json": self._file(image),
                    "created_at": int(time.time()),
                    "quality": "auto",
                    "size": output.metrics["size"],
                    "index": index,
                    "seed": output.metrics["seed"] + index,
                }
                events += event(body | self._about | own, body["type"])
        return events

    def ending(self) -> bytes:
        self._refuse_if_cancelled()
        return b""

    def _file(self, image: Image, as_url: bool = False) -> str:
        """Nothing is stored, so a URL is one that holds its image."""
        write = as_data_url if as_url else as_base64
        return write(image, self._body.output_format, self._body.output_compression)

    def _refuse_if_cancelled(self) -> None:
        if self._run.cancelled:
            raise cancelled()
