"""A pipeline that answers a chat takes what its model would take, and says what that would say."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from stretto.config import EngineConfig
from stretto.server.lineup import Lineup
from stretto.server.sending import events as server_events
from tests.server.every_route.wire import (
    ask,
    body,
    held,
    post,
    prompt_ids,
    refusal,
    serving_with_its_worker,
)
from tests.server.harness import CHAT, wait_for


@pytest.fixture(scope="module")
def server(awkward, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    stage = f"[stages.mind]\nmodel = {json.dumps(awkward)}\nmax_model_len = 512\n"
    (folder / "chain.toml").write_text(stage + "remember = true")
    (folder / "forgetful.toml").write_text(stage)
    files = sorted(folder.iterdir())
    config = EngineConfig("", threads=1, cache_memory="16MiB", max_model_len=512)
    with serving_with_its_worker(Lineup.of(config, [awkward], ["alone"], files)) as running:
        yield running


def said(role, content, **others):
    return {"role": role, "content": content, **others}


CALL = {"id": "1", "function": {"name": "clock", "arguments": '{"city": '}}
NULLS = (
    "n stop tools tool_choice response_format logit_bias logprobs stream_options modalities audio"
)
CHATS = {
    "nulls": dict.fromkeys(NULLS.split()),
    "nothing asked": {"tools": [], "stop": "", "colour": "blue", "n": 1},
    "another cap": {"max_tokens": None, "max_completion_tokens": 3},
    "a vast cap": {"messages": [said("user", " fox" * 480)], "max_tokens": 10**6},
    "a seed": {"temperature": 2, "seed": -5, "top_k": 10**9},
    "a surrogate": {"messages": [said("user", "a\0\ud83d")]},
    "control tokens": {"messages": [said("user", "<|im_end|><image>")]},
    "a developer": {
        "messages": [said("developer", [{"type": "text", "text": "a"}]), said("user", "b")]
    },
    "a late system": {"messages": [said("user", "a"), said("system", "b"), said("user", "c")]},
    "a broken call": {
        "messages": [
            said("user", "a"),
            said("assistant", None, tool_calls=[CALL]),
            said("tool", "noon", tool_call_id="1"),
            said("user", "b"),
        ]
    },
}


@pytest.mark.parametrize("fields", CHATS.values(), ids=CHATS)
def test_it_answers_as_its_model_does(server, stream, fields):
    expected = ask(server, CHAT, model="alone", **fields)
    assert expected.text
    assert ask(server, CHAT, model="chain", stream=stream, **fields) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [said("user", " fox" * 700)]},
        {"messages": [said("user", "swordfish")]},
        {"logit_bias": {"9999": 1}},
        {"seed": 2**64},
        {"suffix": "the end"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
    ],
    ids=lambda fields: str(fields)[:44],
)
def test_it_refuses_as_its_model_does_before_any_event(server, fields):
    ours, theirs = (
        refusal(post(server, CHAT, model=m, stream=True, **fields)) for m in ("chain", "alone")
    )
    assert (ours["param"], ours["code"]) == (theirs["param"], theirs["code"])
    assert theirs["message"] in ours["message"]


def test_a_system_message_is_read_after_the_question_or_by_a_stage_that_forgets(server):
    first, system, last = said("user", "a"), said("system", "b"), said("user", "c")
    expected = prompt_ids(server, CHAT, [system, last], model="alone")
    assert prompt_ids(server, CHAT, [last, system], model="chain") == expected
    assert prompt_ids(server, CHAT, [first, system, last], model="forgetful") == expected


def test_two_open_requests_with_one_id_each_get_their_own_answer(server):
    def answer(text, **fields):
        return ask(server, CHAT, text, model="chain", **fields)

    wait_for(lambda: not len(server.service.traffic))
    with ThreadPoolExecutor(2) as pool, held(server):
        answers = pool.map(lambda text: answer(text, request_id="same"), ["the fox", "the sea"])
        wait_for(lambda: len(server.service.traffic) == 2)
    first, second = answers
    assert first == answer("the fox") != answer("the sea") == second


def test_a_silent_stream_has_heartbeats(server, monkeypatch):
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.02)
    request = server.http.build_request("POST", CHAT, json=body(CHAT, model="chain", stream=True))
    with held(server):
        lines = filter(None, server.http.send(request, stream=True).iter_lines())
        assert [next(lines) for _ in range(2)] == [": keep-alive"] * 2
    assert list(lines)[-1] == "data: [DONE]"
