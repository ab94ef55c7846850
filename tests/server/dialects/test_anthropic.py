"""/v1/messages, held to Anthropic's client and to the same request as a chat."""

import json
import re
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.server.dialects.wire import (
    MESSAGES,
    answer,
    claude,
    events,
    outline,
    post,
    prompt_of,
    script,
)
from tests.server.harness import CHAT, MODEL, QUESTION
from tests.support.chat_templates import CLOCK, WEATHER, written

SKY = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
TIME = {"type": "custom", "name": "clock", "input_schema": CLOCK["function"]["parameters"]}
TOOLS = [SKY, {"type": "web_search_20250305", "name": "web_search"}, TIME]
CALLS = [("weather", '{"city": "Åre 🦩"}'), ("clock", "{}")]
EVERYTHING = "<think>\nHm, snow.\n</think>\n\nOne moment.\n" + written("hermes", CALLS)
THINKING = {"thinking": {"type": "adaptive"}}


class Capital(pydantic.BaseModel):
    city: str
    size: Literal["small", "large"]


def create(server, stream, extra_body=None, **fields):
    """As the client's own accumulator puts it together."""
    fields = {"model": MODEL, "messages": QUESTION, "max_tokens": 100} | fields
    fields["extra_body"] = {"temperature": 0} | (extra_body or {})
    with claude(server) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as running:
            return running.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.mark.parametrize("stream", [False, True])
def test_a_sampled_answer_and_its_usage_are_the_chats(server, stream):
    system = {"role": "system", "content": "Be brief."}
    options = {"temperature": 0.8, "top_k": 20, "seed": 7, "cache_salt": f"anthropic {stream}"}
    chat = answer(server, CHAT, messages=[system, *QUESTION], max_tokens=12, **options)
    reply = create(server, stream, options, system="Be brief.", max_tokens=12)
    assert [block.text for block in reply.content] == [chat["choices"][0]["message"]["content"]]
    assert prompt_tokens(reply.usage) == chat["usage"]["prompt_tokens"]
    assert reply.usage.output_tokens == chat["usage"]["completion_tokens"]
    assert reply.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_each_end_has_its_stop_reason(server, say, stream):
    def end(said, **fields):
        reply = create(server, stream, {"extra_args": say(said)["extra_args"]}, **fields)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    assert end("One two") == ("One two", "end_turn", None)
    assert end("") == ("", "end_turn", None)
    assert end("One two", max_tokens=1) == ("One", "max_tokens", None)
    assert end("One two", stop_sequences=["e t"]) == ("On", "stop_sequence", "e t")
    full = [{"role": "user", "content": "word " * 220}]
    assert end(" a" * 20, messages=full, max_tokens=9999)[1] == "model_context_window_exceeded"


def test_the_clients_parse_gives_an_instance_streamed_or_not(server):
    messages = [{"role": "user", "content": "Name the capital of France, as JSON."}]
    fields = {"messages": messages, "output_format": Capital}
    with claude(server) as client:
        options = {"model": MODEL, "max_tokens": 100, "extra_body": {"temperature": 0}}
        parsed = client.messages.parse(**options, **fields).parsed_output
    assert parsed.city == "Paris"
    assert create(server, True, **fields).parsed_output == parsed


@pytest.mark.parametrize("stream", [False, True])
def test_a_two_round_tool_loop(thinker, stream):
    first = create(thinker, stream, tools=[SKY], tool_choice={"type": "tool", "name": "weather"})
    (call,) = first.content
    assert (first.stop_reason, call.name, list(call.input)) == ("tool_use", "weather", ["city"])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is snowing."}
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, user(result)]
    options = {"tool_choice": {"type": "none"}, "max_tokens": 12}
    second = create(thinker, stream, messages=messages, tools=[SKY], **options)
    function = {"name": "weather", "arguments": json.dumps(call.input)}
    turns = [
        {"role": "assistant", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "It is snowing."},
    ]
    options = {"reasoning_effort": "none", "max_tokens": 12}
    chat = answer(thinker, CHAT, messages=[*QUESTION, *turns], **options)
    assert second.content[0].text == chat["choices"][0]["message"]["content"]
    assert prompt_tokens(second.usage) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_every_kind_of_block_comes_out_and_goes_back_in(thinker, say, caplog, stream, display):
    config = {"type": "adaptive", "display": display}
    reply = create(thinker, stream, say(EVERYTHING), tools=TOOLS, thinking=config)
    thinking, text, *calls = reply.content
    assert thinking.thinking == ("Hm, snow." if display == "summarized" else "")
    assert text.text == "One moment."
    assert [(c.name, c.input) for c in calls] == [(n, json.loads(a)) for n, a in CALLS]
    assert "The hosted tool 'web_search_20250305' is left out" in caplog.text

    turn = {"role": "assistant", "content": [block.to_dict() for block in reply.content]}
    result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "No.", "is_error": True}
    messages = [*QUESTION, turn, user(result, {"type": "text", "text": "Well?"})]
    replayed = [
        *QUESTION,
        {
            "role": "assistant",
            "reasoning": "Hm, snow.",
            "content": "One moment.",
            "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in CALLS],
        },
        {"role": "tool", "content": "Error:\nNo."},
        {"role": "user", "content": "Well?"},
    ]
    assert prompt_of(thinker, MESSAGES, tools=TOOLS, messages=messages, **THINKING) == prompt_of(
        thinker, CHAT, tools=[WEATHER, CLOCK], messages=replayed
    )


