"""A JSON response, encoded with msgspec, and the headers that name a request."""

from urllib.parse import quote

import msgspec
from starlette.responses import Response
from starlette.types import Scope

ID_KEY = "stretto.id"  # in a request's scope
ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's clients look, and Anthropic's


class JSONResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


def id_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """There are none before the request has been given its id."""
    if (client_id := scope.get(ID_KEY)) is None:
        return []
    return [(name.encode(), quote(client_id).encode()) for name in ID_HEADERS]
