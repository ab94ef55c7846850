"""Special tokens, templates and bad fields in a GGUF file's vocabulary."""

import math

import pytest

from stretto.errors import ModelError, RequestError
from stretto.text.chat import ChatTemplate
from stretto.text.gguf.vocabulary import Kind
from tests.text.gguf.samples import byte_level_fields, text_source
from tests.text.vocabularies import HERMES_SIGN

HELLO = [{"role": "user", "content": "ab"}]
PLAIN = "{{ messages[0].content }}"
FIELDS = byte_level_fields("<s>", "<stop>")
A, AB = FIELDS["tokens"].index("a"), FIELDS["tokens"].index("ab")


def chat(templates, override=None, tools=None, **changes):
    source = text_source(templates=templates, **FIELDS | changes)
    return ChatTemplate.load(source, source.tokenizer(), override).encode(HELLO, tools=tools)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [AB]),
        ({"pre": "llama-bpe"}, [0, AB]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [AB]),
        ({"add_bos_token": True, "add_eos_token": True, "eos_token_id": 1}, [0, AB, 1]),
    ],
)
def test_a_raw_prompt_is_framed_as_the_file_or_its_family_says(changes, expected):
    assert text_source(**FIELDS | changes).tokenizer().encode("ab") == expected


@pytest.mark.parametrize("template", [PLAIN, "{{ bos_token }}" + PLAIN])
def test_a_chat_starts_with_one_bos_and_gets_no_eos(template):
    flags = {"add_bos_token": True, "add_eos_token": True, "eos_token_id": 1}
    assert chat({"tokenizer.chat_template": template}, **flags)[1] == [0, AB]


def test_the_template_for_tools_and_the_override_are_chosen():
    templates = {
        "tokenizer.chat_template": PLAIN,
        "tokenizer.chat_template.tool_use": HERMES_SIGN + "{{ tools }}",
    }
    assert chat(templates)[0] == "ab"
    assert chat(templates, tools=[{}])[0] == "[{}]"
    assert chat(templates, override="!" + PLAIN)[0] == "!ab"


@pytest.mark.parametrize(
    ("templates", "message"),
    [({}, "has no chat template"), ({"tokenizer.chat_template": 7}, "is 7, but must be a string")],
)
def test_without_a_usable_template_only_chats_are_refused(templates, message):
    with pytest.raises(RequestError, match=message):
        chat(templates)


@pytest.mark.parametrize(
    ("controls", "changes", "ends"),
    [
        (("<s>", "<x>", "<y>", "<z>"), {"eos_token_id": 1, "eot_token_id": 2}, {1, 2}),
        (("<s>", "<|eot_id|>", "<|eom_id|>", "<|fim_pad|>", "<|fim_prefix|>"), {}, {1, 2, 3}),
        (("<s>", "<|end|>"), {}, {1}),
        (("<s>", "<|end|>", "<|return|>", "<|call|>"), {}, {2, 3}),
        (("<s>",), {"eos_token_id": 2**32 - 1}, set()),
    ],
)
def test_end_tokens_are_found_by_id_and_by_text(controls, changes, ends):
    assert text_source(**byte_level_fields(*controls) | changes).tokenizer().end_token_ids == ends


def test_a_tokens_type_decides_how_it_is_read_and_shown():
    fields = byte_level_fields("<s>", "<think>", "[PAD2]", "<end_of_turn>", "")
    fields["token_type"][1:5] = [
        k.value for k in (Kind.USER_DEFINED, Kind.UNUSED, Kind.NORMAL, Kind.UNUSED)
    ]
    tokenizer = text_source(**fields).tokenizer()
    assert tokenizer.encode("<s><think><end_of_turn>") == [0, 1, 3]
    assert 2 not in tokenizer.encode("[PAD2]")
    assert tokenizer.decode(range(5)) == "<think>"
    assert tokenizer.decode(range(5), skip_special_tokens=False) == "<s><think><end_of_turn>"


def test_phi_3s_control_tokens_swallow_the_spaces_after_them():
    assert text_source("Phi-3-mini", **FIELDS).tokenizer().encode("<stop>\n a") == [1, A]


def test_the_digest_changes_with_each_field():
    changes = [{}, {"pre": "qwen2"}, {"merges": []}, {"add_bos_token": True}, {"token_type": None}]
    digests = {text_source(**FIELDS | change).digest() for change in [{}, *changes]}
    assert len(digests) == len(changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"model": name}, f"model is '{name}', but") for name in ("t5", "rwkv", "none")),
        ({"model": None}, "model is missing"),
        ({"pre": 3}, "pre is 3, but must be a string"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": []}, "tokens is empty"),
        ({"tokens": "abc"}, "tokens is 'abc', but must be an array"),
        ({"tokens": [1, 2]}, "tokens holds 1, which is not a string"),
        ({"tokens": ["a", "b", "a"]}, "tokens has 'a' twice, as 0 and 2"),
        ({"tokens": ["\ufffd"] * 2}, "tokens has .* not UTF-8"),
        ({"token_type": [1]}, "token_type has 1 entries for 259 tokens"),
        ({"token_type": [1.5]}, "token_type holds 1.5"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["b a"]}, "merges has 'b a', which makes no token"),
        ({"eos_token_id": "2"}, "eos_token_id is '2', but must be an integer"),
        ({"add_bos_token": 1}, "add_bos_token is 1, but must be true or false"),
        ({"add_bos_token": True, "bos_token_id": 999}, "bos_token_id names no token"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 entries"),
        ({"model": "llama", "scores": [math.nan] * 259}, "scores holds a NaN"),
    ],
)
def test_a_bad_field_is_refused_by_name(changes, message):
    with pytest.raises(ModelError, match=f"In test.gguf, tokenizer.ggml.{message}"):
        text_source(**FIELDS | changes).tokenizer()


def test_a_template_for_tools_serves_every_chat_if_it_is_the_only_one():
    assert chat({"tokenizer.chat_template.tool_use": PLAIN})[0] == "ab"


@pytest.mark.parametrize("name", ["chatml", "mistral-v7-tekken"])
def test_the_name_of_one_of_llama_cpps_templates_is_not_taken_for_a_prompt(name):
    with pytest.raises(RequestError, match=f"is '{name}', which is not Jinja.*--chat-template"):
        chat({"tokenizer.chat_template": name})
