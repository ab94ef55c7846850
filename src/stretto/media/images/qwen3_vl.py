"""Qwen3-VL reads an image whole, at about its own size, with a token for each small square."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stretto.media.images.family import BICUBIC, Family, Layout, Look
from stretto.models.encoder import EncoderInput
from stretto.models.settings import Settings
from stretto.text.markup import ImageMarkup
from stretto.text.parts import Detail

_START, _MARKER, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# The models allow 16,384, and the encoder's attention grows with the square of that.
_MOST_TOKENS: dict[Detail, int] = {"low": 256, "auto": 1024, "high": 4096}
_MOST_RATIO = 200  # transformers refuses a longer strip, which is squeezed to this


@dataclass(frozen=True)
class Qwen3VLImages(Family):
    markup = ImageMarkup(_MARKER, _START + _MARKER + _END, (_START, _MARKER, _END))

    square: int  # the side of what one token covers
    least_pixels: int
    most_pixels: int

    @classmethod
    def read(cls, model: Settings, settings: Settings) -> Self:
        tower, size = model.with_section("vision_config"), settings.with_section("size")
        return cls(
            look=Look.read(settings, BICUBIC, _MEAN, _STD),
            square=tower.count("patch_size", 16) * tower.count("spatial_merge_size", 2),
            least_pixels=size.count("min_pixels", size.count("shortest_edge", 56 * 56)),
            most_pixels=size.count("max_pixels", size.count("longest_edge", 28 * 28 * 1280)),
        )

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        sides = (max(width, height / _MOST_RATIO), max(height, width / _MOST_RATIO))
        columns, rows = self._grid(sides, _MOST_TOKENS[detail] * self.square**2)
        size = (columns * self.square, rows * self.square)
        return Layout(
            _MARKER, columns * rows, lambda image: [image.resize(size, self.look.resample)]
        )

    def axes(self, length: int, media: Sequence[EncoderInput]) -> NDArray[np.int32]:
        """Time, row and column. The text after an image goes on from its longer side."""
        places = np.repeat(np.arange(length, dtype=np.int32)[:, None], 3, axis=1)
        for source in media:
            rows, columns = (side // self.square for side in source.data.shape[:2])
            at = source.positions
            grid = np.indices((1, rows, columns)).reshape(3, -1).T
            places[at.start : at.stop] = places[at.start, 0] + grid
            places[at.stop :] -= source.tokens - max(rows, columns)
        return places

    def _grid(self, sides: tuple[float, float], budget_pixels: int) -> list[int]:
        square, pixels = self.square, math.prod(sides)
        most = min(self.most_pixels, budget_pixels)
        least = min(self.least_pixels, most)
        nearest = [round(side / square) for side in sides]
        if math.prod(nearest) * square**2 > most:
            return [max(math.floor(side / math.sqrt(pixels / most) / square), 1) for side in sides]
        if math.prod(nearest) * square**2 < least:
            return [math.ceil(side * math.sqrt(least / pixels) / square) for side in sides]
        return nearest
