"""The tokenizer agrees with transformers, and knows each token's bytes."""

import json
import threading
import time

import pytest
import tokenizers
from hypothesis import given

from stretto.errors import ModelError, RequestError
from stretto.text.tokenizer import Conventions, Tokenizer
from tests.text.vocabularies import byte_level, save, seeded, sentencepiece, texts


@seeded
@given(left=texts, right=texts)
def test_ids_and_text_match_transformers(vocabulary, left, right):
    text = f"{left}<|im_end|>{right}<think>"
    tokenizer, oracle = vocabulary.tokenizer, vocabulary.oracle
    for flag in (True, False):
        ids = tokenizer.encode(text, add_special_tokens=flag)
        assert ids == oracle.encode(text, add_special_tokens=flag)
        for skip in (True, False):
            assert tokenizer.decode(ids, skip) == oracle.decode(ids, skip_special_tokens=skip)


def test_a_real_vocabulary_is_spelt_as_the_library_decodes_it(smollm):
    ids = range(len(smollm.oracle))
    expected = smollm.oracle.backend_tokenizer.decode_batch([[i] for i in ids], False)
    assert [smollm.tokenizer.token_text(i) for i in ids] == expected


def test_a_real_unigram_vocabulary_matches_the_library(t5):
    oracle = tokenizers.Tokenizer.from_file(str(t5.folder / "tokenizer.json"))
    text = "Translate: the café is  open, isn't it? <extra_id_0> 漢"
    ids = t5.tokenizer.encode(text)
    assert ids == oracle.encode(text).ids
    assert t5.tokenizer.decode(ids) == oracle.decode(ids)


def test_a_prompt_that_starts_with_bos_gets_no_second(vocabulary):
    bos = vocabulary.oracle.bos_token_id
    assert vocabulary.tokenizer.encode("<s>the fox").count(bos) == 1


def test_token_bytes_are_raw(vocabulary):
    tokenizer = vocabulary.tokenizer
    pieces = [tokenizer.token_bytes(i) for i in tokenizer.encode("a 😀 <｜User｜>", False)]
    assert b"".join(pieces).lstrip() == "a 😀 <｜User｜>".encode()
    assert b"\x9f" in pieces


@pytest.mark.parametrize("token_id", [100_000, 2**40, -1])
def test_an_id_without_a_token_adds_nothing(llama3, token_id):
    assert llama3.tokenizer.token_bytes(token_id) == b""
    assert llama3.tokenizer.decode([token_id]) == ""


def test_a_lone_surrogate_is_read_as_the_replacement_character(vocabulary):
    encode = vocabulary.tokenizer.encode
    assert encode("a\ud83d b\0 \ud83d\ude00") == encode("a\ufffd b\0 😀")


def test_text_that_the_vocabulary_cannot_write_is_refused():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "?"))
    tokenizer = Tokenizer(backend, {}, Conventions())
    with pytest.raises(RequestError, match="cannot encode 'b'"):
        tokenizer.encode("b")


def test_long_text_is_encoded_alike_while_other_threads_run(smollm):
    text = "The river runs to the sea. " * 10_000
    tokenizer, result, turns = smollm.tokenizer, [], 0
    thread = threading.Thread(target=lambda: result.extend(tokenizer.encode(text)))
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 5
    assert result == smollm.oracle.encode(text)


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_level(adds_bos=True)
    expected = [backend.encode(text).ids for text in ("a", "the fox " * 9)]
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    tokenizer = save(tmp_path, backend).tokenizer
    assert [tokenizer.encode(text) for text in ("a", "the fox " * 9)] == expected


