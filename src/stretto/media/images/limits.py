"""The most that a request's images may ask for. Each is checked before a pixel is decoded."""

from stretto.config import format_bytes
from stretto.text.parts import ImagePart

MOST_IMAGES = 100
MOST_FILE_BYTES = 64 * 2**20
MOST_REQUEST_BYTES = 256 * 2**20
MOST_PIXELS = 120_000_000  # a 108-megapixel photograph passes
MOST_REQUEST_PIXELS = 2_000_000_000  # a small file may hold many, and each costs time
MOST_SIDE_PIXELS = 65_535  # as in JPEG

MOST_REDIRECTS = 5
MOST_SILENCE_S = 10.0  # of a server that an image is fetched from
MOST_DOWNLOAD_S = 60.0  # for all of a request's images


def check_file_bytes(part: ImagePart, count: int) -> None:
    if count > MOST_FILE_BYTES:
        raise part.refuse(
            f"is larger than {format_bytes(MOST_FILE_BYTES)}, the limit for an image's file. "
            "Scale it down, or save it as a JPEG."
        )


def check_size(part: ImagePart, width: int, height: int) -> None:
    if width * height == 0:
        raise part.refuse(f"is {width}×{height} pixels. Send an image with at least one.")
    if width * height > MOST_PIXELS or max(width, height) > MOST_SIDE_PIXELS:
        raise part.refuse(
            f"is {width:,}×{height:,} pixels, but the limit is {MOST_PIXELS:,} pixels, and "
            f"{MOST_SIDE_PIXELS:,} on a side. Scale it down."
        )


def check_totals(part: ImagePart, file_bytes: int, pixels: int) -> None:
    """Of a request's images, up to and including `part`."""
    for total, limit, unit in (
        (file_bytes, MOST_REQUEST_BYTES, "bytes"),
        (pixels, MOST_REQUEST_PIXELS, "pixels"),
    ):
        if total > limit:
            raise part.refuse(
                f"brings the request's images to {total:,} {unit}, but the limit is {limit:,}. "
                "Send fewer images, or scale them down."
            )
