"""The images that `stretto run` is given."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stretto.config import EngineConfig
from stretto.errors import RequestError

if TYPE_CHECKING:
    from stretto.text.parts import Detail

Attachment = Mapping[str, Any]  # a part of a message


def attach(config: EngineConfig, detail: "Detail", name: str) -> Attachment:
    """Reads a file or URL at once, so that a mistake shows early, and later turns see the same."""
    from stretto.media.images.access import Access
    from stretto.media.images.picture import open_pictures
    from stretto.media.images.sources import is_url
    from stretto.text.parts import ImagePart

    source = name if is_url(name) else Path(os.path.expanduser(name))  # noqa: PTH111
    part = ImagePart(source, f"The image {name[:200]!r}")
    (picture,) = open_pictures([part], Access.of(config))
    return {"type": "image", "image": picture.content, "detail": detail}


def read_typed_path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not (text := text.strip()):
        raise RequestError("Write /image FILE, and then ask about it.")
    try:
        (unquoted,) = shlex.split(text)
    except ValueError:
        return text
    return text if os.path.exists(text) else unquoted  # noqa: PTH110  (Path raises if too long)