def test_the_events_come_in_order_and_fit_the_clients_types(thinker, say):
    fields = {"tools": TOOLS} | THINKING | script(say, EVERYTHING, MESSAGES)
    sent = events(thinker, MESSAGES, **fields)
    for event in sent:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    anthropic.types.Message.model_validate(answer(thinker, MESSAGES, **fields))

    def block(index, *deltas):
        return [(name, index) for name in ("content_block_start", *deltas, "content_block_stop")]

    assert outline((e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in sent) == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        *block(3, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_cap_inside_the_arguments_is_max_tokens(thinker, say, vocabulary):
    text = written("hermes", [("weather", '{"city": "Oslo in the south"}')])
    cap = len(vocabulary.encode(text.partition(" south")[0]).ids)
    for stream in (False, True):
        reply = create(thinker, stream, say(text) | {"max_tokens": cap}, tools=[SKY])
        assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})


def test_a_model_thinks_only_if_asked_and_within_its_budget(thinker):
    off = prompt_of(thinker, CHAT, reasoning_effort="none")
    assert prompt_of(thinker, MESSAGES) == off
    assert prompt_of(thinker, MESSAGES, thinking={"type": "disabled"}) == off
    assert prompt_of(thinker, MESSAGES, output_config={"effort": "low"}) != off
    opens = {"chat_template_kwargs": {"opens": True}, "max_tokens": 14}
    reply = answer(thinker, MESSAGES, thinking={"type": "enabled", "budget_tokens": 4}, **opens)
    chat = answer(thinker, CHAT, thinking_token_budget=4, **opens)["choices"][0]["message"]
    thinking, text = reply["content"]
    assert (thinking["thinking"], text["text"]) == (chat["reasoning"], chat["content"])
    assert reply["usage"]["output_tokens_details"] == {"thinking_tokens": 4}


def test_a_last_message_of_the_assistants_is_continued(thinker):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital is"}]
    assert prompt_of(thinker, MESSAGES, messages=messages).endswith("assistant\nThe capital is")


def test_documents_and_results_of_a_search_reach_the_model_as_text(thinker):
    source = {"type": "text", "media_type": "text/plain", "data": "Two"}
    found = {"title": "Three", "source": "Four", "content": [{"type": "text", "text": "Five"}]}
    blocks = [
        {"type": "document", "title": "One", "source": source},
        {"type": "search_result"} | found,
    ]
    assert "One\nTwo\nThree\nFour\nFive" in prompt_of(thinker, MESSAGES, messages=[user(*blocks)])


def test_system_messages_change_the_tools_and_may_be_cleared(thinker):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIME}},
        {"type": "text", "text": "Hurry."},
    ]
    late = {"role": "system", "content": changes, "clear_at": "next_user_message"}
    shown = prompt_of(thinker, MESSAGES, tools=[SKY], messages=[*QUESTION, late])
    plain = [*QUESTION, {"role": "system", "content": "Hurry."}]
    assert shown == prompt_of(thinker, MESSAGES, tools=[TIME], messages=plain)
    assert "Hurry." in shown
    assert "Hurry." not in prompt_of(thinker, MESSAGES, messages=[*QUESTION, late, *QUESTION])


def test_a_name_of_claudes_finds_the_only_chat_model(server):
    fields = {"model": "claude-haiku-4-5", "messages": QUESTION}
    reply = create(server, False, **fields, max_tokens=1)
    with claude(server) as client:
        assert client.messages.count_tokens(**fields).input_tokens == prompt_tokens(reply.usage)
    assert reply.model == MODEL
    with pytest.raises(anthropic.NotFoundError):
        create(server, False, model="other")


def test_the_count_is_the_prompts_even_past_the_context(server):
    fields = {"model": MODEL, "system": "Be brief.", "messages": QUESTION, "tools": [SKY]}
    with claude(server) as client:
        counted = client.beta.messages.count_tokens(**fields, **THINKING).input_tokens
        long = client.messages.count_tokens(**fields | {"system": "word " * 300}).input_tokens
    assert counted == prompt_tokens(create(server, False, **fields, max_tokens=1).usage)
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(server, True, **fields | {"system": "word " * 300})
    said = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", _message(caught.value))
    assert said.groups() == (str(long), "255")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_raises_in_the_client(server, stream):
    with pytest.raises(anthropic.APIStatusError) as caught:
        create(server, stream, {"extra_args": {"fail_at": 2}})
    assert caught.value.body["error"]["type"] == "api_error"
    assert "a string snapped" in _message(caught.value)


def _message(error):
    return error.body["error"]["message"]


CALLING = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "clock"}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "user"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0]"),
        ({"messages": [user({"type": "document", "source": {}})]}, "messages[0].content[0]"),
        ({"messages": [*QUESTION, CALLING]}, "ends messages"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": ["a"] * 1000}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        ({"tools": [{"input_schema": {}}]}, "tools[0]"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format",
        ),
    ],
)
def test_a_refusal_names_its_own_field_before_any_event(server, fields, named):
    response = post(server, MESSAGES, stream=True, **fields)
    assert response.status_code == 400
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert error.type == "invalid_request_error"
    assert named in error.message


def test_the_client_finds_the_requests_id_in_a_reply_a_stream_and_an_error(server):
    fields = {"model": MODEL, "messages": QUESTION, "max_tokens": 2}
    with claude(server) as client:
        message = client.messages.create(**fields)
        assert message._request_id == message.id
        with client.messages.stream(**fields) as stream:
            assert stream.request_id == stream.get_final_message().id
        with pytest.raises(anthropic.BadRequestError) as caught:
            client.messages.create(**fields, extra_body={"top_k": -5, "request_id": "job"})
    assert caught.value.request_id == caught.value.body["request_id"] == "msg_job"


def test_the_models_and_their_errors_fit_the_clients_types(server):
    with claude(server) as client:
        (model,) = client.models.list()
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.models.retrieve("other")
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).max_input_tokens == 256
    assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == (
        "not_found_error"
    )
