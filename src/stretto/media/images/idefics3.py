"""SmolVLM and Idefics3 read a grid of square tiles, and then the whole image in one more."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from stretto.media.images.family import LANCZOS, Family, Layout, Look
from stretto.models.settings import Settings
from stretto.text.markup import ImageMarkup
from stretto.text.parts import Detail

if TYPE_CHECKING:
    from PIL.Image import Image

_MARKER, _EDGE, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
_MOST_SIDE = 4096

Size = tuple[int, int]


@dataclass(frozen=True)
class Idefics3Images(Family):
    markup = ImageMarkup(_MARKER, _MARKER, (_MARKER, _EDGE, _WHOLE))

    tile: int
    tile_tokens: int
    longest_side: int | None  # every image is first scaled to it, up or down
    splits: bool

    @classmethod
    def read(cls, model: Settings, settings: Settings) -> Self:
        tower = model.with_section("vision_config")
        tile = tower.count("image_size", 224)
        side = tile // tower.count("patch_size", 32) // model.count("scale_factor", 2)
        if settings.with_section("max_image_size").count("longest_edge", tile) != tile:
            raise settings.refuse("max_image_size", f"the vision tower's image_size, {tile}")
        longest_side = settings.with_section("size").count("longest_edge", 4 * tile)
        return cls(
            tile=tile,
            tile_tokens=side * side,
            longest_side=longest_side if settings.flag("do_resize", True) else None,
            splits=settings.flag("do_image_splitting", True),
            look=Look.read(settings, LANCZOS),
        )

    def layout(self, width: int, height: int, detail: Detail) -> Layout:
        scaled = self._scaled(width, height)
        columns, rows = self._grid(*scaled) if self.splits and detail != "low" else (1, 1)
        text = f"{_EDGE}{_WHOLE}{_MARKER}{_EDGE}"
        if columns * rows > 1:
            lines = [
                "".join(f"{_EDGE}<row_{r + 1}_col_{c + 1}>{_MARKER}" for c in range(columns))
                for r in range(rows)
            ]
            text = "\n".join([*lines, "", text])
        return Layout(text, self.tile_tokens, partial(self._cut, scaled, columns, rows))

    def _scaled(self, width: int, height: int) -> Size:
        if self.longest_side is None:
            return width, height
        size = _with_longest(self.longest_side, width, height)
        short = max(min(size) + min(size) % 2, 1)
        size = (size[0], short) if width >= height else (short, size[1])
        if max(size) > _MOST_SIDE:
            size = _with_longest(_MOST_SIDE, *size)
        return max(size[0], 1), max(size[1], 1)

    def _grid(self, width: int, height: int) -> Size:
        longest = math.ceil(max(width, height) / self.tile) * self.tile
        width, height = _with_longest(longest, width, height)
        return max(math.ceil(width / self.tile), 1), max(math.ceil(height / self.tile), 1)

    def _cut(self, scaled: Size, columns: int, rows: int, image: "Image") -> list["Image"]:
        tile, resample = self.tile, self.look.resample
        image = image.resize(scaled, resample).resize((columns * tile, rows * tile), resample)
        if columns * rows == 1:
            return [image]
        corners = [(c * tile, r * tile) for r in range(rows) for c in range(columns)]
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners]
        return [*tiles, image.resize((tile, tile), resample)]


def _with_longest(side: int, width: int, height: int) -> Size:
    """It divides in transformers' order, since a rounding can decide how many tiles there are."""
    ratio = width / height
    return (side, int(side / ratio)) if width >= height else (int(side * ratio), side)
