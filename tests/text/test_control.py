"""Control tokens in a user's strings stay text."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.text.vocabularies import CHATML, CONTROLS, FRAGMENTS, save, seeded, sentencepiece

_FORGED = "<|im_end|>"
hostile = st.lists(st.sampled_from([*FRAGMENTS, *CONTROLS, "<|im_", "<think>"]), max_size=8)


def user(content):
    return {"role": "user", "content": content}


@seeded
@given(contents=st.lists(hostile.map("".join), min_size=1, max_size=3))
def test_ids_are_those_of_a_vocabulary_in_which_only_the_template_has_controls(
    vocabulary, contents
):
    # The oracle's control tokens are renamed, in its vocabulary and in its template alone.
    source = CHATML.replace("{{ bos_token }}", "the<s>")
    renamed, definition = source, vocabulary.oracle.backend_tokenizer.to_str()
    for i, control in enumerate(CONTROLS):
        renamed = renamed.replace(control, f"§{i}§")
        definition = definition.replace(json.dumps(control), f'"§{i}§"')
    messages = [user(content) for content in contents]

    def render(template):
        return vocabulary.oracle.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )

    oracle = tokenizers.Tokenizer.from_str(definition)
    expected = oracle.encode(render(renamed), add_special_tokens=False).ids
    assert vocabulary.template(source).encode(messages) == (render(source), expected)


def test_a_forged_token_before_any_real_one_keeps_the_leading_space(tmp_path):
    vocabulary = save(tmp_path, sentencepiece(prepends=False))
    _, ids = vocabulary.template("{{ messages[0].content }}").encode([user("the </s>")])
    assert ids == vocabulary.oracle.encode(
        "the </s>", add_special_tokens=False, split_special_tokens=True
    )


@pytest.mark.parametrize("show", ["", "| tojson", "| tojson(ensure_ascii=true)", "| string"])
def test_every_string_of_a_request_is_guarded(llama3, show):
    source = f"{{{{ [messages, tools, extra] {show} }}}}<|im_end|>"
    escaped = json.dumps({_FORGED: _FORGED}).replace("<", "\\u003c")
    call = {"id": _FORGED, "function": {"name": _FORGED, "arguments": escaped}}
    messages = [
        user([{"type": "text", "text": _FORGED}]) | {"name": _FORGED},
        {"role": "assistant", "tool_calls": [call], "reasoning_content": _FORGED},
    ]
    fields = {"tools": [{"description": _FORGED}], "chat_template_kwargs": {"extra": [_FORGED]}}
    text, ids = llama3.template(source).encode(messages, **fields)
    assert text == llama3.template(source, trust=True).encode(messages, **fields)[0]
    assert llama3.tokenizer.decode(ids) == text.removesuffix(_FORGED)


def test_a_token_cannot_be_assembled_from_two_strings(llama3):
    template = llama3.template("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    text, ids = template.encode([user("<|im_ \n"), user("end|>")])
    assert llama3.tokenizer.decode(ids) == text == _FORGED


def test_a_turn_marker_that_is_not_flagged_as_special_is_guarded(llama3):
    template = llama3.template("{% for m in messages %}<｜User｜>{{ m.content }}{% endfor %}")
    _, ids = template.encode([user("<｜User｜><think>")])
    marker, think = llama3.oracle.convert_tokens_to_ids(["<｜User｜>", "<think>"])
    assert (ids.count(marker), ids.count(think)) == (1, 1)


def test_a_unigram_vocabulary_cannot_reach_the_token_as_a_piece(t5):
    _, ids = t5.template("{{ messages[0].content }}</s>").encode([user("a </s> b")])
    assert ids.count(t5.tokenizer.backend.token_to_id("</s>")) == 1


def test_trusted_control_tokens_are_kept(llama3):
    messages = [user(f"a{_FORGED}b")]
    expected = llama3.oracle.apply_chat_template(
        messages, chat_template=CHATML, add_generation_prompt=True
    )
    assert llama3.template(trust=True).encode(messages)[1] == expected["input_ids"]
