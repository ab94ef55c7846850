"""/tokenize and /detokenize, with the model's own tokenizer and the chat route as oracles."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from stretto.config import EngineConfig
from tests.server.harness import MODEL, QUESTION, serving_on_a_thread
from tests.support.chat_templates import CLOCK

TEXT = "<|im_start|>Åre 🦩 is far."


@pytest.fixture(scope="module")
def embedder(small_encoder):
    with serving_on_a_thread(EngineConfig(str(small_encoder()), threads=1)) as running:
        yield running


def ask(server, route, **fields):
    response = server.http.post(route, json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_prompt_goes_to_its_tokens_and_back(server, vocabulary):
    encoding = vocabulary.encode(TEXT)
    assert ask(server, "/tokenize", model=MODEL, prompt=TEXT, return_token_strs=True) == {
        "count": len(encoding.ids),
        "max_model_len": 256,
        "tokens": encoding.ids,
        "token_strs": encoding.tokens,
    }
    assert ask(server, "/detokenize", model=MODEL, tokens=encoding.ids) == {"prompt": TEXT}


def test_a_prompt_may_be_empty_or_longer_than_the_context(server):
    assert ask(server, "/tokenize", prompt="")["tokens"] == []
    assert ask(server, "/tokenize", prompt=" word" * 1000)["count"] == 1000
    assert ask(server, "/detokenize", tokens=[]) == {"prompt": ""}


@pytest.mark.parametrize("fields", [{}, {"tools": [CLOCK]}, {"add_generation_prompt": False}])
def test_messages_give_the_tokens_that_a_chat_reads(server, fields):
    token_ids = ask(server, "/tokenize", messages=QUESTION, **fields)["tokens"]
    text = ask(server, "/detokenize", tokens=token_ids[1:])["prompt"]
    assert text == "".join(server.prompt_tokens(QUESTION, **fields))


@pytest.mark.parametrize("is_framed", [True, False])
def test_a_model_that_only_embeds_tokenises_too(embedder, small_encoder, is_framed):
    own = tokenizers.Tokenizer.from_file(str(small_encoder() / "tokenizer.json"))
    reply = ask(embedder, "/tokenize", prompt="a b", add_special_tokens=is_framed)
    assert reply["tokens"] == own.encode("a b", add_special_tokens=is_framed).ids


@pytest.mark.parametrize(
    ("route", "fields", "method"),
    [("/tokenize", {"prompt": "a"}, "encode"), ("/detokenize", {"tokens": [1]}, "decode")],
)
def test_others_are_answered_meanwhile(embedder, monkeypatch, route, fields, method):
    tokenizer = embedder.engine.intake.codec.tokenizer
    work, entered, released = getattr(tokenizer, method), threading.Event(), threading.Event()

    def work_slowly(*arguments, **options):
        entered.set()
        assert released.wait(30)
        return work(*arguments, **options)

    monkeypatch.setattr(tokenizer, method, work_slowly)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask, embedder, route, **fields)
        assert entered.wait(60)
        assert embedder.http.get("/health").status_code == 200
        released.set()
        asking.result()


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": QUESTION}, "prompt"),
        ("/tokenize", {"prompt": ["a"]}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"messages": QUESTION, "chat_template": "a"}, "chat_template"),
        ("/tokenize", {"messages": QUESTION, "add_special_tokens": True}, "add_special_tokens"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
    ],
)
def test_a_refusal_names_its_field(server, route, fields, param):
    response = server.http.post(route, json=fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert param in response.json()["error"]["message"]


def test_a_body_with_no_text_is_told_which_field_takes_it(server):
    error = server.http.post("/tokenize", json={"content": "Hello"}).json()["error"]
    assert error["message"].startswith("Neither prompt nor messages was sent")
