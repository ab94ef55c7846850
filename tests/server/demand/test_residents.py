"""Models load at their first request, and go when they are idle or in the way."""

import asyncio
import gc
import json
import shutil
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from stretto import LLM, LoRARequest, SamplingParams
from stretto.config import EngineConfig, format_bytes
from stretto.loading import hub_client
from stretto.server.demand import residents
from stretto.server.demand.memory import Room, measure_room
from stretto.server.lineup import Lineup
from tests.server.harness import CHAT, QUESTION, serving_on_a_thread, wait_for
from tests.support.adapters import build_adapter
from tests.support.shelves import talker_as_gguf
from tests.support.workers import worker_of

CONFIG = EngineConfig("", threads=1, cache_memory="32MiB")
BODY = {"messages": QUESTION, "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def folder(talker, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        (root / name).symlink_to(talker(seed))
    return root


@pytest.fixture(scope="module")
def alone(folder):
    """What a model answers when it is loaded by itself."""

    def answer(name, **options):
        llm = LLM(folder / name, threads=1, cache_memory="32MiB", **options)
        return llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text

    return answer


@pytest.fixture(scope="module")
def running(folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        empty = tmp_path_factory.mktemp("hub")
        patch.setattr(hub_client, "cache_root", lambda: empty)
        options = {"model_dirs": (folder,), "lora_dir": tmp_path_factory.mktemp("adapters")}
        with serving_on_a_thread(Lineup.of(CONFIG, []), idle_timeout=0, **options) as server:
            yield server


@pytest.fixture
def server(running):
    """It unloads a model as soon as that is idle, so each test starts and ends with none."""
    yield running
    wait_for(lambda: not loaded(running) and not running.service.fleet.engines)


@pytest.fixture
def loads(server, monkeypatch):
    return Loads(server.service.fleet, monkeypatch)


class Loads:
    """Lists the fleet's loads, and holds each back until `may_go` is set."""

    def __init__(self, fleet, monkeypatch):
        self.paths, self.may_go = [], threading.Event()
        real = fleet.load

        async def load(wanted):
            self.paths.append(wanted.config.model)
            await asyncio.to_thread(self.may_go.wait, 60)
            return await real(wanted)

        monkeypatch.setattr(fleet, "load", load)


def ask(server, model):
    return server.http.post(CHAT, json=BODY | {"model": model})


def answer(server, model):
    response = ask(server, model)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def loaded(server):
    return {each["id"] for each in server.http.get("/v1/models").json()["data"] if each["loaded"]}


def open_requests(server):
    return len(server.http.get("/v1/requests").json()["data"])


@contextmanager
def in_use(server, model):
    """A paused stream, which goes on afterwards."""
    body = BODY | {"model": model, "stream": True, "ignore_eos": True, "max_tokens": 450, "n": 8}
    with server.http.stream("POST", CHAT, json=body) as stream:
        route = f"/v1/requests/{stream.headers['x-request-id']}"
        assert server.http.post(f"{route}/pause").json()["status"] == "paused"
        yield
        server.http.post(f"{route}/resume")
        assert stream.read().count(b'"finish_reason":"length"') == 8


def test_each_model_answers_as_it_does_alone_also_when_loaded_again(server, alone):
    expected = {name: alone(name) for name in "ab"}
    assert expected["a"] != expected["b"]
    for name in "aba":
        assert answer(server, name) == expected[name]
        wait_for(lambda: not loaded(server))


def test_first_requests_share_one_load_and_the_server_answers_meanwhile(server, loads, alone):
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(answer, server, "a") for _ in range(6)]
        wait_for(lambda: loads.paths and open_requests(server) == 6)
        assert server.http.get("/health").status_code == 200
        assert not loaded(server)
        loads.may_go.set()
        assert {each.result() for each in answers} == {alone("a")}
    assert len(loads.paths) == 1


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_hang_up_during_a_load_harms_nobody(server, loads, alone, is_shared):
    body = json.dumps(BODY | {"model": "a"})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with ThreadPoolExecutor(1) as pool:
        with socket.create_connection(server.address) as connection:
            connection.sendall((head + body).encode())
            wait_for(lambda: loads.paths)
            other = pool.submit(answer, server, "a") if is_shared else None
            wait_for(lambda: open_requests(server) == 1 + is_shared)
        loads.may_go.set()
        assert (other.result() if other else answer(server, "a")) == alone("a")
    wait_for(lambda: not open_requests(server))


def test_a_failed_load_is_an_error_for_its_request_alone(server, folder, talker, alone):
    broken = shutil.copytree(talker(), folder / "broken")
    (broken / "tokenizer.json").write_text("{}")
    with in_use(server, "b"):
        response = ask(server, "broken")
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (503, "model_load_failed")
    assert "tokenizer.json" in error["message"]
    shutil.copy(talker() / "tokenizer.json", broken)
    assert answer(server, "broken") == alone("a")
    shutil.rmtree(broken)
    wait_for(lambda: not loaded(server))
    assert ask(server, "broken").status_code == 404


def test_a_model_that_a_new_worker_cannot_load_as_it_was_is_loaded_afresh(
    server, folder, talker, alone
):
    (link := folder / "changing").symlink_to(talker(0))
    body = BODY | {"model": "changing", "stream": True, "ignore_eos": True, "max_tokens": 450}
    with in_use(server, "c"), server.http.stream("POST", CHAT, json=body | {"n": 8}) as stream:
        server.http.post(f"/v1/requests/{stream.headers['x-request-id']}/pause")
        with server.service.catalogue.hold(server.service.catalogue.models["changing"]):
            link.unlink()
            link.symlink_to(talker(1))
            worker_of(server.service.fleet).kill()
            assert b"have changed since it was loaded" in stream.read()
            assert loaded(server) == {"c"}
            assert answer(server, "changing") == alone("b")
    link.unlink()


def test_an_ended_request_and_its_unloaded_model_are_freed_without_a_collection(server):
    gc.disable()
    try:
        with in_use(server, "a"):
            exchange = weakref.ref(next(iter(server.service.traffic)))
            engine = weakref.ref(server.service.fleet.engines[0])
        wait_for(lambda: exchange() is None and engine() is None, 10)
    finally:
        gc.enable()


def test_a_model_in_use_is_not_idle(server):
    with in_use(server, "a"):
        answer(server, "a")
        answer(server, "b")
        wait_for(lambda: "b" not in loaded(server))
        assert loaded(server) == {"a"}


def test_a_request_that_cannot_be_served_loads_nothing(server, loads):
    assert "set model to one of them: a, b, c" in ask(server, None).text
    response = server.http.post("/v1/audio/speech", json={"model": "a", "input": "Hi"})
    assert "cannot speak" in response.text
    assert not loads.paths


def test_only_a_name_that_is_offered_is_served(server, loads, folder, talker):
    for name in (str(talker()), str(folder / "a"), f"../{folder.name}/a", "./a", "a/", "a\0", "~"):
        assert ask(server, name).json()["error"]["code"] == "model_not_found"
    assert not loads.paths


def test_an_adapter_keeps_its_model_loaded(server, talker):
    build_adapter(server.service.options.lora_dir / "tuned", talker())
    body = {"lora_name": "tuned", "lora_path": "tuned"}
    for refused in (body, body | {"model": "a", "lora_name": "b"}):
        assert server.http.post("/v1/load_lora_adapter", json=refused).status_code == 400
    assert server.http.post("/v1/load_lora_adapter", json=body | {"model": "a"}).is_success
    assert answer(server, "tuned") != answer(server, "a")
    assert loaded(server) == {"a", "tuned"}
    assert server.http.post("/v1/unload_lora_adapter", json=body).is_success


def test_the_client_does_not_repeat_a_load_that_failed(server, loads, folder, talker):
    broken = shutil.copytree(talker(), folder / "damaged")
    (broken / "tokenizer.json").write_text("{}")
    loads.may_go.set()
    with pytest.raises(openai.InternalServerError, match="cannot be loaded"):
        server.openai.with_options(max_retries=1).chat.completions.create(model="damaged", **BODY)
    shutil.rmtree(broken)
    assert len(loads.paths) == 1


def test_an_adapter_follows_its_model_when_that_is_loaded_afresh(server, folder, talker, alone):
    (link := folder / "moving").symlink_to(talker(0))
    adapter = server.service.options.lora_dir / "follower"
    build_adapter(adapter, talker())
    body = {"lora_name": "follower", "lora_path": "follower", "model": "moving"}
    assert server.http.post("/v1/load_lora_adapter", json=body).is_success
    try:
        link.unlink()
        link.symlink_to(talker(1))
        worker_of(server.service.fleet).kill()
        wait_for(lambda: "moving" not in loaded(server))
        llm = LLM(folder / "b", threads=1, cache_memory="32MiB")
        params, lora = SamplingParams(temperature=0, max_tokens=8), LoRARequest("own", 1, adapter)
        (expected,) = llm.chat(QUESTION, params, lora_request=lora)
        assert answer(server, "follower") == expected.outputs[0].text != alone("b")
        assert loaded(server) == {"moving", "follower"}
    finally:
        server.http.post("/v1/unload_lora_adapter", json=body)
        link.unlink()


class TestBesideANamedModel:
    """The machine has room for `room.models` of those on demand."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(folder):
        config = EngineConfig("", "q8", threads=1, cache_memory="32MiB")
        lineup = Lineup.of(config, [str(folder / "a")], ["named"])
        with serving_on_a_thread(lineup, model_dirs=(folder,)) as running:
            yield running

    @pytest.fixture
    def room(self, server, monkeypatch):
        class Machine:
            each_bytes = server.service.catalogue._stock.offers["a"].needed_bytes("q8")
            models = 2.5

        async def measure(fleet, config):
            kept = (await measure_room(fleet, config)).kept_bytes
            free = (Machine.models - (len(fleet.engines) - 1)) * Machine.each_bytes
            return Room(int(free) + kept, kept)

        monkeypatch.setattr(residents, "measure_room", measure)
        return Machine

    def test_a_request_with_no_name_gets_the_named_model(self, server):
        for name in (None, "claude-haiku-4-5"):
            assert ask(server, name).json()["model"] == "named"

    def test_the_least_recently_used_makes_room(self, server, room, alone):
        for name in "abac":
            answer(server, name)
        assert loaded(server) == {"named", "a", "c"}
        answer(server, "b")
        assert loaded(server) == {"named", "b", "c"}
        assert answer(server, "named") == alone("a", quantize="q8")

    def test_a_model_in_use_never_makes_room(self, server, room):
        with in_use(server, "a"):
            answer(server, "b")
            answer(server, "c")
            assert loaded(server) == {"named", "a", "c"}
            with in_use(server, "c"):
                response = ask(server, "b")
        assert response.status_code == 503
        assert "no longer in use: " in response.text
        assert "x-should-retry" not in response.headers
        answer(server, "b")

    def test_a_model_that_cannot_fit_says_both_numbers_and_unloads_nothing(self, server, room):
        for name in "ab":
            answer(server, name)
        room.models = 0.5
        response = ask(server, "c")
        assert response.headers["x-should-retry"] == "false"
        error = response.json()["error"]
        assert error["code"] == "insufficient_memory"
        needed, free = format_bytes(room.each_bytes), format_bytes(room.each_bytes // 2)
        assert f"needs about {needed} of memory, but only {free} " in error["message"]
        assert loaded(server) == {"named", "a", "b"}

    def test_quantize_passes_over_a_file_that_is_quantised(self, server, folder, talker, alone):
        file = talker_as_gguf(talker(), "Q4_0").write(folder / "small.gguf")
        assert answer(server, "small") == alone("small.gguf")
        file.unlink()
