"""What every request passes on its way in and out."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stretto.server.core.exchange import Exchange
from stretto.server.core.service import Service
from stretto.server.heap import Trimmer
from stretto.server.router import make_route
from stretto.server.sending.errors import as_http, error_response, note_error
from stretto.server.sending.responses import id_headers
from stretto.server.watch.summary import Summary


class Gate:
    """Plain ASGI, since a framework's middleware would be paid for on every token."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._trimmer = Trimmer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, scope)
        is_sent = False

        def send_and_note(message: Message) -> Awaitable[None]:
            nonlocal is_sent
            if "status" in message:
                exchange.status_code = message["status"]
                message["headers"] = [*message.get("headers", ()), *id_headers(scope)]
            elif not message.get("more_body"):
                is_sent = True
            return send(message)

        async def receive_and_note() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not is_sent:
                exchange.is_abandoned = True
            return message

        with exchange.held:
            try:
                self._service.guard.check_source(exchange.request.headers)
                await self._app(scope, receive_and_note, send_and_note)
                await exchange.until_read()  # a reply that waits in memory keeps its place
            except asyncio.CancelledError:  # which is how Ray Serve says that the client has gone
                exchange.is_abandoned |= not is_sent
                raise
            except Exception as error:
                if exchange.status_code is not None:
                    note_error(scope, as_http(error))
                    raise
                await error_response(scope, as_http(error))(scope, receive, send_and_note)
            finally:
                self._service.report(Summary.of(exchange))
                if scope["method"] == "POST":
                    self._trimmer.note_request()


def guarded(route: Route, *, needs_key: bool, needs_room: bool) -> Route:
    """The checks come before the body is read, so that a refusal costs next to nothing."""

    async def handle(request: Request) -> Response:
        request.scope["route"] = route
        exchange = Exchange.of(request)
        if needs_key:
            exchange.key = exchange.service.guard.identify(request.headers)
        if needs_room and request.method == "POST":
            exchange.held.enter_context(exchange.service.traffic.admit(exchange))
        response: Response = await route.endpoint(request)
        return response

    return make_route(route.path, handle, route.methods)
