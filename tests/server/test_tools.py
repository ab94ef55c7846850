"""Structured output, calls and thinking over HTTP, with OpenAI's client as the oracle."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.server.harness import CHAT, MODEL, QUESTION, pieces_of, serving, text_of
from tests.support.chat_templates import CLOCK, THINKER, WEATHER, written
from tests.worker.puppet import PUPPET

CALLS = [("weather", '{"city": "Åre 🦩"}'), ("clock", "{}")]
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "ok", "schema": OK}}
COLD = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Capital(pydantic.BaseModel):
    city: str
    size: Literal["small", "large"]


@pytest.fixture(scope="module")
def thinker(smollm):
    """SmolLM2 behind a template like Qwen3's."""
    flags = ["--max-model-len", "1024", "--logits-processors", PUPPET, "--chat-template", THINKER]
    with serving(smollm, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def roomy(smollm):
    with serving(smollm, "--max-model-len", "1024") as running:
        yield running


def complete(server, stream, **fields):
    """The one choice, as the client's own helpers put it together."""
    fields = {"model": MODEL, "messages": COLD, "temperature": 0, "max_tokens": 100} | fields
    if not stream:
        return server.openai.chat.completions.create(**fields).choices[0]
    with server.openai.chat.completions.stream(**fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def test_the_clients_parse_gives_an_instance_streamed_or_not(server):
    fields = {"model": MODEL, "temperature": 0, "response_format": Capital}
    fields["messages"] = [{"role": "user", "content": "Name the capital of France, as JSON."}]
    parsed = server.openai.chat.completions.parse(**fields).choices[0].message.parsed
    with server.openai.chat.completions.stream(**fields) as events:
        assert events.get_final_completion().choices[0].message.parsed == parsed
    assert parsed.city == "Paris"


@pytest.mark.parametrize("stream", [False, True])
def test_a_two_round_tool_loop_on_a_template_that_has_no_tools(roomy, stream):
    options = {"tools": [WEATHER], "parallel_tool_calls": False}
    first = complete(roomy, stream, tool_choice="required", **options)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Oslo."}
    second = complete(roomy, stream, messages=[*COLD, first.message, result], **options)
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
    assert "snow" in second.message.content


def test_both_routes_hold_an_answer_to_its_structure(server, route):
    fields = {"response_format": FORMAT, "max_tokens": 60}
    (choice,) = server.answer(route, **fields)["choices"]
    jsonschema.validate(json.loads(text_of(choice)), OK)
    assert "".join(pieces_of(server.chunks(route, **fields))) == text_of(choice)
    (choice,) = server.answer(route, structured_outputs={"choice": [" a ."]})["choices"]
    assert (text_of(choice), choice["finish_reason"]) == (" a .", "stop")
    (choice,) = server.answer(route, response_format={"type": "json_object"})["choices"]
    assert text_of(choice).startswith("{")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": [1]}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": OK}}}},
        {"response_format": FORMAT, "structured_outputs": {"regex": "a"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": OK},
        {"tool_choice": CLOCK, "tools": []},
    ],
)
def test_a_structure_that_cannot_be_honoured_is_a_400_before_any_event(server, route, fields):
    error = server.refusal(route, stream=True, **fields)
    assert error["param"] == next(iter(fields))
    assert error["param"] in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_calls_come_apart(thinker, say, stream):
    script = say("<think>\nHm.\n</think>\n\nOne moment.\n" + written("hermes", CALLS))
    choice = complete(thinker, stream, tools=[WEATHER, CLOCK], extra_body=script)
    message = choice.message
    assert message.model_extra == {"reasoning": "Hm."}
    assert (message.content, calls_of(choice)) == ("One moment.", CALLS)
    assert choice.finish_reason == "tool_calls"


def test_streamed_calls_have_rising_indices_and_one_id_each(thinker, say, validate):
    fields = say(written("hermes", CALLS)) | {"tools": [WEATHER, CLOCK]}
    validate(thinker.answer(CHAT, **fields), "CreateChatCompletionResponse")
    deltas = []
    for chunk in thinker.chunks(CHAT, **fields):
        validate(chunk, "CreateChatCompletionStreamResponse")
        deltas += chunk["choices"][0]["delta"].get("tool_calls", ())
    indices = [delta["index"] for delta in deltas]
    assert indices == sorted(indices)
    named = [at for at, delta in enumerate(deltas) if "id" in delta]
    assert named == [0, indices.index(1)]
    assert len({deltas[at]["id"] for at in named}) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_cap_inside_the_arguments_is_length(thinker, say, vocabulary, stream):
    text = written("hermes", [("weather", '{"city": "Oslo in the south of Norway"}')])
    script = say(text) | {"max_tokens": len(vocabulary.encode(text.partition(" south")[0]).ids)}
    choice = complete(thinker, stream, tools=[WEATHER], extra_body=script)
    assert choice.finish_reason == "length"
    assert calls_of(choice) == [("weather", '{"city": "Oslo in the')]


