"""Talks to an OpenAI-compatible server on loopback, as a user's program would."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.workloads import Request

HOST = "127.0.0.1"
MODEL_NAME = "bench"  # every server is started under this name
_TIMEOUT_S = 900


@dataclass(frozen=True)
class Completion:
    text: str
    arrivals_s: list[float]  # of each streamed piece, counted from the send
    prompt_tokens: int
    cached_tokens: int


def is_healthy(port: int) -> bool:
    try:
        with _exchange(port, "/health"):
            return True
    except BenchmarkError:
        return False


def complete(port: int, request: Request) -> Completion:
    """Streams a greedy completion, and checks that it has exactly the length asked for."""
    body = {
        "model": request.adapter or MODEL_NAME,
        "prompt": request.prompt,
        "max_tokens": request.output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    pieces, arrivals_s = [], []
    usage: dict[str, Any] = {}
    start = time.perf_counter()
    with _exchange(port, "/v1/completions", body) as reply:
        for event in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
            if "error" in event:
                raise BenchmarkError(f"The stream ended with an error: {event['error']}")
            usage = event.get("usage") or usage
            if event.get("choices"):
                arrivals_s.append(time.perf_counter() - start)
                pieces.append(event["choices"][0]["text"])
    if usage.get("completion_tokens") != request.output_tokens:
        raise BenchmarkError(f"Asked for {request.output_tokens} tokens, but the usage is {usage}.")
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Completion("".join(pieces), arrivals_s, usage["prompt_tokens"], cached_tokens)


def chat(port: int, message: str, max_tokens: int) -> str:
    """The greedy answer to one message."""
    body = {
        "model": MODEL_NAME,
        "messages": [{"role": "user", "content": message}],
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    with _exchange(port, "/v1/chat/completions", body) as reply:
        return str(json.load(reply)["choices"][0]["message"]["content"])


@contextlib.contextmanager
def _exchange(port: int, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
    connection = http.client.HTTPConnection(HOST, port, timeout=_TIMEOUT_S)
    try:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as reply:
            if reply.status != 200:
                raise BenchmarkError(f"{path} gave HTTP {reply.status}: {reply.read()[:300]!r}")
            yield reply
    except (OSError, http.client.HTTPException) as error:
        raise BenchmarkError(f"{path} on port {port} failed: {error!r}") from error
    finally:
        connection.close()