def test_tokens_declared_only_in_the_config_are_known(tmp_path):
    backend = sentencepiece(prepends=False)
    new_id = backend.get_vocab_size()
    entry = {"content": "<|end|>", "special": True, "normalized": False, "rstrip": True}
    vocabulary = save(tmp_path, backend, added_tokens_decoder={new_id: entry}, eos_token="<|end|>")
    assert vocabulary.tokenizer.encode("a<|end|>  b") == vocabulary.oracle.encode("a<|end|>  b")
    assert vocabulary.tokenizer.end_token_ids == {new_id}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"eos_token": "<|end|>"},
        {"extra_special_tokens": ["<|end|>"]},
        {"additional_special_tokens": ["<|end|>"]},
        {"added_tokens_decoder": {}},
    ],
)
def test_the_older_file_of_added_tokens_is_read_as_transformers_reads_it(tmp_path, config):
    backend = sentencepiece(prepends=False)
    size = backend.get_vocab_size()
    vocabulary = save(tmp_path, backend, **config)
    added = {"<|end|>": size + 1, "foxglove": size, "<think>": backend.token_to_id("<think>")}
    (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    tokenizer, oracle = vocabulary.tokenizer, vocabulary.oracle
    ids = oracle.encode(text := "a foxglove<|end|> b<think>")
    assert (size + 1 in ids) == ("added_tokens_decoder" not in config)
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == oracle.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("token", ["<|call|>", "<|tool_response>"])
def test_a_token_at_which_a_model_waits_for_a_tool_is_an_end(tmp_path, token):
    backend = byte_level(adds_bos=False)
    backend.add_special_tokens([token])
    ends = save(tmp_path, backend).tokenizer.end_token_ids
    assert set(map(backend.id_to_token, ends)) == {token, "</s>"}


def test_the_end_token_is_read_from_the_older_special_tokens_map(tmp_path):
    vocabulary = save(tmp_path, byte_level(adds_bos=False))
    special = {"eos_token": {"content": "<|im_end|>"}}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(special))
    assert vocabulary.tokenizer.end_token_ids == {vocabulary.oracle.eos_token_id}
    assert vocabulary.oracle.eos_token == "<|im_end|>"


def test_bad_words_are_banned_with_and_without_a_space(smollm):
    encode = smollm.oracle.encode
    words = ["fox", " fox", " unheardof", "\n", ""]
    forms = ["fox", " fox", "unheardof", " unheardof", "\n"]
    assert smollm.tokenizer.bad_word_ids(words) == [encode(form) for form in forms]


def test_a_missing_or_cut_off_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": {')
    with pytest.raises(ModelError, match=r"tokenizer\.json or its config cannot be read"):
        Tokenizer.load(tmp_path)


def test_an_unknown_decoder_is_refused(tmp_path):
    backend = byte_level(adds_bos=False)
    backend.decoder = tokenizers.decoders.CTC()
    with pytest.raises(ModelError, match="CTC"):
        Tokenizer.load(save(tmp_path, backend).folder)


@pytest.mark.parametrize(
    "model_type",
    ["llama", "mistral", "phi3", "mamba", "granitemoehybrid", "lfm2", "smollm3", "smolvlm"],
)
def test_llamas_class_places_spaces_only_in_the_families_where_transformers_uses_it(
    tmp_path, model_type
):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    vocabulary = save(tmp_path, sentencepiece(prepends=True), model_type, **config)
    text = " the<|im_start|>the fox"
    assert vocabulary.tokenizer.encode(text) == vocabulary.oracle.encode(text)


@pytest.mark.parametrize(
    "config",
    [
        {"additional_special_tokens": ["x"]},
        {"extra_special_tokens": ["x"]},
        {"eos_token": "<｜User｜>"},
        {"eot_token": "<｜User｜>"},
    ],
)
def test_a_token_that_the_config_calls_special_is_so(tmp_path, config):
    vocabulary = save(tmp_path, sentencepiece(prepends=False), **config)
    text = "the fox<｜User｜>foxes"
    ids = vocabulary.oracle.encode(text)
    assert vocabulary.tokenizer.encode(text) == ids
    assert vocabulary.tokenizer.decode(ids) == vocabulary.oracle.decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", {}),
        ("mamba", {}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "bos_token": None}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("gemma3_text", {"tokenizer_class": "GemmaTokenizer"}),
    ],
)
def test_the_first_and_last_tokens_default_to_those_of_the_class(tmp_path, model_type, config):
    is_llama = "Llama" in config.get("tokenizer_class", "")
    backend = sentencepiece(prepends=False) if is_llama else byte_level(adds_bos=False)
    backend.add_special_tokens(["<|endoftext|>", "<bos>", "<eos>"])
    vocabulary = save(tmp_path, backend, model_type)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for name in ("bos_token", "eos_token"):
        assert vocabulary.tokenizer.named_tokens.get(name) == getattr(vocabulary.oracle, name)
