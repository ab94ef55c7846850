"""Streams completions from a server on loopback, many at once on one thread.

The clients share the cores with the server. So while an answer arrives they only note the time,
and they parse it once it has ended.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import httptools
import uvloop

from benchmarks.client import HOST, MODEL_NAME, TIMEOUT_S
from benchmarks.errors import BenchmarkError
from benchmarks.workloads import Request

_ROUTE = "/v1/completions"
_EVENT = b"data: {"
_READ_BYTES = 2**16

_Timed = tuple[float, bytes]


@dataclass(frozen=True)
class Completion:
    """Its times are readings of `time.perf_counter`."""

    text: str
    sent_s: float
    arrivals_s: list[float]  # of each streamed piece
    ended_s: float
    prompt_tokens: int
    cached_tokens: int


def complete(port: int, request: Request) -> Completion:
    return uvloop.run(stream(port, request))


def complete_all(port: int, requests: Sequence[Request], clients: int) -> list[Completion]:
    """Each client sends the next request that is left as soon as its last one has ended."""

    async def send(request: Request, free_clients: asyncio.Semaphore) -> Completion:
        async with free_clients:
            return await stream(port, request)

    async def send_all() -> list[Completion]:
        free_clients = asyncio.Semaphore(clients)
        return await asyncio.gather(*(send(request, free_clients) for request in requests))

    return uvloop.run(send_all())


async def stream(
    port: int, request: Request, on_piece: Callable[[], None] | None = None
) -> Completion:
    """Streams a greedy completion, and checks that it has exactly the length asked for."""
    reads: list[_Timed] = []
    sent_s = time.perf_counter()
    try:
        reader, writer = await asyncio.open_connection(HOST, port)
        try:
            writer.write(_encode(port, request))
            async with asyncio.timeout(TIMEOUT_S):
                while data := await reader.read(_READ_BYTES):
                    reads.append((time.perf_counter(), data))
                    if on_piece and _EVENT in data:
                        on_piece()
        finally:
            writer.close()
        return _parse(request, sent_s, reads)
    except (OSError, httptools.HttpParserError) as error:
        raise BenchmarkError(f"{_ROUTE} on port {port} failed: {error!r}") from error


def _encode(port: int, request: Request) -> bytes:
    body = json.dumps(
        {
            "model": request.adapter or MODEL_NAME,
            "prompt": request.prompt,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    head = (
        f"POST {_ROUTE} HTTP/1.1",
        f"Host: {HOST}:{port}",
        "Connection: close",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
    )
    return "\r\n".join((*head, "", body)).encode()


def _parse(request: Request, sent_s: float, reads: Sequence[_Timed]) -> Completion:
    pieces, arrivals_s = [], []
    usage: dict[str, Any] = {}
    for arrival_s, line in _body_lines(reads):
        if not line.startswith(_EVENT):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise BenchmarkError(f"The stream ended with an error: {event['error']}")
        usage = event.get("usage") or usage
        if event.get("choices"):
            arrivals_s.append(arrival_s)
            pieces.append(event["choices"][0]["text"])
    if usage.get("completion_tokens") != request.output_tokens:
        raise BenchmarkError(f"Asked for {request.output_tokens} tokens, but the usage is {usage}.")
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    text, ended_s = "".join(pieces), reads[-1][0]
    return Completion(text, sent_s, arrivals_s, ended_s, usage["prompt_tokens"], cached_tokens)


def _body_lines(reads: Sequence[_Timed]) -> Iterator[_Timed]:
    """Each line of the reply's body, with the time of the read that completed it."""
    pending = bytearray()
    parser = httptools.HttpResponseParser(SimpleNamespace(on_body=pending.extend))
    for arrival_s, data in reads:
        parser.feed_data(data)
        *lines, pending[:] = pending.split(b"\n")
        yield from ((arrival_s, bytes(line)) for line in lines)
    if parser.get_status_code() != 200:
        reply = b"".join(data for _, data in reads)[-300:]
        raise BenchmarkError(f"{_ROUTE} gave HTTP {parser.get_status_code()}: {reply!r}")
