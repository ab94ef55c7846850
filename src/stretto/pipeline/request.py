"""A request to a pipeline: what it brings, decoded, and how it wants to be answered."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
from PIL import Image

from stretto.errors import RequestError, cancelled
from stretto.front.prompts import Message
from stretto.media.images.access import Access
from stretto.media.images.picture import open_pictures
from stretto.media.log_mel import RATE
from stretto.media.recording import Recording
from stretto.media.values import Audio, ValueType
from stretto.text.parts import ImagePart

_MOST_MINUTES = 60  # unlike a transcription's, this sound is held whole


@dataclass(frozen=True, kw_only=True)
class PipelineRequest:
    request_id: str
    values: Mapping[ValueType, Any] = field(default_factory=dict)  # none of them empty
    field_name: str = "prompt"  # to blame for those
    params: Mapping[str, Any] = field(default_factory=dict)  # by stage
    params_field_name: str = "params"
    system: str | None = None  # in place of the answering stage's own
    history: Sequence[Message] = ()  # in which a recording is an `Audio` among a message's parts
    finals: Sequence[str] | None = None  # the stages that it wants to hear from; by default, all
    stream: bool = False
    priority: int | None = None
    cache_salt: str | None = None


def read_audio(source: object, name: str) -> Audio:
    """Takes what `Recording` takes."""
    pieces, count = [], 0
    for piece in Recording(source, name).samples():
        pieces.append(piece)
        if (count := count + len(piece)) > _MOST_MINUTES * 60 * RATE:
            raise RequestError(
                f"{name} is longer than the {_MOST_MINUTES} minutes that a pipeline takes. Cut it "
                "into parts.",
                name,
            )
    return Audio(np.concatenate(pieces), RATE)


def read_images(
    parts: Sequence[ImagePart], access: Access, abandoned: Event | None = None
) -> list[Image.Image]:
    images = []
    for picture in open_pictures(parts, access):
        image = picture.decode().copy()  # it may be the caller's own
        image.info = {"detail": picture.part.detail}
        images.append(image)
        if abandoned and abandoned.is_set():
            raise cancelled()
    return images


def as_parts(images: Iterable[Image.Image], detail: str) -> list[dict[str, Any]]:
    """For a chat's message. `detail` is for those that did not come with their own."""
    owns = ((image, image.info.get("detail", "auto")) for image in images)
    return [
        {"type": "image", "image": image, "detail": detail if own == "auto" else own}
        for image, own in owns
    ]
