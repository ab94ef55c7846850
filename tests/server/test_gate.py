"""Behind another server, such as Ray Serve's proxy, requests end and fail in other ways."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from stretto.errors import RequestError
from stretto.server.gate import Gate


def call(app, path, root_path=""):
    """Returns what was sent, and the summary."""
    scope = {"type": "http", "method": "POST", "path": path, "root_path": root_path, "headers": []}
    sent, summaries = [], []
    guard = SimpleNamespace(check_source=lambda headers: None)
    gate = Gate(app, SimpleNamespace(guard=guard, report=summaries.append))

    async def send(message):
        sent.append(message)

    async def for_a_moment():
        await asyncio.wait([asyncio.create_task(gate(scope, None, send))], timeout=0.01)

    asyncio.run(for_a_moment())  # which cancels what is left
    return sent, *summaries


def test_a_request_that_is_cancelled_from_outside_has_hung_up():
    sent, summary = call(lambda *_: asyncio.Event().wait(), "/v1/completions")
    assert (sent, summary.outcome, summary.status) == ([], "hung_up", 499)


@pytest.mark.parametrize(("path", "kind"), [("/v1/messages", "error"), ("/v1/completions", None)])
def test_an_error_has_its_routes_shape_under_a_prefix(path, kind):
    async def refuse(*_):
        raise RequestError("No.")

    (start, body), _ = call(refuse, f"/llm{path}", "/llm")
    assert (start["status"], json.loads(body["body"]).get("type")) == (400, kind)
