"""/v1/embeddings, through OpenAI's client. The server runs on a thread, so its stage is in view."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from stretto.config import EngineConfig
from tests.server.harness import BODIES, COMPLETIONS, MODEL, serving_on_a_thread, wait_for
from tests.support.encoders import (
    POSITIONS,
    TEXTS,
    WIDTH,
    embeddings,
    open_llm,
    save_with_modules,
    write_tokenizer,
)

ROUTE = "/v1/embeddings"
FULL = "a " * (POSITIONS - 2)


@pytest.fixture(scope="module")
def server(small_encoder):
    others = set(psutil.Process().children())
    with serving_on_a_thread(EngineConfig(str(small_encoder()), threads=1)) as running:
        (running.worker,) = set(psutil.Process().children()) - others
        yield running


@pytest.fixture(scope="module")
def llm(small_encoder):
    return open_llm(small_encoder())


@pytest.fixture
def held(server):
    """Stops the worker, so that the test decides what has arrived by its next step."""
    steps = server.stats().steps
    server.worker.suspend()
    yield steps
    server.worker.resume()


def post(server, **fields):
    return server.http.post(ROUTE, content=json.dumps({"model": MODEL} | fields))


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_the_client_gets_the_bits_that_python_gets(server, llm, options):
    texts = TEXTS * 20  # several waves
    reply = server.openai.embeddings.create(model=MODEL, input=texts, **options)
    expected = embeddings(llm, texts, dimensions=options.get("dimensions"))
    assert np.array_equal(vectors(reply), expected)
    tokens = sum(len(each.prompt_token_ids) for each in llm.embed(texts))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (
        MODEL,
        tokens,
        tokens,
    )


def test_a_reply_fits_the_schema(server, validate):
    validate(post(server, input=TEXTS).json(), "CreateEmbeddingResponse")


def test_nulls_are_as_if_absent_and_a_lone_surrogate_is_embedded(server):
    nulls = dict.fromkeys(["dimensions", "encoding_format", "user", "truncate_prompt_tokens"])
    reply = post(
        server, input="a \ud83d", unknown=1, normalize=True, embed_dtype="float32", **nulls
    ).json()
    assert len(reply["data"][0]["embedding"]) == WIDTH


def test_token_ids_are_taken_only_if_they_are_said_to_be_the_models(server, llm):
    (output,) = llm.embed(TEXTS[1])
    for given in (output.prompt_token_ids, [output.prompt_token_ids]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            server.openai.embeddings.create(model=MODEL, input=given)
        own = {"own_token_ids": True}
        reply = server.openai.embeddings.create(model=MODEL, input=given, extra_body=own)
        assert [each.embedding for each in reply.data] == [output.outputs.embedding]


def test_a_long_input_is_refused_with_both_counts_unless_it_may_be_cut(server):
    whole = post(server, input=FULL).json()
    error = post(server, input=["b", FULL + "b"]).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert f"is {POSITIONS} tokens, but input[1] has {POSITIONS + 1}" in error["message"]
    assert post(server, input=FULL + "b", truncate_prompt_tokens=-1).json()["data"] == whole["data"]
    bare = post(server, input=FULL + "b", add_special_tokens=False).json()
    assert bare["usage"]["prompt_tokens"] == POSITIONS - 1


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": None}, "input", "is required"),
        ({"input": []}, "input", "has 0 entries"),
        ({"input": ["a"] * 2049}, "input", "Send from 1 to 2048"),
        ({"input": ["a" * 10_001] * 1000}, "input", "characters, and the limit is"),
        ({"input": ["a", None]}, "input", "cannot be"),
        ({"input": ["a", 5]}, "input", "mixes token ids"),
        ({"input": [[]], "own_token_ids": True}, "input", "is empty"),
        ({"input": [[2**70]], "own_token_ids": True}, "input", "outside this model's vocabulary"),
        ({"input": [-1], "own_token_ids": True}, "input", "outside this model's vocabulary"),
        ({"input": "", "add_special_tokens": False}, "input", "is empty"),
        ({"dimensions": 0}, "dimensions", f"from 1 to {WIDTH}"),
        ({"dimensions": 1536}, "dimensions", f"from 1 to {WIDTH}"),
        ({"encoding_format": "int8"}, "encoding_format", "cannot be 'int8'"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "or -1 for"),
        ({"prompt_name": "query"}, "prompt_name", "it has none"),
        ({"embed_dtype": "float16"}, "embed_dtype", "cannot be honoured"),
        ({"endianness": "big"}, "endianness", "cannot be honoured"),
        ({"normalize": False}, "normalize", "cannot be honoured"),
        ({"use_activation": False}, "use_activation", "cannot be honoured"),
        ({"truncation_side": "left"}, "truncation_side", "cannot be honoured"),
        ({"priority": 2**63}, "priority", "cannot be"),
    ],
    ids=range(21),
)
def test_a_bad_field_is_a_400_that_names_it(server, fields, param, cause):
    response = post(server, **{"input": "a"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]


def test_an_encoder_cannot_generate_and_another_model_is_not_found(server):
    for route, body in BODIES.items():
        response = server.http.post(route, json=body)
        assert response.status_code == 400
        assert "cannot generate" in response.json()["error"]["message"]
    assert post(server, input="a", model="another-model").status_code == 404


def test_inputs_of_different_requests_share_a_step(server, held):
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(post, server, input=TEXTS[:3]) for _ in range(5)]
        wait_for(lambda: len(server.engine._in_stage) == 15)
        server.worker.resume()
        assert [reply.result().status_code for reply in replies] == [200] * 5
    assert server.stats().steps == held + 1


def test_a_large_request_lets_a_later_one_by(server, held):
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(post, server, input=["a b c d"] * 2048, encoding_format="base64")
        wait_for(lambda: server.engine._in_stage)
        small = pool.submit(post, server, input="a", request_id="small")
        wait_for(lambda: server.engine.status("embd-small"))
        ahead = len(server.engine._in_stage) - 1
        server.worker.resume()
        assert ahead * 6 < 2048  # tokens
        assert small.result().status_code == 200
        assert len(large.result().json()["data"]) == 2048


def test_a_hang_up_stops_the_work(server, held):
    body = json.dumps({"input": [FULL] * 500}).encode()
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(server.address) as connection:
        connection.sendall(head.encode() + body)
        wait_for(lambda: server.engine._in_stage)
    wait_for(lambda: not server.engine._submissions)
    server.worker.resume()
    stats = server.stats()
    assert (stats.queued, stats.running, stats.steps) == (0, 0, held)


def test_a_request_can_be_cancelled_by_its_id(server, held):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, server, input=[FULL] * 100, request_id="mine")
        wait_for(lambda: server.engine._in_stage)
        assert server.http.post("/v1/requests/embd-mine/cancel").status_code == 200
        assert reply.result().json()["error"]["code"] == "request_cancelled"


def test_a_paused_request_gives_the_same_bits(server, llm, held):
    texts = TEXTS * 30
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, server, input=texts, request_id="mine")
        wait_for(lambda: len(server.engine._submissions) == 3)
        assert server.http.post("/v1/requests/embd-mine/pause").json()["status"] == "paused"
        server.worker.resume()
        wait_for(lambda: server.stats().paused)
        assert not reply.done()
        server.http.post("/v1/requests/embd-mine/resume")
        actual = [each["embedding"] for each in reply.result().json()["data"]]
    assert actual == embeddings(llm, texts).tolist()


def test_a_decoder_generates_and_embeds_in_one_server(small_model, tmp_path):
    write_tokenizer(shutil.copytree(small_model(), tmp_path, dirs_exist_ok=True))
    with serving_on_a_thread(EngineConfig(str(tmp_path), kv_cache_dtype="f32", threads=1)) as both:
        answer = both.http.post(COMPLETIONS, json={"prompt": TEXTS[2], "max_tokens": 1}).json()
        reply = both.openai.embeddings.create(model=MODEL, input=TEXTS)
    assert answer["usage"]["completion_tokens"] == 1
    assert np.array_equal(vectors(reply), embeddings(open_llm(tmp_path), TEXTS))


def test_a_model_that_does_not_normalise_is_normalised_on_request(small_encoder, tmp_path):
    from sentence_transformers.sentence_transformer.modules import Pooling

    save_with_modules(tmp_path, small_encoder(), Pooling(WIDTH))
    with serving_on_a_thread(EngineConfig(str(tmp_path), threads=1)) as raw:
        plain, *scaled = (
            vectors(raw.openai.embeddings.create(model=MODEL, input=TEXTS, extra_body=fields))
            for fields in ({}, {"use_activation": True}, {"normalize": True})
        )
    lengths = np.linalg.norm(plain, axis=1, keepdims=True)
    assert not np.isclose(lengths, 1, atol=0.01).any()
    for each in scaled:
        np.testing.assert_allclose(each, plain / lengths, atol=1e-6)
