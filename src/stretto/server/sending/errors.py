"""Gives every error the shape and status that its route's clients expect."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from stretto.errors import EngineError, RequestError, StageError, StrettoError
from stretto.server.sending.responses import ID_KEY, JSONResponse

ERROR_KEY = "stretto.error"  # in a request's scope

_NO_RETRY = {"X-Should-Retry": "false"}  # the SDKs obey it
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    500: _NO_RETRY,
    503: {"Retry-After": "1"},
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class HTTPError(StrettoError):
    """An error with its status."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        plain = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, plain)
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class LastingError(HTTPError):
    """One that the same request would get again, though its status invites a retry."""


def note_error(scope: Scope, error: HTTPError) -> HTTPError:
    """For the log. It is copied, since its traceback would keep the request's memory alive."""
    scope[ERROR_KEY] = HTTPError(error.status, str(error), error.param, error.code)
    return error


def error_response(scope: Scope, error: HTTPError) -> Response:
    note_error(scope, error)
    body = error.body()
    if _is_anthropics(scope):
        body = error.anthropic_body() | {"request_id": scope.get(ID_KEY)}
    headers = _NO_RETRY if isinstance(error, LastingError) else _HEADERS.get(error.status)
    return JSONResponse(body, error.status, headers)


def _own_path(scope: Scope) -> str:
    """Without the prefix under which a cluster has mounted the server."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _is_anthropics(scope: Scope) -> bool:
    """Both APIs have /v1/models, so there only the client's header tells them apart."""
    path = _own_path(scope)
    if path.startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return path.startswith("/v1/messages")


async def _answer(request: Request, error: Exception) -> Response:
    response = error_response(request.scope, _translate(request, error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _translate(request: Request, error: Exception) -> HTTPError:
    if not isinstance(error, HTTPException):
        return as_http(error)
    path = _own_path(request.scope)
    hint = "" if path.startswith("/v1/") else " OpenAI's routes are under /v1."
    if path.startswith("/v1/v1/"):
        hint = " This client adds /v1 itself, so leave that off its base URL."
    return HTTPError(error.status_code, f"{error.detail}: {request.method} {path:.200}.{hint}")


def as_http(error: Exception) -> HTTPError:
    match error:
        case HTTPError():
            return error
        case RequestError():
            return HTTPError(400, str(error), error.param, error.code)
        case EngineError():
            return HTTPError(503, str(error))
        case ClientDisconnect():
            return HTTPError(400, "The connection closed before the body had been sent.")
        case StageError():
            return HTTPError(500, str(error))
    return HTTPError(500, f"The server failed with {type(error).__name__}. Its log says more.")


# Starlette logs the traceback of what reaches the handler for `Exception`, and of nothing else.
ERROR_HANDLERS: dict[Any, Any] = dict.fromkeys(
    (StrettoError, HTTPException, ClientDisconnect, Exception), _answer
)
