"""Replies fit OpenAI's own schemas."""

import pytest

from tests.server.harness import CHAT, COMPLETIONS, MODEL, ROOT, serving

USAGE = {"stream_options": {"include_usage": True}}


def test_chat_replies(server, validate):
    for fields in ({}, {"n": 2, "logprobs": True, "top_logprobs": 3}):
        validate(server.answer(CHAT, **fields), "CreateChatCompletionResponse")
        for chunk in server.chunks(CHAT, **fields, **USAGE):
            validate(chunk, "CreateChatCompletionStreamResponse")


def test_completion_replies(server, validate):
    for fields in ({"echo": True}, {"n": 2, "logprobs": 3}):
        validate(server.answer(COMPLETIONS, **fields), "CreateCompletionResponse")
        for chunk in server.chunks(COMPLETIONS, **fields, **USAGE):
            for choice in chunk["choices"]:  # the schema forbids a null that clients expect
                choice["finish_reason"] = choice["finish_reason"] or "stop"
            validate(chunk, "CreateCompletionResponse")


def test_a_chat_that_is_held_to_a_schema_or_ended_by_a_stop_string(server, validate):
    for fields in ({"response_format": {"type": "json_object"}}, {"stop": " "}, {"max_tokens": 0}):
        validate(server.answer(CHAT, **fields), "CreateChatCompletionResponse")
        for chunk in server.chunks(CHAT, **fields):
            validate(chunk, "CreateChatCompletionStreamResponse")


def test_a_scored_prompt(server, validate):
    reply = server.answer(COMPLETIONS, echo=True, logprobs=2)
    logprobs = reply["choices"][0]["logprobs"]
    for name in ("token_logprobs", "top_logprobs"):  # another null that only the schema forbids
        assert logprobs[name].pop(0) is None
    validate(reply, "CreateCompletionResponse")


@pytest.mark.slow
def test_a_pipelines_stream(smollm, validate):
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    with serving(smollm, "--pipeline", ROOT / "examples" / "voice.toml") as server:
        for fields in ({}, spoken):
            for chunk in server.chunks(CHAT, model="voice", **fields, **USAGE):
                validate(chunk, "CreateChatCompletionStreamResponse")


def test_the_list_of_models(server, validate):
    validate(server.http.get("/v1/models").json(), "ListModelsResponse")
    validate(server.http.get(f"/v1/models/{MODEL}").json(), "Model")


def test_errors(server, validate):
    responses = [
        server.post(CHAT, n=0),
        server.post(CHAT, model="other"),
        server.post(CHAT, extra_args={"fail_at": 0}),
        server.http.get("/chat/completions"),
        server.http.get(CHAT),
        server.http.get("/v1/models", headers={"origin": "http://localhost:1"}),
    ]
    assert [response.status_code for response in responses] == [400, 404, 500, 404, 405, 403]
    for response in responses:
        validate(response.json(), "ErrorResponse")


@pytest.mark.parametrize(
    ("path", "hint"),
    [("/chat/completions", "are under /v1"), ("/v1/v1/messages", "leave that off its base URL")],
)
def test_a_wrong_base_url_is_explained(server, path, hint):
    response = server.http.post(path, json={})
    assert response.status_code == 404
    assert hint in response.json()["error"]["message"]
