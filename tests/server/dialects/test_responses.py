"""/v1/responses, held to OpenAI's client, its schemas, and the same request as a chat."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.dialects.wire import (
    ASKED,
    RESPONSES,
    answer,
    events,
    outline,
    post,
    prompt_of,
    script,
)
from tests.server.harness import CHAT, MODEL, QUESTION
from tests.support.chat_templates import CLOCK, WEATHER, written

SKY = {"type": "function"} | WEATHER["function"]
TOOLS = [
    SKY,
    {"type": "web_search"},
    {"type": "custom", "name": "shell"},
    {"type": "namespace", "name": "a.b", "tools": [{"type": "function"} | CLOCK["function"]]},
]
CALLS = [("weather", '{"city": "Åre 🦩"}'), ("shell", '{"input": "ls"}'), ("a.b.clock", "{}")]
EVERYTHING = "<think>\nHm, snow.\n</think>\n\nOne moment.\n" + written("hermes", CALLS)


class Capital(pydantic.BaseModel):
    city: str
    size: Literal["small", "large"]


def create(server, stream, **fields):
    """As the client's own accumulator puts it together."""
    fields = {"model": MODEL, "temperature": 0, "max_output_tokens": 100} | fields
    if not stream:
        return server.openai.responses.create(**fields)
    with server.openai.responses.stream(**fields) as running:
        return running.get_final_response()


def without_ids(items):
    return [{key: item[key] for key in item if key not in ("id", "call_id")} for item in items]


@pytest.mark.parametrize("stream", [False, True])
def test_a_sampled_answer_and_its_usage_are_the_chats(server, stream):
    system = {"role": "system", "content": "Be brief."}
    options = {
        "temperature": 0.8,
        "top_p": 0.9,
        "seed": 7,
        "stop": ["."],
        "cache_salt": str(stream),
    }
    chat = answer(server, CHAT, messages=[system, *QUESTION], max_tokens=100, **options)
    reply = create(server, stream, instructions="Be brief.", input=ASKED, extra_body=options)
    assert (reply.status, reply.store) == ("completed", False)
    assert reply.created_at <= reply.completed_at
    assert reply.output_text == chat["choices"][0]["message"]["content"]
    assert reply.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert reply.usage.output_tokens == chat["usage"]["completion_tokens"]
    assert reply.usage.input_tokens_details.cached_tokens > 0


def test_the_count_is_the_prompts_even_past_the_context(server):
    fields = {"model": MODEL, "instructions": "Be brief.", "input": ASKED, "tools": [SKY]}
    count = server.openai.responses.input_tokens.count
    counted = count(**fields)
    assert counted.object == "response.input_tokens"
    assert counted.input_tokens == create(server, False, **fields).usage.input_tokens
    assert count(**fields | {"instructions": "word " * 300}).input_tokens > 300
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        count(**fields, previous_response_id="resp_1")


def test_the_clients_parse_gives_an_instance_streamed_or_not(server):
    fields = {"input": "Name the capital of France, as JSON.", "text_format": Capital}
    parsed = server.openai.responses.parse(model=MODEL, temperature=0, **fields).output_parsed
    assert parsed.city == "Paris"
    assert create(server, True, **fields).output_parsed == parsed


