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
