"""Messages are brought to one form, or refused with the place of the fault."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.errors import RequestError
from stretto.text.messages import read_messages
from tests.text.vocabularies import seeded


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([], "at least one message"),
        ("hello", "at least one message"),
        (["hello"], "messages[0] must be an object"),
        ([{"content": "a"}], "messages[0].role"),
        ([{"role": "robot", "content": "a"}], "but is 'robot'"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": 5}], "messages[0].content"),
        ([{"role": "user", "content": "a", "name": 5}], "messages[0].name"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content[0].text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content[0] holds no image"),
        ([{"role": "user", "content": "a", "images": ["b"]}], "images must be image_url parts"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "'input_audio' content"),
        ([{"role": "assistant", "tool_calls": "f"}], "messages[0].tool_calls must"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "[0].function.name"),
    ],
)
def test_a_bad_message_is_refused_by_its_place(messages, reason):
    with pytest.raises(RequestError, match=re.escape(reason)) as caught:
        read_messages(messages)
    assert caught.value.param == "messages"


def test_null_fields_and_empty_calls_are_as_if_absent():
    sent = {"role": "assistant", "content": "a", "tool_calls": [], "audio": None, "refusal": None}
    assert read_messages([sent]).messages == [{"role": "assistant", "content": "a"}]


def test_the_older_form_of_a_call_is_read_as_the_newer():
    function = {"name": "f", "arguments": "{}"}
    older = [{"role": "assistant", "function_call": function}, {"role": "function", "content": "1"}]
    newer = [
        {"role": "assistant", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "1"},
    ]
    assert read_messages(older) == read_messages(newer)


def test_endless_nesting_is_refused(llama3):
    message = {"role": "user", "content": "a"}
    message["reply_to"] = message
    with pytest.raises(RequestError, match="nested"):
        llama3.template().encode([message])


keys = st.sampled_from(["type", "text", "function", "name", "arguments"])
values = st.recursive(
    st.sampled_from([None, 1, True, "", "text", "\ud800", "<s>", '{"a": "\\ud800"}']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "system", ["user"]])},
    optional=dict.fromkeys(["content", "tool_calls", "function_call", "refusal"], values),
)


@settings(seeded, max_examples=200)
@given(chat=st.lists(messages, min_size=1, max_size=2), continues=st.booleans())
def test_any_json_gives_a_prompt_or_a_refusal(llama3, chat, continues):
    try:
        text, ids = llama3.template().encode(chat, continue_final_message=continues)
    except RequestError as error:
        assert str(error).encode()
        assert error.param in ("messages", "continue_final_message")
    else:
        assert llama3.tokenizer.decode(ids, skip_special_tokens=False) == text
