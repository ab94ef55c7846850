"""Brings the pixels of any image or array to eight-bit RGB."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_WHITES = (255, 65535)


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparent parts lie over white. Colour profiles are ignored, as in training."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        image = _from_deep_grey(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white


def to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """A type with no fixed range takes the least of 1, 255 and 65535 that holds it as white."""
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return np.asarray(values >> 8 * (values.itemsize - 1), np.uint8)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its values are of the type {values.dtype}")
    least, most = float(values.min()), float(values.max())
    if not 0 <= least <= most < np.inf:
        raise ValueError(f"its values run from {least:g} to {most:g}, and black is 0")
    whites = (1, *_WHITES) if values.dtype.kind in "bf" else _WHITES
    # Resampling a float image leaves some values a little above white.
    white = next((white for white in whites if most <= white * 1.1), most)
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    return np.asarray(scaled.clip(max=255, out=scaled).round(out=scaled), np.uint8)


def _from_deep_grey(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    grey = to_bytes(values)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)