@pytest.mark.parametrize("stream", [False, True])
def test_a_two_round_tool_loop(thinker, say, stream):
    options = {"tools": [SKY], "extra_body": say("<think>\nAsk.\n</think>\n\n")}
    options["extra_body"] = {"extra_args": {"say": options["extra_body"]["extra_args"]["say"][:-1]}}
    choice = {"type": "function", "name": "weather"}
    first = create(thinker, stream, input=QUESTION, tool_choice=choice, **options)
    thinking, call = first.output
    assert (thinking.content[0].text, call.name) == ("Ask.", "weather")
    assert json.loads(call.arguments).keys() == {"city"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is snowing."}
    second = create(
        thinker, stream, input=[*QUESTION, *first.output, result], tools=[SKY], tool_choice="none"
    )
    function = {"name": "weather", "arguments": call.arguments}
    turns = [
        {"role": "assistant", "reasoning": "Ask.", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "It is snowing."},
    ]
    chat = answer(thinker, CHAT, messages=[*QUESTION, *turns], max_tokens=100)
    assert second.output_text == chat["choices"][0]["message"]["content"]
    assert second.usage.input_tokens == chat["usage"]["prompt_tokens"]


def test_every_kind_of_item_comes_out_and_goes_back_in(thinker, say, vocabulary, validate, caplog):
    reply = answer(thinker, RESPONSES, tools=TOOLS, **script(say, EVERYTHING, RESPONSES))
    validate(reply, "Response")
    thinking, text, weather, shell, clock = reply["output"]
    assert thinking["content"] == [{"type": "reasoning_text", "text": "Hm, snow."}]
    assert text["content"][0]["text"] == "One moment."
    assert (weather["name"], weather["arguments"]) == CALLS[0]
    assert (shell["type"], shell["name"], shell["input"]) == ("custom_tool_call", "shell", "ls")
    assert (clock["namespace"], clock["name"]) == ("a.b", "clock")
    thought = len(vocabulary.encode("<think>\nHm, snow.").ids)
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == thought
    assert "The hosted tool 'web_search' is left out" in caplog.text
    assert [tool["type"] for tool in reply["tools"]] == ["function", "custom", "namespace"]

    chat = answer(thinker, CHAT, tools=TOOLS, **say(EVERYTHING))["choices"][0]["message"]
    result = {"type": "custom_tool_call_output", "call_id": shell["call_id"], "output": "a.txt"}
    assert prompt_of(
        thinker, RESPONSES, tools=TOOLS, input=[*QUESTION, *reply["output"], result]
    ) == prompt_of(
        thinker, CHAT, tools=TOOLS, messages=[*QUESTION, chat, {"role": "tool", "content": "a.txt"}]
    )


def test_the_events_come_in_order_and_add_up_to_the_whole(thinker, say, validate):
    fields = {"tools": TOOLS, "cache_salt": "events"} | script(say, EVERYTHING, RESPONSES)
    sent = events(thinker, RESPONSES, **fields)
    for event in sent:
        validate(event, "ResponseStreamEvent")

    def item(name, has_part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert outline(event["type"].removeprefix("response.") for event in sent) == [
        *("created", "in_progress"),
        *item("reasoning_text", True),
        *item("output_text", True),
        *item("function_call_arguments", False),
        *item("custom_tool_call_input", False),
        *item("function_call_arguments", False),
        "completed",
    ]
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    output = sent[-1]["response"]["output"]
    assert [e["item"] for e in sent if e["type"] == "response.output_item.done"] == output
    assert without_ids(output) == without_ids(answer(thinker, RESPONSES, **fields)["output"])
    joined = [
        "".join(e.get("delta", "") for e in sent if e.get("item_id") == each["id"])
        for each in output
    ]
    assert joined == ["Hm, snow.", "One moment.", CALLS[0][1], "ls", "{}"]
    assert all(output[e["output_index"]]["id"] == e["item_id"] for e in sent if "item_id" in e)


def test_a_cap_inside_the_arguments_leaves_the_call_incomplete(thinker, say, vocabulary, validate):
    text = written("hermes", [("weather", '{"city": "Oslo in the south"}')])
    cap = len(vocabulary.encode(text.partition(" south")[0]).ids)
    fields = script(say, text, RESPONSES) | {"max_output_tokens": cap, "tools": [SKY]}
    last = events(thinker, RESPONSES, **fields)[-1]
    validate(last, "ResponseIncompleteEvent")
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    (call,) = last["response"]["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", '{"city": "Oslo in the')


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_thinking_comes_back_in_either_member(thinker, say, kept):
    fields = script(say, "<think>\nÅ.\n</think>\n\nCold.", RESPONSES)
    reply = answer(thinker, RESPONSES, include=["reasoning.encrypted_content"], **fields)
    thinking, text = reply["output"]
    items = [*QUESTION, {"type": "reasoning", "summary": [], kept: thinking[kept]}, text, *QUESTION]
    assert "<think>Å.</think>Cold." in prompt_of(thinker, RESPONSES, input=items)


def test_the_effort_reaches_a_model_that_thinks(thinker):
    off = prompt_of(thinker, RESPONSES, reasoning={"effort": "none"})
    assert off == prompt_of(thinker, CHAT, reasoning_effort="none") != prompt_of(thinker, RESPONSES)


def test_allowed_tools_hold_the_call_to_one_of_a_namespace(thinker):
    named = {"type": "function", "name": "clock", "namespace": "a.b"}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    options = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    reply = create(thinker, False, input=ASKED, tools=TOOLS, tool_choice=choice, **options)
    assert [(call.namespace, call.name) for call in reply.output] == [("a.b", "clock")]


def test_tools_may_arrive_among_the_items(thinker):
    late = {"type": "additional_tools", "role": "developer", "tools": [SKY]}
    listed = prompt_of(thinker, RESPONSES, tools=[SKY])
    assert prompt_of(thinker, RESPONSES, input=[late, *QUESTION]) == listed


def test_a_failure_is_an_error_and_then_a_failed_response(server, validate):
    *_, alarm, last = sent = events(server, RESPONSES, extra_args={"fail_at": 2})
    for event in sent:
        validate(event, "ResponseStreamEvent")
    assert (alarm["type"], last["type"]) == ("error", "response.failed")
    assert "a string snapped" in last["response"]["error"]["message"]
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="a string snapped"):
            create(server, stream, input=ASKED, extra_body={"extra_args": {"fail_at": 2}})


def test_defaults_and_nulls_ask_for_nothing(server, validate):
    fields = {"store": True, "background": False, "truncation": "auto", "top_logprobs": 0}
    fields |= dict.fromkeys(["previous_response_id", "tools", "tool_choice", "instructions"])
    fields |= {"text": {"format": None, "verbosity": "low"}, "reasoning": {"effort": None}}
    reply = answer(server, RESPONSES, **fields)
    validate(reply, "Response")
    assert without_ids(reply["output"]) == without_ids(answer(server, RESPONSES)["output"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"image": {"context_compression": "enabled"}}, "image.context_compression"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"input": "word " * 300}, "input"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"reasoning": {"effort": "vast"}}, "reasoning"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"tool_choice": {"type": "web_search"}, "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools[0]"),
    ],
)
def test_a_refusal_names_its_own_field_before_any_event(server, validate, fields, named):
    response = post(server, RESPONSES, stream=True, **fields)
    assert response.status_code == 400
    validate(response.json(), "ErrorResponse")
    error = response.json()["error"]
    assert error["param"] == named.partition("[")[0]
    assert named in error["message"]
    assert not any(name in error["message"] for name in ("messages", "response_format"))
