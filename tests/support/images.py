"""Photographs and noise, as images, files and parts of a chat."""

import base64
import io
import struct
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

from stretto.media.images.access import Access
from stretto.media.images.picture import Picture, open_pictures
from stretto.text.parts import ImagePart

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def photograph(name: str) -> Path:
    """One of scikit-image's, such as chelsea, coffee or astronaut."""
    return Path(find_spec("skimage").origin).parent / "data" / f"{name}.png"


def noise(width: int, height: int, seed: int = 0) -> Image.Image:
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(values)


def saved(image: Image.Image, kind: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_claiming(width: int, height: int) -> bytes:
    """Its header gives this size, and it has one pixel."""
    data = saved(noise(1, 1))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def data_url(image: Image.Image | bytes) -> str:
    data = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image: Image.Image | bytes | str, **options) -> dict:
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **options}}


def message(*parts, role: str = "user", **fields) -> dict:
    """Takes texts, images and ready parts."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else (part if isinstance(part, dict) else image_part(part))
        for part in parts
    ]
    return {"role": role, "content": content, **fields}


def opened(source: object, access: Access | None = None) -> Picture:
    (picture,) = open_pictures([ImagePart(source, "The image")], access or Access())
    return picture


def decoded(source: object, access: Access | None = None) -> np.ndarray:
    picture = opened(source, access)
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image)
