"""Overload, clients that stall, and stopping."""

import json
import signal
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import openai
import pytest

from stretto.config import EngineConfig
from stretto.server import limits
from stretto.server.core import traffic
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    MODEL,
    QUESTION,
    serving,
    serving_on_a_thread,
    wait_for,
)

ENDLESS = {"messages": QUESTION, "stream": True, "ignore_eos": True}
# Over 10 kB a token, so that the connection's buffers are soon full.
WORDY = {"prompt": "Once", "n": 4, "seed": 1, "logprobs": 100, "ignore_eos": True, "max_tokens": 80}


@pytest.fixture(scope="module")
def server(smollm):
    config = EngineConfig(str(smollm), quantize="q8", max_num_seqs=4)
    with serving_on_a_thread(config, max_queue=2) as running:
        yield running


@pytest.fixture(autouse=True)
def nothing_is_left_open(request):
    yield
    if server := request.node.funcargs.get("server"):
        wait_for(lambda: not len(server.service.traffic))
        wait_for(lambda: server.stats().cache_held_bytes == 0)


def connect(server):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(server.address)
    return connection


def post(connection, route, fields):
    body = json.dumps(fields).encode()
    connection.sendall(b"POST %b HTTP/1.1\r\n" % route.encode())
    connection.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))


def listed(server):
    return server.http.get("/v1/requests").json()["data"]


def test_a_full_queue_gives_429_until_there_is_room(server):
    with ExitStack() as streams:
        for _ in range(4 + 2):
            assert streams.enter_context(server.http.stream("POST", CHAT, json=ENDLESS)).is_success
        with pytest.raises(openai.RateLimitError) as refusal:
            server.openai.chat.completions.create(model=MODEL, messages=QUESTION, stream=True)
        assert int(refusal.value.response.headers["retry-after"]) > 0
        assert server.http.get("/ready").status_code == 200
        first, *others = listed(server)
        assert [each["status"] for each in others[-2:]] == ["queued"] * 2
        assert server.http.post(f"/v1/requests/{first['id']}/cancel").status_code == 200
        wait_for(lambda: len(server.service.traffic) == 5)
        assert streams.enter_context(server.http.stream("POST", CHAT, json=ENDLESS)).is_success


def test_open_requests_hold_a_bounded_sum_of_bodies(server, monkeypatch):
    monkeypatch.setattr(traffic, "MOST_OPEN_BYTES", 15_000)
    body = ENDLESS | {"padding": "x" * 10_000}
    with server.http.stream("POST", CHAT, json=body):
        assert server.http.post(CHAT, json=body).status_code == 429
    wait_for(lambda: not len(server.service.traffic))
    assert server.http.post(CHAT, json=body | {"max_tokens": 1}).status_code == 200


def test_a_client_that_stops_reading_is_paused_and_later_gets_its_whole_answer(server):
    whole = server.http.post(COMPLETIONS, json=WORDY).json()["choices"]
    with connect(server) as connection:
        post(connection, COMPLETIONS, WORDY | {"stream": True})
        wait_for(lambda: [each["status"] for each in listed(server)] == ["paused"])
        wait_for(lambda: server.stats().cache_held_bytes == 0)
        assert listed(server)[0]["completion_tokens"] < 4 * 80
        response = HTTPResponse(connection)
        response.begin()
        events = [e for e in response.read().split(b"\n\n") if e.startswith(b"data: {")]
    pieces = [choice for event in events for choice in json.loads(event[6:])["choices"]]
    for choice in whole:
        own = [piece["logprobs"] for piece in pieces if piece["index"] == choice["index"]]
        for name in ("tokens", "token_logprobs"):
            assert [value for each in own for value in each[name]] == choice["logprobs"][name]


def test_an_unread_whole_reply_keeps_its_place_in_the_queue(server):
    with connect(server) as connection:
        post(connection, COMPLETIONS, WORDY)
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert server.http.get("/health").is_success
        assert len(server.service.traffic) == 1


@pytest.fixture(scope="module")
def impatient(smollm):
    with serving_on_a_thread(EngineConfig(str(smollm), "q8", pause_timeout=0.2)) as running:
        yield running


