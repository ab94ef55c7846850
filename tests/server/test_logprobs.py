"""The shapes in which scores reach a client agree with each other."""

import math

from tests.server.harness import CHAT, COMPLETIONS

PROMPT = "The quick brown fox jumps over the lazy dog, and the river runs to the sea. " * 3


def test_echo_scores_every_position_each_time(server, vocabulary):
    fields = {"prompt": PROMPT, "echo": True, "logprobs": 2, "max_tokens": 0}
    first, second = (server.answer(COMPLETIONS, **fields)["choices"][0] for _ in range(2))
    scores = first["logprobs"]
    assert second == first
    assert (first["text"], first["finish_reason"]) == (PROMPT, "length")
    assert len(scores["token_logprobs"]) == len(vocabulary.encode(PROMPT).ids)
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert all(map(math.isfinite, scores["token_logprobs"][1:]))


def test_an_echoed_answer_scores_as_it_did_when_it_was_generated(server):
    fields = {"echo": True, "logprobs": 2}
    (generated,) = server.answer(COMPLETIONS, prompt="1, 2, 3,", **fields)["choices"]
    reply = server.answer(COMPLETIONS, prompt=generated["text"], max_tokens=0, **fields)
    assert reply["choices"][0]["logprobs"] == generated["logprobs"]


def test_offsets_point_at_each_token_in_the_text(server, say):
    fields = {"prompt": "A 🦩 said", "echo": True, "logprobs": 1} | say(" 鬱 and left")
    (choice,) = server.answer(COMPLETIONS, **fields)["choices"]
    *tokens, end = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert end == ("<|im_end|>", len(choice["text"]))
    assert any(token.startswith("bytes:\\x") for token, _ in tokens)
    for token, offset in tokens:
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_a_streamed_echo_joins_to_the_whole_for_every_choice(server):
    fields = {"echo": True, "logprobs": 1, "n": 2, "temperature": 1, "seed": 3}
    chunks = server.chunks(COMPLETIONS, **fields)
    for whole in server.answer(COMPLETIONS, **fields)["choices"]:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == whole["index"]]
        assert "".join(part["text"] for part in parts) == whole["text"]
        for name, column in whole["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == column


def test_prompt_logprobs_are_those_of_an_echo(server):
    (choice,) = server.answer(COMPLETIONS, echo=True, logprobs=3, prompt_logprobs=0)["choices"]
    first, *positions = choice["prompt_logprobs"]
    logprobs = [token["logprob"] for position in positions for token in position.values()]
    assert first is None
    assert logprobs == choice["logprobs"]["token_logprobs"][1:4]


def test_a_greedy_token_leads_its_alternatives(server):
    (choice,) = server.answer(CHAT, logprobs=True, top_logprobs=3)["choices"]
    for token in choice["logprobs"]["content"]:
        top = token.pop("top_logprobs")
        assert (len(top), top[0]) == (3, token)
        assert top == sorted(top, key=lambda other: -other["logprob"])
