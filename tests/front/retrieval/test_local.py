"""`LLM.embed` and `LLM.score`: their inputs, the rule for long ones, and what they refuse."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from stretto import LoRARequest
from stretto.errors import EngineError, RequestError
from tests.support.encoders import (
    POSITIONS,
    TEXTS,
    WIDTH,
    assert_close,
    embeddings,
    open_llm,
    reference_scores,
    scores,
    write_tokenizer,
)
from tests.support.models import randomise

LONG = "x" * 9 + " " + "the cat " * POSITIONS


@pytest.fixture(scope="module")
def llm(small_encoder):
    return open_llm(small_encoder())


@pytest.fixture(scope="module")
def tokenizer(small_encoder):
    return AutoTokenizer.from_pretrained(small_encoder())


def test_outputs_come_in_order_with_their_tokens(llm, tokenizer):
    outputs = llm.embed(iter(TEXTS))
    assert [each.prompt_token_ids for each in outputs] == tokenizer(TEXTS).input_ids
    assert len({each.request_id for each in outputs}) == len(TEXTS)
    assert outputs[1].metrics.prefill_tokens == len(outputs[1].prompt_token_ids)
    assert llm.embed([]) == llm.score("a", []) == []
    for same in (TEXTS[1], {"prompt": TEXTS[1]}, {"prompt_token_ids": outputs[1].prompt_token_ids}):
        assert [each.outputs for each in llm.embed(same)] == [outputs[1].outputs]


def test_a_lone_surrogate_or_nul_is_embedded(llm):
    first, second = embeddings(llm, ["a \ud83d \0b", "a \ufffd \0b"])
    assert np.array_equal(first, second)


def test_dimensions_keeps_the_first_values_at_unit_length(llm):
    whole = embeddings(llm, TEXTS)[:, :5]
    expected = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    assert_close(embeddings(llm, TEXTS, dimensions=5), expected, atol=1e-6)


@pytest.mark.parametrize("length", [3, 20, -1])
def test_a_text_is_cut_as_transformers_cuts_it(llm, tokenizer, length):
    most = POSITIONS if length < 0 else length
    expected = tokenizer([LONG, "a"], truncation=True, max_length=most).input_ids
    for prompts in ([LONG, "a"], [{"prompt_token_ids": tokenizer(LONG).input_ids}, "a"]):
        outputs = llm.embed(prompts, truncate_prompt_tokens=length)
        assert [each.prompt_token_ids for each in outputs] == expected


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
@pytest.mark.parametrize("length", [20, 21])
def test_a_pair_is_cut_as_cross_encoder_cuts_it(small_encoder, family, length):
    folder = small_encoder(f"{family}ForSequenceClassification")
    llm, tokenizer = open_llm(folder), AutoTokenizer.from_pretrained(folder)
    texts = [" ".join([word] * count) for word in ("cat", "on") for count in (1, 8, 9, 12, 17)]
    for query in texts[:5]:
        outputs = llm.score(query, texts[5:], truncate_prompt_tokens=length)
        expected = tokenizer([query] * 5, texts[5:], truncation=True, max_length=length).input_ids
        assert [each.prompt_token_ids for each in outputs] == expected
    expected = reference_scores(folder, "Who?", [LONG, "a"])
    assert_close(scores(llm, "Who?", [LONG, "a"], truncate_prompt_tokens=-1), expected)
    with pytest.raises(RequestError, match=r"documents\[1\], with the query, has \d+ tokens"):
        llm.score("Who?", ["a", LONG])


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_the_beginning_of_a_text_has_the_tokens_of_the_whole(small_encoder, family):
    folder = small_encoder(f"{family}Model")
    texts = [
        "a, " * 9000,
        "猫a," * 9000,
        " " * 9000 + LONG * 9,
        ("x" * 150 + " ") * 500,
        "x" * 9000,
    ]
    expected = AutoTokenizer.from_pretrained(folder)(texts, truncation=True).input_ids
    outputs = open_llm(folder).embed(texts, truncate_prompt_tokens=-1)
    assert [each.prompt_token_ids for each in outputs] == expected


def test_a_huge_text_is_never_tokenised_whole(small_encoder):
    llm, huge = open_llm(small_encoder()), "a, " * 1_000_000
    reranker = open_llm(small_encoder("BertForSequenceClassification"))
    encoders = []
    for each in (llm, reranker):
        tokenizer = each._engine.intake.codec.tokenizer
        tokenizer.backend = Mock(wraps=tokenizer.backend)
        encoders.append(tokenizer.backend.encode_batch_fast)
    llm.embed([huge] * 100, truncate_prompt_tokens=5)
    reranker.score(huge, [huge], truncate_prompt_tokens=-1)
    with pytest.raises(RequestError, match=r"has about \d+ or more tokens"):
        llm.embed([huge] * 100)
    with pytest.raises(RequestError, match="make only 0 tokens"):
        llm.embed(" " * 3_000_000)
    for encode in encoders:
        assert max(sum(map(len, call.args[0])) for call in encode.call_args_list) < 400_000


def test_an_embedding_model_scores_by_cosine(llm):
    vectors = embeddings(llm, TEXTS)
    assert_close(scores(llm, TEXTS[1], TEXTS), vectors @ vectors[1], atol=1e-6)
    assert scores(llm, TEXTS[1], TEXTS[2]) == scores(llm, TEXTS[1], TEXTS)[2:3]


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (["a", LONG], {}, rf"is {POSITIONS} tokens, but prompts\[1\] has 331 tokens"),
        ("a", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens must be .* from 3 to 160"),
        ("a", {"truncate_prompt_tokens": POSITIONS + 1}, "truncate_prompt_tokens must be"),
        ("a", {"dimensions": WIDTH + 1}, f"dimensions must be a whole number from 1 to {WIDTH}"),
        ("a", {"dimensions": True}, "dimensions must be"),
        ({"prompt_token_ids": []}, {}, "prompts is empty"),
        ({"prompt_token_ids": [5, 203]}, {}, "the token id 203, which is outside"),
        ({"prompt": "a", "cache_salt": 5}, {}, "cache_salt must be text"),
        (["a", None], {}, "A prompt must be a string"),
        ({"prompt": "a", "multi_modal_data": {"image": [b""]}}, {}, "Only text can be embedded"),
    ],
    ids=range(10),
)
def test_a_bad_input_is_refused_before_any_is_computed(llm, prompts, options, cause):
    steps = llm._engine.stage.stats().steps
    with pytest.raises(RequestError, match=cause):
        llm.embed(prompts, **options)
    assert llm._engine.stage.stats().steps == steps


def test_a_model_says_what_it_cannot_do(llm, small_encoder, small_model, tmp_path):
    with pytest.raises(RequestError, match="cannot generate"):
        llm.generate("a")
    with pytest.raises(RequestError, match="documents must be text"):
        llm.score("a", ["b", 3])
    with pytest.raises(RequestError, match=r"cannot embed text\. It can score"):
        open_llm(small_encoder("BertForSequenceClassification")).embed("a")
    write_tokenizer(shutil.copytree(small_model("t5"), tmp_path, dirs_exist_ok=True))
    with pytest.raises(RequestError, match=r"cannot score documents\. It can generate"):
        open_llm(tmp_path).score("a", "b")


def test_a_vector_that_is_not_finite_is_an_error(small_encoder, tmp_path):
    model = AutoModel.from_pretrained(small_encoder())
    model.embeddings.word_embeddings.weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    with pytest.raises(EngineError, match="not numbers"):
        open_llm(tmp_path).embed({"prompt_token_ids": [6, 7]})


def test_an_adapter_is_applied(llm, small_encoder, tokenizer, tmp_path):
    import peft

    config = peft.LoraConfig(r=3, lora_alpha=1, target_modules=["query", "value", "output.dense"])
    model = peft.get_peft_model(AutoModel.from_pretrained(small_encoder()), config).eval()
    for name, module in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            randomise(module)
    model.save_pretrained(tmp_path)
    with torch.inference_mode():
        mean = model(**tokenizer(TEXTS[1], return_tensors="pt")).last_hidden_state.mean(1)
    adapted = embeddings(llm, TEXTS[1], lora_request=LoRARequest("a", 1, tmp_path))
    assert_close(adapted, torch.nn.functional.normalize(mean).numpy())
    assert np.abs(adapted - embeddings(llm, TEXTS[1])).max() > 0.01