def test_a_request_that_is_left_paused_counts_as_cancelled(impatient):
    with impatient.http.stream("POST", CHAT, json=ENDLESS) as stream:
        impatient.http.post(f"/v1/requests/{stream.headers['x-request-id']}/pause")
        assert b'"stop_reason":"abort"' in stream.read()
    assert f'outcome="cancelled",route="{CHAT}"' in impatient.http.get("/metrics").text


def test_a_client_that_never_reads_again_is_cut_off(impatient):
    server = impatient
    with connect(server) as connection:
        post(connection, COMPLETIONS, WORDY | {"stream": True, "max_tokens": 4000})
        wait_for(lambda: len(server.service.traffic))
        wait_for(lambda: not len(server.service.traffic))
        wait_for(lambda: server.stats().cache_held_bytes == 0)


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/comp", b'POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"pro'],
)
def test_a_request_that_is_never_finished_is_dropped(server, monkeypatch, sent):
    monkeypatch.setattr(limits, "MOST_SILENCE_S", 0.2)
    with connect(server) as connection:
        connection.sendall(sent)
        assert connection.recv(100) == b""


def test_the_wait_for_an_answer_is_no_silence(server, monkeypatch):
    monkeypatch.setattr(limits, "MOST_SILENCE_S", 0.25)
    with connect(server) as connection:
        post(connection, COMPLETIONS, {"prompt": "Once", "max_tokens": 200, "ignore_eos": True})
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("beyond", "status"), [(0, b"200"), (1, b"431")])
def test_headers_have_a_limit(server, beyond, status):
    start, end = b"GET /health HTTP/1.1\r\nPadding: ", b"\r\n\r\n"
    padding = b"x" * (limits.MOST_HEADER_BYTES - len(start + end) + beyond)
    with connect(server) as connection:
        connection.sendall(start + padding + end)
        assert connection.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_of_http2_is_declined_and_the_body_is_read(server, is_chunked):
    body = b'{"prompt": "Hello world"}'
    head = b"POST /tokenize HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    rest = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    if is_chunked:
        rest = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    with connect(server) as connection:
        for _ in range(2):
            connection.sendall(head + rest)
            response = HTTPResponse(connection)
            response.begin()
            assert json.loads(response.read())["count"] == 2


@pytest.mark.parametrize("sent", [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"Hello?\r\n\r\n"])
def test_what_is_no_request_is_refused(server, sent):
    with connect(server) as connection:
        connection.sendall(sent)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_sigterm_lets_open_requests_finish_and_takes_no_more(smollm):
    body = {"model": MODEL, "messages": QUESTION, "seed": 1, "max_tokens": 120}
    body["extra_body"] = {"ignore_eos": True}
    with serving(smollm) as server:
        create = server.openai.chat.completions.create
        expected = create(**body).choices[0].message.content
        stream = create(**body, stream=True)
        control = f"/v1/requests/{stream.response.headers['x-request-id']}"
        assert server.http.post(f"{control}/pause").is_success
        server.process.terminate()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/health").status_code == 200
        assert server.post(CHAT).json()["error"]["code"] == "server_stopping"
        assert server.http.post(f"{control}/resume").is_success
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected
        assert server.process.wait(20) == 0  # well before the timeout


@pytest.mark.parametrize(
    ("timeout", "signals"),
    [("0.2", [signal.SIGTERM]), ("600", [signal.SIGTERM] * 2), ("600", [signal.SIGINT])],
)
def test_the_timeout_or_an_urgent_signal_fails_what_is_left(smollm, timeout, signals):
    with serving(smollm, "--drain-timeout", timeout) as server:
        worker = server.worker
        stream = server.openai.chat.completions.create(
            model=MODEL, messages=QUESTION, stream=True, extra_body={"ignore_eos": True}
        )
        for sent in signals:
            server.process.send_signal(sent)
            wait_for(lambda: "Stopping" in server.log)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait(30) == 0
        assert not worker.is_running()
        assert "Traceback" not in server.log
