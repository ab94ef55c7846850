"""Pausing, resuming and cancelling over HTTP. The oracle is the uninterrupted request."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from openai.types.chat import ChatCompletion

from stretto.config import EngineConfig
from stretto.server.sending import events as server_events
from tests.server.harness import (
    ABORTED,
    BODIES,
    CHAT,
    COMPLETIONS,
    MODEL,
    ending_of,
    serving_on_a_thread,
    wait_for,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

ENDLESS = 8000


@pytest.fixture(scope="module")
def server(smollm):
    """It has room for one request at a time."""
    config = EngineConfig(str(smollm), quantize="q8", max_num_seqs=1, max_num_batched_tokens=8)
    with serving_on_a_thread(config) as running:
        yield running


def create(server, route, max_tokens=64, stream=True, **fields):
    api = server.openai.chat.completions if route == CHAT else server.openai.completions
    extra = {"ignore_eos": True, "seed": 1, "temperature": 1} | fields
    return api.create(
        model=MODEL, max_tokens=max_tokens, stream=stream, extra_body=extra, **BODIES[route]
    )


def id_of(stream):
    return stream.response.headers["x-request-id"]


def tell(server, request_id, action):
    response = server.http.post(f"/v1/requests/{request_id}/{action}")
    return response.json()["status"] if response.is_success else response.status_code


def text_of(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(c.delta.content if hasattr(c, "delta") else c.text for c in choices)


def test_a_paused_stream_holds_no_memory_and_resumes_to_the_same_answer(server, route):
    with create(server, route) as stream:
        first = next(stream)
        assert first.id == id_of(stream)
        assert [tell(server, first.id, "pause") for _ in range(2)] == ["paused"] * 2
        wait_for(lambda: server.stats().paused)
        assert server.stats().cache_held_bytes == 0
        uninterrupted = text_of(create(server, route))
        assert tell(server, first.id, "resume") == "decode"
        assert text_of([first, *stream]) == uninterrupted
    assert [tell(server, first.id, action) for action in ("pause", "resume", "cancel")] == [404] * 3


def test_a_queued_stream_can_be_paused_and_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.02)
    with create(server, CHAT, ENDLESS) as ahead, create(server, CHAT) as queued:
        assert tell(server, id_of(queued), "resume") == "queued"
        assert tell(server, id_of(queued), "pause") == "paused"
        assert tell(server, id_of(ahead), "cancel") == "cancelled"
        wait_for(lambda: server.stats().running == 0)
        lines = filter(None, queued.response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        tell(server, id_of(queued), "resume")
        assert next(line for line in lines if line != ": keep-alive").startswith("data: {")


def test_a_long_prompt_shows_as_prefill_and_is_cancelled_with_no_text(server):
    with create(server, COMPLETIONS, prompt=[300] * 8000) as stream:
        wait_for(lambda: tell(server, id_of(stream), "resume") == "prefill")
        tell(server, id_of(stream), "cancel")
        (chunk,) = stream
    assert (chunk.choices[0].text, ending_of(chunk)) == ("", ABORTED)


def test_a_cancelled_stream_ends_every_choice_as_aborted(server, route):
    with create(server, route, ENDLESS, n=2, stream_options={"include_usage": True}) as stream:
        tell(server, next(stream).id, "cancel")
        *chunks, last = stream
    assert list(map(ending_of, chunks[-2:])) == [ABORTED] * 2
    assert 0 < last.usage.completion_tokens < ENDLESS
    wait_for(lambda: server.stats().cache_held_bytes == 0)


def test_a_whole_reply_is_reached_by_the_id_that_its_client_chose(server):
    chosen = "job 7/é?"
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(create, server, CHAT, ENDLESS, stream=False, request_id=chosen)
        wait_for(lambda: tell(server, quote(f"chatcmpl-{chosen}"), "cancel") == "cancelled")
        reply = pending.result()
    assert (reply.id, ending_of(reply)) == (f"chatcmpl-{chosen}", ABORTED)
    ChatCompletion.model_validate(reply.to_dict(warnings=False))
    assert reply._request_id == quote(reply.id)


def test_an_urgent_request_pauses_a_less_urgent_one_when_the_cache_is_full(smollm):
    # Either request fits in these 4 MiB, but not both of their prompts.
    config = EngineConfig(str(smollm), quantize="q8", cache_memory="4MiB")
    lasting = {"prompt": [300] * 100, "max_tokens": 64}
    with serving_on_a_thread(config) as server:
        with create(server, COMPLETIONS, **lasting, priority=1) as patient:
            first = next(patient)
            urgent = create(server, COMPLETIONS, 2, stream=False, prompt=[301] * 100, priority=0)
            assert (urgent.usage.completion_tokens, server.stats().pauses) == (2, 1)
            interrupted = text_of([first, *patient])
        assert interrupted == text_of(create(server, COMPLETIONS, **lasting))
