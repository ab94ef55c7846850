"""Replies fit OpenAI's own schemas."""

from tests.server.harness import CHAT, COMPLETIONS, MODEL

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
    ]
    assert [response.status_code for response in responses] == [400, 404, 500, 404, 405]
    for response in responses:
        validate(response.json(), "ErrorResponse")
