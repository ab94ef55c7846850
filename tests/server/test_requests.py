"""Each shape of request that clients send is honoured, or refused by name."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import BODIES, CHAT, COMPLETIONS, pieces_of, text_of

OPTIONAL = """
    model n top_k top_p min_p presence_penalty frequency_penalty repetition_penalty stop
    stop_token_ids min_tokens ignore_eos logit_bias allowed_token_ids bad_words logprobs
    top_logprobs prompt_logprobs skip_special_tokens include_stop_str_in_output extra_args
    vllm_xargs stream stream_options priority cache_salt request_id echo suffix best_of tools
    tool_choice response_format audio modalities max_completion_tokens user add_generation_prompt
    continue_final_message chat_template_kwargs add_special_tokens seed structured_outputs
    parallel_tool_calls reasoning_effort thinking_token_budget
"""
FUNCTION = {"type": "function", "function": {"name": "weather"}}


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(OPTIONAL.split()),
        {"tools": [], "tool_choice": "none", "stop": "", "suffix": "", "best_of": 1},
        {"response_format": {"type": "text", "json_schema": None}},
        {"modalities": ["text"], "store": False, "include_reasoning": True},
        {"n_predict": -1, "repeat_penalty": 1.0, "typical_p": 1, "mirostat": 0, "grammar": ""},
        {"stream_options": {"include_usage": None}, "logit_bias": {}, "stop": [""]},
        {"colour": "blue", "output_kind": 7, "user": "me", "parallel_tool_calls": True},
    ],
)
def test_nulls_and_empty_or_unknown_fields_are_as_if_absent(server, route, fields):
    assert server.answer(route, **fields)["choices"] == server.answer(route)["choices"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("suffix", "the end"),
        ("best_of", 3),
        ("tools", [{"type": "function"}]),
        ("functions", [FUNCTION["function"]]),
        ("reasoning_effort", "high"),
        ("thinking_token_budget", -2),
        ("structured_outputs", {"regex": "("}),
        ("tool_choice", "required"),
        ("response_format", {"type": "yaml"}),
        ("audio", {"voice": "alloy", "format": "wav"}),
        ("modalities", ["text", "audio"]),
        ("web_search_options", {}),
        ("guided_regex", "a+"),
        ("logprob_token_ids", [5]),
        ("repetition_detection", {"max_pattern_size": 2, "min_count": 2}),
        ("return_prompt_text", True),
        ("grammar", 'root ::= "a"'),
        ("json_schema", {}),
        ("format", "json"),
        ("n_predict", 2),
        ("repeat_penalty", 1.1),
        ("think", False),
        ("stage_params", {"mouth": {"speed": 2}}),
        ("logits_processors", ["os:system"]),
        ("kv_transfer_params", {"do_remote_decode": True}),
        ("extra_args", {"kv_transfer_params": {"do_remote_decode": True}}),
        ("n", 0),
        ("n", "two"),
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_p", 1.5),
        ("max_tokens", -2),
        ("min_tokens", 7),
        ("seed", 2**64),
        ("stop", [1]),
        ("priority", 2**70),
        ("cache_salt", 5),
        ("stream_options", {"include_usage": "yes"}),
        ("logprobs", "many"),
        ("logit_bias", {"49152": 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"cat": 1}),
        ("allowed_token_ids", [49152]),
        ("stop_token_ids", [49152]),
        ("extra_args", {"large": 2**80}),
        ("extra_args", {"refuse": "not today"}),
    ],
)
def test_what_cannot_be_honoured_is_a_400_by_name_before_any_event(server, route, name, value):
    for stream in (False, True):
        error = server.refusal(route, stream=stream, **{name: value})
        assert error["param"] == name
        assert name in error["message"] or "not today" in error["message"]


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        (COMPLETIONS, "prompt", None),
        (COMPLETIONS, "prompt", [1, 49152]),
        (COMPLETIONS, "prompt", [[1], [-1]]),
        (COMPLETIONS, "prompt", [2**70]),
        (COMPLETIONS, "prompt", ["a", 1]),
        (COMPLETIONS, "prompt", {"text": "a"}),
        (CHAT, "messages", None),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"role": "wizard", "content": "Hi"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (CHAT, "top_logprobs", 2),
        (CHAT, "max_completion_tokens", -1),
        (CHAT, "echo", True),
        (CHAT, "include_reasoning", False),
        (CHAT, "prompt_logprobs", 1),
    ],
)
def test_a_routes_own_fields_are_refused_by_name(server, route, name, value):
    error = server.refusal(route, stream=True, **{name: value})
    assert error["param"] == name
    assert name in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"a": "\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_a_400(server, route, body):
    response = server.http.post(route, content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_byte_order_mark_is_passed_over(server):
    body = json.dumps(BODIES[CHAT] | {"max_tokens": 1}).encode("utf-8-sig")
    assert server.http.post(CHAT, content=body).status_code == 200


def test_max_completion_tokens_is_honoured(server):
    reply = server.answer(CHAT, max_tokens=None, max_completion_tokens=2)
    assert reply["usage"]["completion_tokens"] == 2


def test_with_no_cap_the_answer_runs_to_its_end_token(server, route, say):
    text = "one two three four five six seven eight nine ten " * 2
    (choice,) = server.answer(route, **say(text) | {"max_tokens": None})["choices"]
    assert (text_of(choice), choice["finish_reason"]) == (text, "stop")


def test_a_cap_of_minus_one_is_no_cap(server, route, say):
    text = "one two three four five six seven eight"
    caps = {"max_tokens": -1, "thinking_token_budget": -1}
    (choice,) = server.answer(route, **say(text) | caps)["choices"]
    assert (text_of(choice), choice["finish_reason"]) == (text, "stop")


def test_a_cap_beyond_the_context_is_clamped(server):
    reply = server.answer(COMPLETIONS, prompt=[100] * 252, max_tokens=10**6, min_tokens=1000)
    assert reply["usage"]["total_tokens"] == 256
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_prompt_beyond_the_context_is_refused_with_both_counts(server):
    error = server.refusal(COMPLETIONS, prompt=[100] * 300)
    assert error["code"] == "context_length_exceeded"
    assert "300" in error["message"]
    assert "256" in error["message"]
    error = server.refusal(CHAT, messages=[{"role": "user", "content": "word " * 5000}])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


def test_roles_parts_and_calls_all_reach_the_prompt(server):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "sky", "arguments": '{"in":"Oslo"}'},
    }
    parts = [{"type": "text", "text": "First part."}, {"type": "text", "text": "Second part."}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sleet"},
    ]
    prompt = "".join(server.prompt_tokens(messages))
    assert prompt.startswith("system\nBe brief.")
    for text in ("First part.", "Second part.", "sky", "Oslo", "Sleet"):
        assert text in prompt
    assert "None" not in prompt


def test_every_form_of_prompt_gives_the_answers_of_each_alone(server, vocabulary):
    def texts(prompt, **fields):
        choices = server.answer(COMPLETIONS, prompt=prompt, **fields)["choices"]
        assert [choice["index"] for choice in choices] == list(range(len(choices)))
        return [choice["text"] for choice in choices]

    prompts = ["The sky is", "1, 2, 3,"]
    token_ids = [vocabulary.encode(prompt).ids for prompt in prompts]
    (first,), (second,) = map(texts, prompts)
    assert texts(token_ids[0]) == [first]
    assert texts(prompts) == texts(token_ids) == [first, second]
    assert texts(prompts, n=2) == [first, first, second, second]


def test_each_choice_has_its_own_random_stream(server):
    fields = {"prompt": ["Once"] * 2, "n": 2, "temperature": 2, "seed": 1}
    reply = server.answer(COMPLETIONS, **fields)
    texts = [choice["text"] for choice in reply["choices"]]
    chunks = server.chunks(COMPLETIONS, **fields)
    assert len(set(texts)) == 4
    assert ["".join(pieces_of(chunks, index)) for index in range(4)] == texts
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2, 24)


def test_include_usage_adds_one_last_chunk_without_choices(server, route):
    usage = server.answer(route, n=2)["usage"]
    *chunks, last = server.chunks(route, n=2, stream_options={"include_usage": True})
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == usage["total_tokens"]
    assert all(chunk["choices"] and chunk.get("usage") is None for chunk in chunks)
    assert {"usage" in chunk for chunk in chunks} == {route == CHAT}  # as in OpenAI's schemas
    assert all(chunk["choices"] and "usage" not in chunk for chunk in server.chunks(route))


@pytest.mark.parametrize("fields", [{"temperature": 1e-4}, {"top_p": 0}, {"top_k": 1}])
def test_the_narrowest_sampling_is_greedy(server, fields):
    greedy = server.answer(CHAT, logprobs=True)["choices"]
    assert server.answer(CHAT, logprobs=True, **{"temperature": 1} | fields)["choices"] == greedy


def test_a_top_k_that_excludes_nothing_is_no_top_k(server):
    first, *others = (
        server.answer(COMPLETIONS, temperature=1.5, seed=-5, top_k=top_k, logprobs=0)["choices"]
        for top_k in (0, -1, 10**9)
    )
    assert others == [first, first]
    assert all(map(math.isfinite, first[0]["logprobs"]["token_logprobs"]))


def test_vllms_own_sampling_fields_are_honoured(server, vocabulary):
    def text(**fields):
        return server.answer(COMPLETIONS, prompt="1, 2, 3, 4,", **fields)["choices"][0]["text"]

    (cat,), (comma,) = (vocabulary.encode(word).ids for word in (" cat", ","))
    assert text(logit_bias={cat: 100}) == text(allowed_token_ids=[cat]) == " cat" * 6
    assert text(stop_token_ids=[comma]) == " 5"
    assert text(stop=",", include_stop_str_in_output=True) == " 5,"
    assert "5" not in text(bad_words=["5"])


def test_two_requests_with_one_id_are_both_answered(server, route):
    def ask(count):
        return server.answer(route, request_id="same", max_tokens=count, ignore_eos=True)

    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(ask, (20, 24)))
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [20, 24]
    assert all(reply["id"].endswith("cmpl-same") for reply in replies)


def test_max_completion_tokens_caps_either_route(server, route):
    reply = server.answer(route, max_completion_tokens=2, max_tokens=9.0, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 2
