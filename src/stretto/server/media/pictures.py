"""Writes the images that a model made as files in base64."""

import base64
import io
from typing import Literal

from PIL.Image import Image

ImageFormat = Literal["png", "jpeg", "webp"]


def as_base64(image: Image, format: ImageFormat = "png", quality: int = 100) -> str:
    file = io.BytesIO()
    image.save(file, format, quality=quality)
    return base64.b64encode(file.getvalue()).decode()


def as_data_url(image: Image, format: ImageFormat = "png", quality: int = 100) -> str:
    return f"data:image/{format};base64,{as_base64(image, format, quality)}"
