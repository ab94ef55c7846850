"""A JSON response, encoded with msgspec."""

import msgspec
from starlette.responses import Response


class JSONResponse(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)
