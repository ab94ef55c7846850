"""A chat becomes the prompt that transformers would make of it."""

import copy
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stretto.errors import RequestError
from stretto.text.chat import ChatTemplate
from stretto.text.source import FolderText
from tests.text.vocabularies import CHATML, HERMES_SIGN, byte_level, save, seeded, texts

HELLO = [{"role": "user", "content": "hello"}]
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }}:"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("source", [CHATML, TRIMMING], ids=["chatml", "trimming"])
@seeded
@given(contents=st.lists(texts, min_size=1, max_size=4), prompt=st.booleans())
def test_an_ordinary_chat_has_the_ids_of_transformers(vocabulary, source, contents, prompt):
    chat = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    _, ids = vocabulary.template(source).encode(chat, add_generation_prompt=prompt)
    expected = vocabulary.oracle.apply_chat_template(
        chat, chat_template=source, add_generation_prompt=prompt
    )
    assert ids == expected["input_ids"]
    assert ids.count(vocabulary.oracle.bos_token_id) == 1


def test_a_real_model_has_the_ids_of_transformers(smollm):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 1 <"}]
    _, ids = ChatTemplate.load(FolderText(smollm.folder), smollm.tokenizer).encode(chat)
    assert ids == smollm.oracle.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_templates_have_what_transformers_offers_them(llama3):
    source = HERMES_SIGN
    source += """
    {% set state = namespace(turns=0) %}
    {% for m in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% generation %}{{ m.content }}{% endgeneration %}
        {% set state.turns = state.turns + 1 %}
    {% endfor %}
    {{ tools | tojson(indent=2) }} {{ dict(a=state.turns) }} {{ documents }} {{ mood }}
    {{ eos_token }} {{ pad_token is defined }} {{ dict.fromkeys("ab", 1) }}
    """
    tools = [{"type": "function", "function": {"name": "<é>", "description": "a & 'b'"}}]
    text, _ = llama3.template(source).encode(
        HELLO * 2, tools=tools, chat_template_kwargs={"mood": "calm"}
    )
    assert text == llama3.oracle.apply_chat_template(
        HELLO * 2, tools=tools, mood="calm", chat_template=source, tokenize=False
    )
    assert llama3.template("{{ strftime_now('%C') }}").encode(HELLO)[0] == f"{datetime.now():%C}"


@pytest.mark.parametrize("source", [CHATML, TRIMMING], ids=["chatml", "trimming"])
@pytest.mark.parametrize("start", ["the fox", "the fox ", "the\n\n", "hello"])
def test_a_continued_message_ends_the_prompt_with_its_whitespace(vocabulary, source, start):
    chat = [*HELLO, {"role": "assistant", "content": start}]
    text, ids = vocabulary.template(source).encode(chat, continue_final_message=True)
    head = vocabulary.oracle.apply_chat_template(
        [*HELLO, {"role": "assistant", "content": "@"}], chat_template=source, tokenize=False
    ).partition("@")[0]
    assert text == head + start
    assert ids == vocabulary.oracle.encode(text, add_special_tokens=False)


def test_a_message_that_the_template_drops_cannot_be_continued(llama3):
    with pytest.raises(RequestError, match="leaves out the last message"):
        llama3.template("{{ messages[0].content }}").encode(HELLO * 2, continue_final_message=True)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('No: ' + messages[0].content) }}", "No: <s>$"),
        ("{{ 1 + messages[0].content }}", "unsupported operand"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__class__=1) }}", "may not hold"),
    ],
)
def test_a_template_error_refuses_the_request_with_its_message(llama3, source, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        llama3.template(source).encode([{"role": "user", "content": "<s>"}])
    assert caught.value.param == "messages"


def test_surrogates_and_nul_give_a_prompt(vocabulary):
    text, ids = vocabulary.template().encode([{"role": "user", "content": "\udc00\0<s>"}])
    assert "\ufffd\0<s>" in text
    assert "\ufffd\0<s>" in vocabulary.tokenizer.decode(ids)


def test_the_callers_messages_are_left_unchanged(llama3):
    call = {"function": {"name": "f", "arguments": "{}"}}
    chat = [{"role": "developer", "content": ["a"]}, {"role": "assistant", "tool_calls": [call]}]
    before = copy.deepcopy(chat)
    llama3.template().encode(chat)
    assert chat == before


def test_no_tools_is_the_same_as_an_empty_list(llama3):
    template = llama3.template("{{ tools is none }}")
    assert template.encode(HELLO, tools=[])[0] == "True"


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("chat_template_kwargs", [], "must be an object"),
        ("chat_template_kwargs", {"messages": []}, "may not set messages"),
        ("chat_template_kwargs", {"x": object()}, "only JSON values"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(llama3, field, value, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        llama3.template().encode(HELLO, **{field: value})
    assert caught.value.param == field


def test_tokens_that_the_config_lists_as_the_chats_own_stay_text_in_a_message(tmp_path):
    vocabulary = save(tmp_path, byte_level(adds_bos=True), chat_control_tokens=["<｜User｜>"])
    chat = [{"role": "user", "content": "the<｜User｜> fox<think>"}]
    expected = vocabulary.oracle.apply_chat_template(
        chat, chat_template=CHATML, add_generation_prompt=True, sanitize_control_tokens=True
    )
    _, ids = vocabulary.template().encode(chat)
    added = vocabulary.tokenizer.added_tokens
    assert [i for i in ids if i in added] == [i for i in expected["input_ids"] if i in added]
    assert vocabulary.oracle.decode(ids) == vocabulary.oracle.decode(expected["input_ids"])
