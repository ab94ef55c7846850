"""Schemas, thinking and calls work together in every dialect."""

import json

import jsonschema
import pytest

from tests.server.dialects.wire import MESSAGES, RESPONSES
from tests.server.every_route.wire import Said, ask, holding_to, offering, post, prompt_ids, refusal
from tests.server.harness import CHAT
from tests.support.chat_templates import CLOCK, WEATHER, written

OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
THINKING_OFF = {
    CHAT: {"reasoning_effort": "none"},
    RESPONSES: {"reasoning": {"effort": "none"}},
    MESSAGES: {"thinking": {"type": "disabled"}},
}


def assert_conforms(said):
    assert said.end == "stop"
    jsonschema.validate(json.loads(said.text), OK)


def test_a_greedy_model_that_prefers_whitespace_still_ends_its_json(small, pieces):
    blanks = ["▁", "▁▁", "<0x20>", "<0x0A>", "<0x0D>", "<0x09>"]
    fields = {"logit_bias": dict.fromkeys(map(pieces.token_to_id, blanks), 100), "max_tokens": 400}
    assert ask(small, CHAT, **fields, **THINKING_OFF[CHAT]).end == "length"
    assert_conforms(ask(small, CHAT, **fields, **THINKING_OFF[CHAT], **holding_to(CHAT, OK)))


def test_a_schema_that_cannot_be_enforced_is_refused_before_any_event(small, route):
    fields = holding_to(route, {"type": "array", "uniqueItems": True})
    message = refusal(post(small, route, stream=True, **fields))["message"]
    assert next(iter(fields)) in message and "uniqueItems" in message


def test_a_schema_binds_after_the_thinking(small, dialect, stream, saying):
    fields = saying("<think>\nthe fox\n</think>") | {"max_tokens": 400, "stream": stream}
    said = ask(small, dialect, **fields, **holding_to(dialect, OK))
    assert said.thinking == "the fox"
    assert_conforms(said)


def test_with_thinking_off_a_schema_binds_at_once(small, dialect):
    fields = {"max_tokens": 400, "chat_template_kwargs": {"opens": True}} | THINKING_OFF[dialect]
    said = ask(small, dialect, **fields, **holding_to(dialect, OK))
    assert said.thinking == ""
    assert_conforms(said)


def test_tools_with_a_schema_give_a_call_or_a_conforming_answer(small, dialect, stream, saying):
    fields = offering(dialect, CLOCK) | holding_to(dialect, OK) | {"stream": stream}
    call = saying(written("hermes", [("clock", "{}")]) + "</s>")
    assert ask(small, dialect, **fields, **call) == Said("", "stop", calls=["clock"])
    assert_conforms(ask(small, dialect, **fields, **saying("{") | {"max_tokens": 300}))


def test_each_call_has_an_id_of_its_own(small, dialect, stream, saying):
    calls = [("clock", "{}"), ("weather", '{"city": "Oslo"}'), ("clock", "{}")]
    script = saying(written("hermes", calls) + "</s>")
    said = ask(small, dialect, stream=stream, **offering(dialect, WEATHER, CLOCK), **script)
    assert said.calls == [name for name, _ in calls]
    assert len(set(said.call_ids)) == 3


@pytest.mark.parametrize("arguments", ["", "[1]", '{"city": ', [1], None], ids=repr)
def test_a_broken_call_can_be_replayed(small, dialect, pieces, arguments):
    function = {"name": "clock", "arguments": arguments}
    used = {"type": "tool_use", "id": "1", "name": "clock", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "noon"}
    turns = {
        CHAT: [
            {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
            {"role": "tool", "content": "noon"},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "1"} | function,
            {"type": "function_call_output", "call_id": "1", "output": "noon"},
        ],
        MESSAGES: [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}],
    }
    chat = [{"role": "user", "content": "go on"}, *turns[dialect]]
    token_ids = prompt_ids(small, dialect, chat, **offering(dialect, CLOCK))
    replayed = pieces.decode(token_ids).partition("go on")[2]
    assert "clock" in replayed and "noon" in replayed
