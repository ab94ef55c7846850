"""/v1/rerank and /v2/rerank, with the fields that Cohere's client sends and reads."""

import json
import shutil

import numpy as np
import pytest

from stretto.config import EngineConfig
from tests.server.harness import MODEL, serving_on_a_thread
from tests.support.encoders import (
    POSITIONS,
    TEXTS,
    assert_close,
    open_llm,
    reference_scores,
    scores,
)
from tests.support.models import edit_config

QUERY = "Where is the cat?"
LONG = "so " * POSITIONS


@pytest.fixture(scope="module")
def folder(small_encoder):
    return small_encoder("BertForSequenceClassification")


@pytest.fixture(scope="module")
def server(folder):
    with serving_on_a_thread(EngineConfig(str(folder), threads=1)) as running:
        yield running


def post(server, route="/v1/rerank", **fields):
    body = {"model": MODEL, "query": QUERY, "documents": TEXTS} | fields
    return server.http.post(route, content=json.dumps(body))


def results(server, route="/v1/rerank", **fields):
    response = post(server, route, **fields)
    assert response.status_code == 200, response.text
    return response.json()["results"]


def by_index(results):
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank"])
def test_documents_are_ranked_and_cut_as_cross_encoder_does_it(server, folder, route):
    documents = [*TEXTS, LONG]
    expected = reference_scores(folder, QUERY, documents)
    reply = post(server, route, documents=documents, top_n=None, max_tokens_per_doc=None).json()
    assert [each["index"] for each in reply["results"]] == np.argsort(-expected).tolist()
    assert all(each.keys() == {"index", "relevance_score"} for each in reply["results"])
    assert_close(by_index(reply["results"]), expected)
    assert reply["meta"]["tokens"]["input_tokens"] == reply["usage"]["total_tokens"] > POSITIONS
    assert results(server, route, documents=documents, top_n=2) == reply["results"][:2]
    assert results(server, route, documents=documents, top_n=99) == reply["results"]


def test_objects_are_read_by_their_fields_and_returned_whole(server):
    documents = ["a", {"text": "the cat", "id": 7}, {"title": "On", "text": "so"}]
    ranked = results(server, documents=documents, return_documents=True)
    assert by_index(ranked) == by_index(results(server, documents=["a", "the cat", "so"]))
    returned = {each["index"]: each["document"] for each in ranked}
    assert returned == {0: {"text": "a"}, 1: documents[1], 2: documents[2]}
    titled = results(server, documents=documents, rank_fields=["title", "text"])
    assert titled == results(server, documents=["a", "the cat", "On\nso"])


def test_only_so_many_tokens_of_a_document_are_read(server):
    cut = results(server, documents=["the cat is on", "so"], max_tokens_per_doc=2)
    assert cut == results(server, documents=["the cat", "so"], max_chunks_per_doc=10)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"query": None}, "query", "is required"),
        ({"documents": []}, "documents", "has 0 entries"),
        ({"documents": ["a"] * 10_001}, "documents", "Send from 1 to 10000"),
        ({"documents": "a"}, "documents", "cannot be 'a'"),
        ({"documents": ["a", None]}, "documents", "cannot be"),
        ({"documents": ["a", {"body": "b"}]}, "documents", "documents[1] must have text in text"),
        ({"documents": [{"text": 5}]}, "documents", "must have text"),
        ({"documents": [LONG], "max_chunks_per_doc": 2}, "documents", "maximum context length"),
        ({"relevant_spans": {"mode": "enabled"}}, "relevant_spans", "cannot be honoured"),
        ({"top_n": -1}, "top_n", "cannot be -1"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc", "cannot be 0"),
        ({"truncate_prompt_tokens": 4}, "truncate_prompt_tokens", "from 5 to"),
    ],
    ids=range(12),
)
def test_a_bad_field_is_a_400_that_names_it(server, fields, param, cause):
    response = post(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]


def test_a_cross_encoder_cannot_embed(server):
    response = server.http.post("/v1/embeddings", json={"input": [5]})
    assert response.status_code == 400
    assert "cannot embed text. It can score" in response.json()["error"]["message"]


def test_an_embedding_model_ranks_by_cosine(small_encoder):
    expected = scores(open_llm(small_encoder()), QUERY, TEXTS)
    with serving_on_a_thread(EngineConfig(str(small_encoder()), threads=1)) as server:
        assert by_index(results(server, use_activation=False)) == expected
        assert by_index(results(server)) == np.clip(expected, 0, 1).tolist()
        cut = results(server, documents=["the cat is on"], max_tokens_per_doc=2)
        assert cut == results(server, documents=["the cat"])


def test_a_logit_becomes_a_relevance_from_0_to_1(folder, server, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, sentence_transformers={"activation_fn": "torch.nn.Identity"})
    with serving_on_a_thread(EngineConfig(str(tmp_path), threads=1)) as raw:
        assert results(raw) == results(server)
        assert_close(
            by_index(results(raw, use_activation=False)), reference_scores(tmp_path, QUERY, TEXTS)
        )
