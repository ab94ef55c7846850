"""Streamed pieces join to the whole text, and never hold a part of a stop string."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.text.stream import TextStream
from tests.text.vocabularies import seeded, texts


def open_stream(tokenizer, prompt=(), **options) -> TextStream:
    defaults = {
        "stop": [],
        "min_tokens": 0,
        "skip_special_tokens": True,
        "include_stop_str_in_output": False,
    }
    return TextStream(tokenizer, prompt, **defaults | options)


def drain(stream: TextStream, ids) -> str:
    return "".join(map(stream.push, ids)) + stream.flush()


@seeded
@given(prompt=texts, answer=texts, skip=st.booleans())
def test_pieces_are_what_the_answer_adds_to_the_prompt(vocabulary, prompt, answer, skip):
    tokenizer, oracle = vocabulary.tokenizer, vocabulary.oracle
    prompt_ids = tokenizer.encode(prompt)
    ids = tokenizer.encode(f"{answer}<|im_end|> the", add_special_tokens=False)
    text = drain(open_stream(tokenizer, prompt_ids, skip_special_tokens=skip), ids)
    before = oracle.decode(prompt_ids, skip_special_tokens=skip)
    assert before + text == oracle.decode(prompt_ids + ids, skip_special_tokens=skip)


@seeded
@given(ids=st.lists(st.integers(0, 400), max_size=20), skip=st.booleans())
def test_any_tokens_of_a_chat_answer_join_to_their_decoding(vocabulary, ids, skip):
    tokenizer = vocabulary.tokenizer
    prompt = tokenizer.encode("the")
    stream = open_stream(tokenizer, prompt, skip_special_tokens=skip, continues_prompt=False)
    assert drain(stream, ids) == tokenizer.decode(ids, skip)


@seeded
@given(ids=st.lists(st.integers(0, 400), max_size=20))
def test_broken_bytes_are_replaced_as_the_library_does(llama3, ids):
    assert drain(open_stream(llama3.tokenizer), ids) == llama3.oracle.backend_tokenizer.decode(ids)


def test_a_character_is_sent_whole_or_replaced_at_the_end(vocabulary):
    tokenizer = vocabulary.tokenizer
    ids = tokenizer.encode("😀")[-4:]
    assert list(map(open_stream(tokenizer).push, ids)) == ["", "", "", "😀"]
    assert drain(open_stream(tokenizer), ids[:3]) == "\ufffd"


def test_a_character_that_the_prompt_began_is_finished(vocabulary):
    ids = vocabulary.tokenizer.encode("the 😀")
    assert drain(open_stream(vocabulary.tokenizer, ids[:-1]), ids[-1:]) == "😀"


@settings(seeded, max_examples=400)
@given(
    words=st.lists(st.sampled_from(["a", "b", "ab", " the", "aa", "😀"]), max_size=12),
    stop=st.lists(st.text("ab the😀", min_size=1, max_size=4), min_size=1, max_size=3),
    min_tokens=st.integers(0, 4),
    include=st.booleans(),
)
def test_it_stops_where_a_search_of_the_whole_text_does(smollm, words, stop, min_tokens, include):
    tokenizer = smollm.tokenizer
    ids = [token_id for word in words for token_id in tokenizer.encode(word)]
    whole = "".join(words)
    protected = len(smollm.oracle.decode(ids[:min_tokens]).rstrip("\ufffd"))
    longest_first = sorted(stop, key=len, reverse=True)
    ends = range(protected + 1, len(whole) + 1)
    end, found = next(
        ((end, s) for end in ends for s in longest_first if whole.endswith(s, 0, end)),
        (len(whole), ""),
    )

    stream = open_stream(
        tokenizer, stop=stop, min_tokens=min_tokens, include_stop_str_in_output=include
    )
    assert drain(stream, ids) == whole[: end if include else end - len(found)]
    assert stream.stop_string == (found or None)


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("ick bro", ["The", " qu", "", "", ""]),
        ("ick red", ["The", " qu", "ick brown", " fox", ""]),
        ("fox!", ["The", " quick", " brown", " ", "fox"]),
        ("ow", ["The", " quick", " br", "", ""]),
    ],
)
def test_only_what_could_become_a_stop_string_is_held_back(smollm, stop, pieces):
    stream = open_stream(smollm.tokenizer, stop=[stop])
    ids = smollm.tokenizer.encode("The quick brown fox")
    assert [*map(stream.push, ids), stream.flush()] == pieces
