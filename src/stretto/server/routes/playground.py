"""/: the playground, a page that uses the other routes as any client does."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stretto.server.router import Router

IS_PUBLIC = True  # the page must load before it can ask for the key

router = Router()

# Not from `mimetypes`, which on Windows may call a script plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}


@router.get("/", head=True)
async def get_page(_: Request) -> Response:
    return _respond("index.html")


@router.get("/playground/{name}")
async def get_file(request: Request) -> Response:
    return _respond(request.path_params["name"])


def _respond(name: str) -> Response:
    if (content := _contents().get(name)) is None:
        raise HTTPException(404)
    return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@cache
def _contents() -> dict[str, bytes]:
    """A request only picks from these, so its path never reaches the file system."""
    folder = files("stretto.server") / "playground"
    served = (file for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES)
    return {file.name: file.read_bytes() for file in served}
