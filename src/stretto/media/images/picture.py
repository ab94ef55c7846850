"""Reads an image's size from its header, and decodes its pixels only when they are asked for."""

import hashlib
import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from stretto.errors import RequestError
from stretto.media.images import limits
from stretto.media.images.access import Access
from stretto.media.images.colours import to_bytes, to_rgb
from stretto.media.images.sources import FILE_SOURCES, read_file
from stretto.text.parts import ImagePart

# Pillow has dozens more: they are little tested against hostile files, and one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WebP", "TIFF", "AVIF")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_CHANNELS = (1, 2, 3, 4)
_LOADING = threading.Lock()  # several requests may share a caller's image, which loads on first use


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that is within the limits."""

    part: ImagePart
    content: bytes | Image.Image  # a file, or pixels that the caller made
    size: tuple[int, int]  # width and height, once upright
    orientation: int

    @property
    def file_bytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else 0

    def digest(self) -> bytes:
        if isinstance(self.content, bytes):
            return b"file" + hashlib.sha256(self.content).digest()
        return ascii(self.size).encode() + hashlib.sha256(self.decode().tobytes()).digest()

    def decode(self) -> Image.Image:
        """Upright RGB. Of an animation, the first frame."""
        with _refusing(self.part):
            if isinstance(image := self.content, bytes):
                image = _open(image)
                image.load()
            else:
                with _LOADING:
                    image.load()
            image = to_rgb(image)
            turn = _UPRIGHT.get(self.orientation)
            return image if turn is None else image.transpose(turn)


def open_pictures(parts: Sequence[ImagePart], access: Access) -> Iterator[Picture]:
    """Reads or fetches one request's images in turn, and checks them against the limits."""
    if len(parts) > limits.MOST_IMAGES:
        raise RequestError(
            f"The request has {len(parts)} images, but the limit is {limits.MOST_IMAGES}. "
            "Send fewer.",
            parts[0].field,
        )
    deadline_s = monotonic() + limits.MOST_DOWNLOAD_S
    file_bytes = pixels = 0
    for part in parts:
        picture = _open_picture(part, access, deadline_s)
        file_bytes += picture.file_bytes
        pixels += picture.size[0] * picture.size[1]
        limits.check_totals(part, file_bytes, pixels)
        yield picture


def _open_picture(part: ImagePart, access: Access, deadline_s: float) -> Picture:
    content: bytes | Image.Image
    with _refusing(part):
        if isinstance(part.source, FILE_SOURCES):
            content = read_file(part, access, deadline_s)
            image = _open(content)
        else:
            content = image = part.source if isinstance(part.source, Image.Image) else _array(part)
        width, height = image.size
    limits.check_size(part, width, height)
    orientation = _orientation(image)
    size = (height, width) if orientation in _SIDEWAYS else (width, height)
    return Picture(part, content, size, orientation)


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _array(part: ImagePart) -> Image.Image:
    if not hasattr(part.source, "__array__"):
        raise part.refuse(
            "must be a URL or, in Python, a PIL image, an array, a file's bytes or a Path, but is "
            f"{part.source!r:.80}."
        )
    values = np.asarray(part.source)
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and values.shape[2] not in _CHANNELS and values.shape[0] in _CHANNELS:
        values = values.transpose(1, 2, 0)  # as torch holds images
    if values.ndim != 3 or values.shape[2] not in _CHANNELS:
        raise part.refuse(
            f"is an array of the shape {values.shape}. Give each image as [height, width, 3]."
        )
    limits.check_size(part, values.shape[1], values.shape[0])
    return Image.fromarray(to_bytes(values[..., 0] if values.shape[2] == 1 else values))


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # PNG's own method would decode the image, to look for tags that viewers ignore.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged tags spoil no pixel
        return 1


@contextmanager
def _refusing(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise part.refuse(
            f"is not an image in one of the formats {', '.join(_FORMATS)}, or its start is "
            "damaged. Convert it to one of them."
        ) from error
    except Image.DecompressionBombError as error:  # Pillow's own limit, which is higher
        raise part.refuse(
            f"has more than {limits.MOST_PIXELS:,} pixels, which is the limit. Scale it down."
        ) from error
    except Exception as error:  # each decoder has its own ways to fail
        raise part.refuse(
            f"cannot be decoded: {error!s:.200}. It may be damaged or cut off, so send it again."
        ) from error
