"""What a family of vision models does to an image, and to the prompt around it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from stretto.models.encoder import EncoderInput
from stretto.models.settings import Settings
from stretto.text.markup import ImageMarkup
from stretto.text.parts import Detail

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which preprocessor_config.json uses
_FILTERS = range(6)


@dataclass(frozen=True)
class Layout:
    """What becomes of one image. It follows from the size, so a prompt's length is known early."""

    text: str  # replaces the image's marker, and holds a marker for each of the encoder's inputs
    tokens: int  # of each input
    cut: Callable[["Image"], Sequence["Image"]]  # makes those inputs


@dataclass(frozen=True)
class Look:
    """How an image is resampled, and how its bytes become the numbers that a model reads."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(
        cls,
        settings: Settings,
        resample: int,
        mean: tuple[float, ...] = (0.5,) * 3,
        std: tuple[float, ...] = (0.5,) * 3,
    ) -> Self:
        """Takes the defaults of the family's class in transformers."""
        if "resample" in settings and (resample := settings.given["resample"]) not in _FILTERS:
            raise settings.refuse("resample", "one of Pillow's filters, from 0 to 5")
        scale = settings.number("rescale_factor", 1 / 255)
        mean, std = _channels(settings, "image_mean", mean), _channels(settings, "image_std", std)
        if not settings.flag("do_normalize", True):
            mean, std = (0.0,) * 3, (1.0,) * 3
        if 0 in std:
            raise settings.refuse("image_std", "above zero")
        return cls(int(resample), scale if settings.flag("do_rescale", True) else 1.0, mean, std)

    def levels(self) -> NDArray[np.float32]:
        """As `EncoderInput` has them, rounded at the same steps as in transformers."""
        scaled = (np.arange(256)[:, None] * self.scale).astype(np.float32)
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.asarray((scaled - mean) / std, np.float32)


@dataclass(frozen=True)
class Family(ABC):
    """Its fields are all of the settings that decide what the model sees."""

    markup: ClassVar[ImageMarkup]
    # The token at an image's positions, after its marker. Without one, the marker is repeated.
    filler: ClassVar[str | None] = None

    look: Look

    @classmethod
    @abstractmethod
    def read(cls, model: Settings, settings: Settings) -> Self:
        """Takes the model's settings, and those of its image processor."""

    @abstractmethod
    def layout(self, width: int, height: int, detail: Detail) -> Layout: ...

    def axes(self, length: int, media: Sequence[EncoderInput]) -> NDArray[np.int32] | None:
        """As `Request` has them, for a prompt of this length."""
        return None


def _channels(settings: Settings, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    given = settings.given[key] if key in settings else default
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3 or not all(type(v) in (int, float) and np.isfinite(v) for v in values):
        raise settings.refuse(key, "a list of 3 numbers")
    return tuple(values)
