"""Hang-ups and heartbeats. The server runs on a thread here, so that its stage can be watched."""

import json
import socket
import threading

import pytest

from stretto.config import EngineConfig
from stretto.server.generation.logprobs import CompletionLogprobs
from stretto.server.sending import events as server_events
from tests.server.harness import BODIES, COMPLETIONS, serving_on_a_thread, wait_for
from tests.worker.puppet import PUPPET

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(smollm):
    config = EngineConfig(
        str(smollm),
        quantize="q8",
        max_num_seqs=1,
        max_num_batched_tokens=8,
        logits_processors=[PUPPET],
    )
    with serving_on_a_thread(config) as running:
        yield running


def send(server, route, **fields):
    """Returns the open connection. Closing it is the hang-up."""
    body = json.dumps(BODIES[route] | fields).encode()
    connection = socket.create_connection(server.address)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def assert_work_stops(server, steps_at_hang_up):
    wait_for(lambda: server.stats().running == 0)
    stats = server.stats()
    assert (stats.queued, stats.paused, stats.cache_held_bytes) == (0, 0, 0)
    # Left alone it would take a thousand. A few pass while the news crosses two sockets.
    assert stats.steps - steps_at_hang_up < 100


@pytest.mark.parametrize("stream", [False, True])
def test_the_probes_are_answered_while_many_logprobs_are_written(server, monkeypatch, stream):
    statuses, add_prompt = [], CompletionLogprobs.add_prompt

    def add_and_probe(*arguments):
        statuses.append(server.http.get("/health", timeout=30).status_code)
        add_prompt(*arguments)

    monkeypatch.setattr(CompletionLogprobs, "add_prompt", add_and_probe)
    body = {"prompt": [200] * 16, "echo": True, "logprobs": 100, "max_tokens": 0, "stream": stream}
    assert server.http.post(COMPLETIONS, json=body).status_code == 200
    assert statuses == [200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_while_decoding_stops_the_work(server, route, stream):
    before = server.stats().steps
    with send(server, route, stream=stream, **ENDLESS):
        wait_for(lambda: server.stats().steps > before + 10)
        running = server.stats()
    assert running.cache_held_bytes > 0
    assert_work_stops(server, running.steps)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_prefill_stops_the_work(server, stream):
    with send(server, COMPLETIONS, stream=stream, prompt=[200 + stream] * 8000):
        wait_for(lambda: server.stats().running)
        steps = server.stats().steps
    assert_work_stops(server, steps)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_the_queue_leaves_the_other_request_running(server, route, stream):
    with send(server, route, **ENDLESS):
        wait_for(lambda: server.stats().running)
        with send(server, route, stream=stream, **ENDLESS):
            wait_for(lambda: server.stats().queued)
        wait_for(lambda: server.stats().queued == 0)
        stats = server.stats()
        assert stats.running == 1
    assert_work_stops(server, stats.steps)


def test_a_silent_stream_has_heartbeats(server, route, monkeypatch):
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.05)
    fields = {"stream": True, "max_tokens": 1, "extra_args": {"first_token_delay_s": 0.5}}
    response = server.http.post(route, json=BODIES[route] | fields)
    silence, _, events = response.text.partition("data: ")
    assert silence.startswith(": keep-alive\n\n" * 2)
    assert events.endswith("data: [DONE]\n\n")


def test_others_are_answered_while_a_prompt_is_being_tokenised(server, monkeypatch):
    tokenizer = server.engine.intake.codec.tokenizer
    encode, entered, released = tokenizer.encode, threading.Event(), threading.Event()

    def encode_slowly(*arguments):
        entered.set()
        released.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(tokenizer, "encode", encode_slowly)
    with send(server, COMPLETIONS, max_tokens=1) as connection:
        assert entered.wait(60)
        health = server.http.get("/health")
        released.set()
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert health.json() == {"status": "ok"}
