"""Lets a module declare its routes with decorators. A handler reads its own body and path."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

Handler = Callable[[Request], Awaitable[Response]]


class Router:
    def __init__(self, prefix: str = "") -> None:
        self.routes: list[Route] = []
        self._prefix = prefix

    def get(self, path: str, *, head: bool = False) -> Callable[[Handler], Handler]:
        return self._declare(path, {"GET", "HEAD"} if head else {"GET"})

    def post(self, path: str) -> Callable[[Handler], Handler]:
        return self._declare(path, {"POST"})

    def _declare(self, path: str, methods: set[str]) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            self.routes.append(make_route(self._prefix + path, handler, methods))
            return handler

        return declare


def make_route(path: str, handler: Handler, methods: set[str] | None) -> Route:
    route = Route(path, handler)
    route.methods = methods  # given to the constructor, a GET would gain a HEAD
    return route
