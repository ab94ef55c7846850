"""Whenever a client hangs up, and on whichever route, its work stops within a step."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from stretto.config import EngineConfig
from tests.server.every_route.wire import body, held, send, serving_with_its_worker
from tests.server.harness import COMPLETIONS, wait_for

ENDLESS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def narrow(awkward):
    """It runs one request at a time, and reads a prompt a token a step."""
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 1, "enable_prefix_caching": False}
    config = EngineConfig(awkward, threads=1, cache_memory="32MiB", **limits)
    with serving_with_its_worker(config) as running:
        yield running


def connect(server, route, *prompt, **fields):
    asked = body(route, *prompt, **ENDLESS, **fields)
    return send(server, server.http.build_request("POST", route, json=asked))


def statuses(server):
    return [each["status"] for each in server.http.get("/v1/requests").json()["data"]]


def steps_after_hanging_up(server, connection):
    """The worker is held, so the time that the news takes to cross two sockets does not count."""
    with ThreadPoolExecutor(1) as pool, held(server):
        before = pool.submit(server.stats)
        connection.close()
        wait_for(lambda: not len(server.service.traffic))
    after = server.stats()
    assert (after.queued, after.running, after.paused, after.cache_held_bytes) == (0, 0, 0, 0)
    return after.steps - before.result().steps


@pytest.mark.parametrize(("status", "words"), [("prefill", 30_000), ("decode", 1)])
def test_a_running_request_takes_at_most_one_more_step(narrow, route, stream, status, words):
    with connect(narrow, route, " fox" * words, stream=stream) as connection:
        wait_for(lambda: statuses(narrow) == [status])
        assert narrow.stats().cache_held_bytes > 0
        assert steps_after_hanging_up(narrow, connection) <= 1


def test_a_queued_request_leaves_and_the_one_ahead_goes_on(narrow, route, stream):
    with connect(narrow, COMPLETIONS) as connection:
        wait_for(lambda: statuses(narrow) == ["decode"])
        with connect(narrow, route, stream=stream):
            wait_for(lambda: narrow.stats().queued)
        wait_for(lambda: statuses(narrow) == ["decode"])
        stats = narrow.stats()
        assert (stats.queued, stats.running) == (0, 1)
        assert steps_after_hanging_up(narrow, connection) <= 1
