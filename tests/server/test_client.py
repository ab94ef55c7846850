"""The official client works unchanged."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.harness import MODEL, QUESTION


def chat(server, **fields):
    defaults = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 16}
    return server.openai.chat.completions.create(**defaults | fields)


def test_a_chat_is_answered_and_the_stream_says_the_same(server):
    (choice,) = chat(server).choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"

    with server.openai.chat.completions.stream(
        model=MODEL, messages=QUESTION, temperature=0, max_tokens=16
    ) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.message.role == "assistant"
    assert streamed.message.content == choice.message.content
    assert streamed.finish_reason == "stop"


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_a_completion_is_answered_and_the_stream_says_the_same(server):
    fields = {"model": MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6}
    (choice,) = server.openai.completions.create(**fields).choices
    chunks = list(server.openai.completions.create(**fields, stream=True))
    assert choice.text == " 5, 6,"
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason]
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason == "length"


def test_the_model_is_listed_with_its_context(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 256)
    assert server.openai.models.retrieve(MODEL) == model


def test_an_unknown_model_is_a_404_that_lists_the_known_ones(server):
    with pytest.raises(openai.NotFoundError, match=f"'gpt-4'.*{MODEL}") as caught:
        chat(server, model="gpt-4")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match=MODEL):
        server.openai.models.retrieve("some/other")


def test_a_replys_seed_gives_the_same_answer_again(server):
    first = chat(server, temperature=1.5, logprobs=True)
    again = chat(server, temperature=1.5, logprobs=True, seed=first.seed)
    assert again.choices == first.choices
    assert again.system_fingerprint == first.system_fingerprint
    assert first.system_fingerprint.startswith("fp_")


def test_an_answer_in_a_crowd_is_the_answer_alone(server):
    def ask(seed):
        messages = [{"role": "user", "content": f"Tell me about {seed} cats."}]
        return chat(server, messages=messages, temperature=1, seed=seed, logprobs=True).choices

    alone = list(map(ask, range(6)))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == alone


def test_usage_counts_cached_tokens_within_one_salt(server):
    def cached(salt):
        usage = chat(server, max_tokens=1, extra_body={"cache_salt": salt}).usage
        assert usage.total_tokens == usage.prompt_tokens + 1
        return usage.prompt_tokens_details.cached_tokens

    assert cached("ours") == 0
    assert cached("ours") > 0
    assert cached("theirs") == 0


def test_one_requests_failure_is_a_500_with_its_cause(server):
    with pytest.raises(openai.InternalServerError, match="a string snapped"):
        chat(server, extra_body={"extra_args": {"fail_at": 2}})
    with pytest.raises(openai.APIError, match="a string snapped"):
        list(chat(server, stream=True, extra_body={"vllm_xargs": {"fail_at": 2}}))
    assert "Paris" in chat(server).choices[0].message.content


@pytest.mark.parametrize("logprobs", [False, True])
def test_the_clients_accumulator_joins_choices_of_which_an_earlier_is_held_back(
    server, vocabulary, logprobs
):
    (cat,), (dog,) = (vocabulary.encode(word).ids for word in (" cat", " dog"))
    fields = {"model": MODEL, "messages": QUESTION, "n": 3, "max_tokens": 3, "logprobs": logprobs}
    # No answer is long enough for the stop string, but one that begins like it has to wait.
    fields |= {"stop": " cat" * 4, "extra_body": {"allowed_token_ids": [cat, dog]}}
    held_back = 0
    for seed in range(6):
        sampling = {"temperature": 100, "seed": seed}
        whole = server.openai.chat.completions.create(**fields, **sampling).choices
        with server.openai.chat.completions.stream(**fields, **sampling) as stream:
            joined = stream.until_done().current_completion_snapshot.choices
        assert [(c.index, c.message.content, c.logprobs) for c in joined] == [
            (c.index, c.message.content, c.logprobs) for c in whole
        ]
        held_back += [c.message.content[:4] for c in whole[:2]] == [" cat", " dog"]
    assert held_back


def test_an_error_has_the_id_of_its_request(server):
    for name, fields in (("refused", {"n": 0}), ("failed", {"extra_args": {"fail_at": 0}})):
        with pytest.raises(openai.APIStatusError) as caught:
            chat(server, extra_body=fields | {"request_id": name})
        assert caught.value.request_id == f"chatcmpl-{name}"


def test_no_character_of_an_answer_breaks_an_event(server, say):
    text = "a\rb\r\nc\n\ndata: [DONE]\n\n: d\0e\x85f\u2028g\u2029h\x0b\x0c\x1c"
    fields = {"model": MODEL, "messages": QUESTION, "logprobs": True, "extra_body": say(text)}
    chunks = server.openai.chat.completions.create(**fields, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    create = server.openai.chat.completions.with_raw_response.create
    sent = create(**fields, stream=True).http_response.read().decode()
    assert sent.splitlines() == sent.split("\n")[:-1]  # whichever rule a client cuts lines by
