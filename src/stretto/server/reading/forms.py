"""Reads a multipart form whose one file may be gigabytes long, and so goes to disk."""

from collections.abc import AsyncGenerator

from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from stretto.config import format_bytes
from stretto.errors import RequestError
from stretto.server.sending.errors import HTTPError

_MOST_FIELDS = 64


async def read_form(request: Request, most_bytes: int) -> FormData:
    kind = request.headers.get("content-type", "")
    if not kind.lower().startswith("multipart/form-data"):
        raise RequestError(
            f"The request's body must be multipart/form-data, but is {kind!r:.80}. With curl, "
            "send it as -F file=@talk.mp3."
        )
    declared = int(request.headers.get("content-length", 0))

    async def counted() -> AsyncGenerator[bytes, None]:
        nbytes = 0
        async for chunk in request.stream():
            nbytes += len(chunk)
            if max(declared, nbytes) > most_bytes:
                raise HTTPError(
                    413,
                    f"The request's body is larger than {format_bytes(most_bytes)}, which is the "
                    "limit. Compress the file, or cut it into parts.",
                    "file",
                )
            yield chunk

    try:
        return await MultiPartParser(
            request.headers, counted(), max_files=1, max_fields=_MOST_FIELDS
        ).parse()
    except MultiPartException as error:
        raise RequestError(f"The request's form cannot be read: {error.message}") from error
