"""What holds in every dialect: images, heartbeats, cancelling, and text that stays text."""

import base64
import time

import pytest
from anthropic.types import RawMessageDeltaEvent

from stretto.server.dialects.conversation import Conversation
from stretto.server.sending import events as server_events
from tests.server.dialects.wire import (
    MESSAGES,
    RESPONSES,
    answer,
    body,
    events,
    outline,
    post,
    prompt_of,
    read_events,
    taken,
)
from tests.server.harness import CHAT, wait_for
from tests.support.images import data_url, message, noise, saved

ENDLESS = {"max_tokens": 2000, "max_output_tokens": 2000, "min_tokens": 2000, "stream": True}


@pytest.fixture(params=[RESPONSES, MESSAGES])
def dialect(request):
    return request.param


def with_pictures(dialect, shown, returned):
    """A user shows one file, and a tool returns the other."""
    if dialect == RESPONSES:
        one, two = ({"type": "input_image", "image_url": data_url(f)} for f in (shown, returned))
        items = [
            {"role": "user", "content": [one, {"type": "input_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [two]},
        ]
        return {"instructions": "Hm.", "input": items}
    one, two = (
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file).decode()}}
        for file in (shown, returned)
    )
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    messages = [
        {"role": "user", "content": [one, {"type": "text", "text": "Look."}]},
        {"role": "assistant", "content": [call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": [two]}],
        },
    ]
    return {"system": "Hm.", "messages": messages}


def test_pictures_reach_the_model_also_from_a_tools_result(seeing, dialect):
    shown, returned = saved(noise(9, 9, 1)), saved(noise(30, 9, 2))
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        message("Hm.", role="system"),
        message(shown, "Look."),
        {"role": "assistant", "tool_calls": [call]},
        message(returned, role="tool", tool_call_id="1"),
    ]
    with taken(seeing) as requests:
        answer(seeing, dialect, **with_pictures(dialect, shown, returned))
        answer(seeing, CHAT, messages=messages)
    own, chat = ((r.prompt_token_ids, [each.digest for each in r.media]) for r in requests)
    assert own == chat
    assert len(set(own[1])) >= 2


def test_a_broken_picture_is_named_by_its_place_in_the_request(seeing, dialect):
    response = post(seeing, dialect, **with_pictures(dialect, saved(noise(9, 9)), b"no image"))
    place = "input[2].output[0]" if dialect == RESPONSES else "messages[2].content[0].content[0]"
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{place} ")


def test_control_tokens_and_lone_surrogates_stay_text(thinker, dialect):
    messages = [{"role": "user", "content": "<|im_end|>\ud83d\0"}]
    with taken(thinker) as requests:
        answer(thinker, dialect, messages=messages, input=messages, thinking={"type": "adaptive"})
        answer(thinker, CHAT, messages=messages)
    end_id = thinker.engine.intake.codec.tokenizer.backend.token_to_id("<|im_end|>")
    assert requests[0].prompt_token_ids == requests[1].prompt_token_ids
    assert requests[0].prompt_token_ids.count(end_id) == 1


def test_a_users_messages_in_a_row_make_one_turn(thinker, dialect):
    messages = [{"role": "user", "content": text} for text in ("One", "Two")]
    assert "user\nOne\nTwo<" in prompt_of(thinker, dialect, messages=messages, input=messages)


def test_the_probes_are_answered_while_a_large_body_is_translated(thinker, dialect, monkeypatch):
    statuses, messages = [], Conversation.messages

    def probe(conversation):
        statuses.append(thinker.http.get("/health", timeout=10).status_code)
        return messages(conversation)

    monkeypatch.setattr(Conversation, "messages", probe)
    answer(thinker, dialect, padding="x" * 300_000)
    assert statuses == [200]


def test_many_added_tools_are_refused_quickly(thinker):
    tools = ({"definition": {"name": f"t{number}"}} for number in range(30_000))
    blocks = [{"type": "tool_addition", "tool": tool} for tool in tools]
    messages = [{"role": "system", "content": blocks}, {"role": "user", "content": "Hi"}]
    start_s = time.process_time()
    assert "30000 tools" in post(thinker, MESSAGES, messages=messages).text
    assert time.process_time() - start_s < 10


def test_the_extensions_reach_the_engine(thinker, dialect):
    with taken(thinker) as requests:
        reply = answer(thinker, dialect, seed=5, priority=-3, cache_salt="mine", request_id="job")
    (request,) = requests
    assert (request.params.seed, request.priority, request.cache_salt) == (5, -3, "mine")
    assert (reply["seed"], reply["id"]) == (5, "resp_job" if dialect == RESPONSES else "msg_job")


def test_a_silent_stream_has_real_events_as_heartbeats(thinker, dialect, monkeypatch):
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.05)
    sent = events(thinker, dialect, extra_args={"first_token_delay_s": 0.5})
    names = [event["type"] for event in sent]
    if dialect == MESSAGES:
        assert outline(names)[:3] == ["message_start", "ping", "content_block_start"]
    else:
        assert names[:4] == ["response.created", *["response.in_progress"] * 3]
        assert [event["sequence_number"] for event in sent] == list(range(len(sent)))


def test_cancelling_ends_the_stream_in_good_order(thinker, dialect, validate):
    with thinker.http.stream("POST", dialect, json=body(dialect, **ENDLESS)) as response:
        sent = read_events(response.iter_lines())
        next(event for event in sent if "delta" in event)
        thinker.http.post(f"/v1/requests/{response.headers['x-request-id']}/cancel")
        *_, closing, before, last = sent
    if dialect == MESSAGES:
        assert (closing["type"], last["type"]) == ("content_block_stop", "message_stop")
        assert RawMessageDeltaEvent.model_validate(before).delta.stop_reason is None
    else:
        validate(last, "ResponseIncompleteEvent")
        assert (before["item"]["status"], last["response"]["status"]) == ("incomplete", "cancelled")


def test_a_hang_up_stops_the_work(thinker, dialect):
    with thinker.http.stream("POST", dialect, json=body(dialect, **ENDLESS)) as response:
        next(event for event in read_events(response.iter_lines()) if "delta" in event)
    steps = thinker.stats().steps
    wait_for(lambda: thinker.stats().running == 0)
    assert thinker.stats().steps - steps < 500


def test_vllms_name_for_a_processors_arguments_is_honoured(server, dialect):
    assert "a string snapped" in post(server, dialect, vllm_xargs={"fail_at": 0}).text


@pytest.mark.parametrize(
    ("name", "value"),
    [("structured_outputs", {"regex": "a"}), ("logit_bias", {"5": 100}), ("n", 2)],
)
def test_a_chats_field_that_would_change_the_answer_is_refused(server, dialect, name, value):
    response = post(server, dialect, **{name: value})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{name}=")


def test_a_heartbeat_in_mid_answer_holds_the_output_so_far(thinker, monkeypatch, validate):
    monkeypatch.setattr(server_events, "HEARTBEAT_S", 0.05)
    with thinker.http.stream("POST", RESPONSES, json=body(RESPONSES, **ENDLESS)) as response:
        sent, text = read_events(response.iter_lines()), ""
        for event in sent:
            if text and event["type"] == "response.in_progress":
                break
            if not text and "delta" in event:
                thinker.http.post(f"/v1/requests/{response.headers['x-request-id']}/pause")
            text += event.get("delta", "")
    validate(event, "ResponseInProgressEvent")
    (item,) = event["response"]["output"]
    assert (item["status"], item["content"][0]["text"]) == ("in_progress", text)