def test_tools_with_a_response_format_give_a_call_or_a_conforming_answer(thinker, say):
    fields = {"tools": [CLOCK], "response_format": FORMAT}
    (choice,) = thinker.answer(CHAT, **fields, **say('{"ok": true}'))["choices"]
    assert (text_of(choice), choice["finish_reason"]) == ('{"ok": true}', "stop")
    script = {"extra_args": say("<tool_")["extra_args"], "max_tokens": 60}
    script["extra_args"]["say"].pop()  # the model goes on by itself
    (choice,) = thinker.answer(CHAT, **fields, **script, parallel_tool_calls=False)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "clock"


def test_hosted_tools_are_left_out_and_the_other_kinds_work(thinker, say, validate):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "tools": [{"type": "function"} | WEATHER["function"]]},
        {"type": "custom", "custom": {"name": "shell"}},
    ]
    calls = [("sky.weather", '{"city": "Oslo"}'), ("shell", '{"input": "ls \\"a\\""}')]
    reply = thinker.answer(CHAT, tools=tools, **say(written("hermes", calls)))
    validate(reply, "CreateChatCompletionResponse")
    message = reply["choices"][0]["message"]
    function, custom = message["tool_calls"]
    assert function["function"] == {"name": "sky.weather", "arguments": '{"city": "Oslo"}'}
    assert custom["custom"] == {"name": "shell", "input": 'ls "a"'}
    assert "The hosted tool 'web_search' is left out" in thinker.log
    replayed = "".join(thinker.prompt_tokens([*COLD, message], tools=tools))
    assert written("hermes", calls).replace(">\n<", "><") in replayed
    assert "web_search" not in replayed


def test_with_none_the_model_is_not_told_of_the_tools(thinker):
    plain = thinker.prompt_tokens(COLD)
    assert thinker.prompt_tokens(COLD, tools=[CLOCK], tool_choice="none") == plain
    assert thinker.prompt_tokens(COLD, tools=[CLOCK]) != plain


@pytest.mark.parametrize("arguments", ["", "[1]", '{"city": '])
def test_broken_calls_can_be_replayed_beside_tools(thinker, roomy, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Noon"}]
    for server in (thinker, roomy):
        assert "Noon" in "".join(server.prompt_tokens([*COLD, *turns], tools=[CLOCK]))


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_thinking_is_accepted_back_under_either_name(thinker, key):
    answer = {"role": "assistant", "content": "Cold.", key: "Hm."}
    assert "<think>Hm.</think>Cold." in "".join(thinker.prompt_tokens([*COLD, answer, *COLD]))


def test_a_budget_closes_the_thinking_and_the_schema_binds_after_it(thinker):
    fields = {"chat_template_kwargs": {"opens": True}, "response_format": FORMAT, "max_tokens": 80}
    reply = thinker.answer(CHAT, thinking_token_budget=5, logprobs=True, **fields)
    (choice,) = reply["choices"]
    tokens = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert choice["message"]["reasoning"] == "".join(tokens[:5]).strip("\n")
    jsonschema.validate(json.loads(text_of(choice)), OK)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none", "chat_template_kwargs": {"opens": 1, "enable_thinking": True}},
    ],
)
def test_with_thinking_off_the_schema_binds_at_once(thinker, fields):
    (choice,) = thinker.answer(CHAT, response_format=FORMAT, max_tokens=60, **fields)["choices"]
    assert "reasoning" not in choice["message"]
    jsonschema.validate(json.loads(text_of(choice)), OK)


def test_usage_counts_the_thinking_of_every_choice(thinker, say, vocabulary):
    def thought(text):
        reply = thinker.openai.chat.completions.create(
            model=MODEL, messages=QUESTION, n=2, extra_body=say(text)
        )
        return reply.usage.completion_tokens_details.reasoning_tokens

    thinking = "<think>\nHm, snow."
    assert thought(f"{thinking}\n</think>\n\nCold.") == 2 * len(vocabulary.encode(thinking).ids)
    assert thought("Cold.") == 0
