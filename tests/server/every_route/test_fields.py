"""Each route that generates text treats absent, extreme and repeated fields alike."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.dialects.wire import MESSAGES, RESPONSES, taken
from tests.server.every_route.wire import NAMES, Said, ask, body, held, post, prompt_ids, refusal
from tests.server.harness import CHAT, COMPLETIONS, wait_for
from tests.support.chat_templates import CLOCK

CONTEXT = 512
# Those of OpenAI's and Anthropic's SDKs that the server's own description leaves out.
UNDESCRIBED = """
    audio background best_of container context_management conversation function_call functions
    max_tool_calls mcp_servers metadata modalities moderation prediction previous_response_id prompt
    prompt_cache_key prompt_cache_retention safety_identifier service_tier store stream_options
    suffix top_logprobs truncation user verbosity web_search_options
"""


def test_null_for_any_optional_field_is_as_if_absent(small, route, stream):
    (described,) = small.http.get("/openapi.json").json()["paths"][route].values()
    schema = described["requestBody"]["content"]["application/json"]["schema"]
    names = {*schema["properties"], *UNDESCRIBED.split()} - body(route, stream=stream).keys()
    nulls = body(route, stream=stream) | dict.fromkeys(names)
    assert {"seed", "model", "top_p"} <= names
    with taken(small) as requests:
        assert small.http.post(route, json=nulls | {"seed": 1}).status_code == 200
        assert ask(small, route, stream=stream, seed=1).end
    assert requests[0].params == requests[1].params
    assert requests[0].prompt_token_ids == requests[1].prompt_token_ids


def test_no_tools_no_stop_and_unknown_fields_are_as_if_absent(small, route):
    for stop in ([], [""], [] if route == MESSAGES else ""):  # Anthropic takes only a list
        assert ask(small, route, tools=[], stop=stop, colour={"of": "blue"}) == ask(small, route)


def nested_nulls(dialect):
    """The optional members of its objects, as an SDK with no way to leave them out sends them."""

    def null(names, **others):
        return dict.fromkeys(names.split()) | others

    schema = CLOCK["function"]["parameters"]
    function = null("description strict", name="clock", parameters=schema)
    if dialect == CHAT:
        return {
            "messages": [null("name tool_calls", role="user", content="the fox")],
            "tools": [{"type": "function", "function": function}],
            "response_format": null("json_schema", type="text"),
            "stream_options": null("include_usage include_obfuscation"),
        }
    if dialect == RESPONSES:
        part = null("annotations", type="input_text", text="the fox")
        return {
            "input": [null("id status type", role="user", content=[part])],
            "tools": [null("defer_loading", type="function", **function)],
            "text": null("format verbosity"),
            "reasoning": null("effort summary"),
        }
    block = null("cache_control citations", type="text", text="the fox")
    return {
        "messages": [{"role": "user", "content": [block]}],
        "tools": [null("type description cache_control", name="clock", input_schema=schema)],
        "tool_choice": null("disable_parallel_tool_use", type="auto"),
        "thinking": null("display budget_tokens", type="adaptive"),
        "output_config": null("effort format"),
        "metadata": null("user_id"),
        "context_management": null("edits"),
    }


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def test_null_inside_an_object_is_as_if_absent(small, dialect, pieces):
    fields = nested_nulls(dialect)
    prompts = [prompt_ids(small, dialect, **each) for each in (fields, without_nulls(fields))]
    assert pieces.decode(prompts[0]) == pieces.decode(prompts[1])


def test_with_no_cap_the_answer_runs_to_its_end_token(small, route, saying):
    text = "the quick brown fox, " * 60
    assert ask(small, route, **saying(f"{text}</s>") | {"max_tokens": None}) == Said(text, "stop")


@pytest.mark.parametrize("cap", [None, 10**6, 2**63 - 1])
def test_a_cap_beyond_the_context_is_clamped_to_the_room_left(small, route, saying, cap):
    prompt = " fox" * 480
    room = CONTEXT - len(prompt_ids(small, route, prompt))
    said = ask(small, route, prompt, **saying("7" * 99) | {"max_tokens": cap})
    assert said == Said("7" * room, "length")


def test_a_prompt_beyond_the_context_is_refused_with_both_counts(small, route, stream):
    count = len(prompt_ids(small, route, " fox")) + 699
    error = refusal(post(small, route, " fox" * 700, stream=stream))
    if route == MESSAGES:  # Anthropic's errors have no code, and its clients look for these words
        assert error["message"].startswith(f"prompt is too long: {count} tokens > {CONTEXT - 1}")
    else:
        name = NAMES[route].get("messages", "messages")
        assert (error["code"], error["param"]) == ("context_length_exceeded", name)
        assert str(count) in error["message"] and str(CONTEXT) in error["message"]


def test_a_developers_message_and_each_part_reach_the_prompt(small):
    def chat(kind):
        parts = [{"type": kind, "text": text} for text in ("the fox", "the dog")]
        return [{"role": role, "content": parts} for role in ("developer", "user")]

    plain = [{"role": role, "content": "the fox\nthe dog"} for role in ("system", "user")]
    expected, (_, asked) = prompt_ids(small, CHAT, plain), chat("text")
    assert prompt_ids(small, CHAT, chat("text")) == expected
    assert prompt_ids(small, RESPONSES, chat("input_text")) == expected
    assert prompt_ids(small, MESSAGES, [asked], system=asked["content"]) == expected


@pytest.mark.parametrize("fields", [{"temperature": 1e-4}, {"top_p": 0}, {"top_k": 1}], ids=str)
def test_the_narrowest_sampling_is_greedy(small, route, fields):
    assert ask(small, route, **{"temperature": 1, "seed": 1} | fields) == ask(small, route)


def test_a_top_k_that_excludes_nothing_is_no_top_k(small, route):
    warm = {"temperature": 2, "seed": -5, "ignore_eos": True}
    plain = ask(small, route, **warm)
    assert plain != ask(small, route, **warm | {"temperature": 0})
    for top_k in (0, -1, 10**9):
        assert ask(small, route, top_k=top_k, **warm) == plain


@pytest.mark.parametrize(
    "fields",
    [{"seed": 2**64}, {"top_k": -2}, {"temperature": -1}, {"top_p": 2}, {"priority": 2**70}],
    ids=str,
)
def test_a_number_out_of_range_is_refused_by_name_before_any_event(small, route, fields):
    assert next(iter(fields)) in refusal(post(small, route, stream=True, **fields))["message"]


def test_two_open_requests_with_one_id_each_get_their_own_answer(small, route, stream, saying):
    def tell(text):
        return ask(small, route, stream=stream, request_id="same", **saying(text)).text

    wait_for(lambda: not len(small.service.traffic))
    with ThreadPoolExecutor(2) as pool, held(small):
        texts = pool.map(tell, ["the fox", "the dog"])
        wait_for(lambda: len(small.service.traffic) == 2)
    assert list(texts) == ["the fox", "the dog"]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_each_choice_has_its_own_index_and_random_stream(small, route):
    fields = {"temperature": 2, "seed": 1, "ignore_eos": True, "max_tokens": 12}
    choices = post(small, route, n=3, **fields).json()["choices"]
    assert [choice.pop("index") for choice in choices] == [0, 1, 2]
    assert len(set(map(str, choices))) == 3
