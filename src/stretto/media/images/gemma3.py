"""Gemma 3 reads every image as one square, whatever its shape."""

from dataclasses import dataclass
from typing import Self

from stretto.media.images.family import BILINEAR, Family, Layout, Look
from stretto.models.settings import Settings
from stretto.text.markup import ImageMarkup
from stretto.text.parts import Detail

_MARKER, _FILLER, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


@dataclass(frozen=True)
class Gemma3Images(Family):
    markup = ImageMarkup(_MARKER, _MARKER, (_MARKER, _FILLER, _END))
    filler = _FILLER

    side: int
    tokens: int

    @classmethod
    def read(cls, model: Settings, settings: Settings) -> Self:
        settings.refuse_any("do_pan_and_scan")
        return cls(
            look=Look.read(settings, BILINEAR),
            side=model.with_section("vision_config").count("image_size", 224),
            tokens=model.count("mm_tokens_per_image", 256),
        )

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        return Layout(
            f"\n\n{_MARKER}{_END}\n\n",
            self.tokens,
            lambda image: [image.resize((self.side, self.side), self.look.resample)],
        )
