"""Asks the same thing on each route that generates text, and reads each reply in one form."""

import json
import socket
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from tests.server.dialects.wire import MESSAGES, RESPONSES, taken
from tests.server.harness import CHAT, COMPLETIONS, serving_on_a_thread

CHATS = [CHAT, RESPONSES, MESSAGES]
ROUTES = [COMPLETIONS, *CHATS]

# What a route calls a chat's field, where that differs.
NAMES = {
    COMPLETIONS: {"messages": "prompt"},
    CHAT: {},
    RESPONSES: {"messages": "input", "max_tokens": "max_output_tokens"},
    MESSAGES: {"stop": "stop_sequences"},
}
_ENDS = {
    **dict.fromkeys(["end_turn", "stop_sequence", "completed", "tool_use", "tool_calls"], "stop"),
    **dict.fromkeys(["max_tokens", "model_context_window_exceeded", "incomplete"], "length"),
}
_NESTED = ("content_block", "delta")  # in Anthropic's events


def body(route, prompt="the fox", **fields):
    """A short greedy request. `prompt` is a text or a list of messages, and `fields` a chat's."""
    if isinstance(prompt, str) and route != COMPLETIONS:
        prompt = [{"role": "user", "content": prompt}]
    usual = {"messages": prompt, "max_tokens": 6, "temperature": 0}
    if route == MESSAGES:
        usual["thinking"] = {"type": "adaptive"}  # which the others are by default
    return {NAMES[route].get(name, name): value for name, value in (usual | fields).items()}


def offering(route, *tools):
    """Takes a chat's tools."""
    functions = [tool["function"] for tool in tools]
    if route == RESPONSES:
        tools = [{"type": "function"} | each for each in functions]
    elif route == MESSAGES:
        tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    return {"tools": list(tools)}


def holding_to(route, schema):
    format = {"type": "json_schema", "schema": schema}
    if route == RESPONSES:
        return {"text": {"format": format}}
    if route == MESSAGES:
        return {"output_config": {"format": format}}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def post(server, route, *prompt, **fields):
    return server.http.post(route, content=json.dumps(body(route, *prompt, **fields)))


def refusal(response):
    assert response.status_code == 400, response.text
    assert response.headers["content-type"] == "application/json"
    return response.json()["error"]


def prompt_ids(server, route, *prompt, **fields):
    with taken(server) as requests:
        ask(server, route, *prompt, **fields | {"max_tokens": 1})
    (request,) = requests
    return request.prompt_token_ids


@dataclass
class Said:
    text: str = ""
    end: str | None = None  # "stop" or "length"
    thinking: str = ""
    calls: list[str] = field(default_factory=list)  # their tools' names
    call_ids: list[str] = field(default_factory=list, compare=False)

    def call(self, name, call_id):
        self.calls.append(name)
        self.call_ids.append(call_id)


def ask(server, route, *prompt, **fields):
    """A stream's text is that of its deltas alone."""
    response = post(server, route, *prompt, **fields)
    assert response.status_code == 200, response.text
    if fields.get("stream"):
        lines = response.text.split("\n")
        parts = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    else:
        parts = [response.json()]
    said, read = Said(), {RESPONSES: _read_response, MESSAGES: _read_message}.get(route, _read_chat)
    for part in parts:
        assert not part.get("error"), part
        read(part, said)
    said.end = _ENDS.get(said.end, said.end)
    return said


def _read_chat(part, said):
    (choice,) = part["choices"]
    message = choice.get("message") or choice.get("delta") or {}
    said.text += choice.get("text") or message.get("content") or ""
    said.thinking += message.get("reasoning", "")
    said.end = choice["finish_reason"]
    for call in message.get("tool_calls", ()):
        if "id" in call:
            said.call(call["function"]["name"], call["id"])


def _read_response(part, said):
    match part:
        case {"output": items, "status": status}:
            said.end = status
            for item in items:
                for each in item.get("content") or [item]:
                    _read_response(each, said)
        case {"response": {"status": status}}:
            said.end = status
        case {"type": "output_text", "text": text} | {
            "type": "response.output_text.delta",
            "delta": text,
        }:
            said.text += text
        case {"type": "reasoning_text", "text": text} | {
            "type": "response.reasoning_text.delta",
            "delta": text,
        }:
            said.thinking += text
        case {"type": "response.output_item.added", "item": {"type": "function_call"} as item}:
            _read_response(item, said)
        case {"type": "function_call", "name": name, "call_id": call_id}:
            said.call(name, call_id)


def _read_message(part, said):
    said.end = part.get("stop_reason", said.end)
    said.text += part.get("text", "")
    said.thinking += part.get("thinking", "")
    if part.get("type") == "tool_use":
        said.call(part["name"], part["id"])
    for inner in filter(None, [*part.get("content", ()), *map(part.get, _NESTED)]):
        _read_message(inner, said)


def send(server, request):
    """Sends an `httpx.Request`, and returns the open connection. Closing it is a hang-up."""
    content = request.read()
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection = socket.create_connection(server.address, timeout=60)
    connection.sendall(f"POST {request.url.path} HTTP/1.1\r\n{head}\r\n".encode() + content)
    return connection


@contextmanager
def serving_with_its_worker(config):
    others = set(psutil.Process().children())
    with serving_on_a_thread(config) as server:
        (server.worker,) = set(psutil.Process().children()) - others
        yield server


@contextmanager
def held(server):
    """Stops the worker, so that whatever is sent meanwhile stays open."""
    server.worker.suspend()
    try:
        yield
    finally:
        server.worker.resume()
