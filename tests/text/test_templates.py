"""A chat template is found wherever models and users keep it."""

import json

import pytest

from stretto.errors import ConfigError, RequestError
from stretto.text.chat import ChatTemplate
from stretto.text.source import FolderText
from tests.text.vocabularies import HERMES_SIGN

HELLO = [{"role": "user", "content": "hello"}]
FOR_TOOLS = HERMES_SIGN + "{{ tools[0].name }}"
SOURCE = "{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n"
PROMPT = "é hello\n"


@pytest.fixture
def prompt(llama3, tmp_path):
    def encode(override=None, **fields):
        return ChatTemplate.load(FolderText(tmp_path), llama3.tokenizer, override).encode(
            HELLO, **fields
        )[0]

    return encode


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.json"])
def test_a_template_in_json_is_found(prompt, tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"chat_template": SOURCE}))
    assert prompt() == PROMPT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_jinja_file_prevails_however_it_was_saved(prompt, tmp_path, encoding, newline):
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "stale"}')
    (tmp_path / "chat_template.jinja").write_text(SOURCE, encoding, newline=newline)
    assert prompt() == PROMPT


def test_named_templates_are_chosen_by_the_presence_of_tools(prompt, tmp_path):
    named = {"rag": "{% broken", "tool_use": FOR_TOOLS, "default": SOURCE}
    entries = [{"name": name, "template": source} for name, source in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": entries}))
    assert (prompt(), prompt(tools=[{"name": "f"}])) == (PROMPT, "f")


def test_a_tool_template_beside_the_jinja_file_is_found(prompt, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(SOURCE, "utf-8")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(FOR_TOOLS)
    assert (prompt(), prompt(tools=[{"name": "f"}])) == (PROMPT, "f")


def test_an_override_is_a_path_or_the_template_itself(prompt, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("the model's own")
    (tmp_path / "mine.txt").write_text(SOURCE, "utf-8")
    assert prompt(str(tmp_path / "mine.txt")) == PROMPT
    assert prompt("{# " + "long " * 2000 + "#}" + SOURCE) == PROMPT


@pytest.mark.parametrize(
    ("override", "reason"), [("misspelt.jinja", "Check the path"), ("\n{% if %}", "Line 2")]
)
def test_a_bad_override_is_refused_at_start_up(llama3, override, reason):
    with pytest.raises(ConfigError, match=reason):
        llama3.template(override)


@pytest.mark.parametrize(
    ("entry", "reason"), [(None, "no chat template"), ("{{ a | b }}", "broken"), (5, "broken")]
)
def test_a_model_without_a_usable_template_loads_and_refuses_chats(llama3, tmp_path, entry, reason):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": entry}))
    template = ChatTemplate.load(FolderText(tmp_path), llama3.tokenizer)
    with pytest.raises(RequestError, match=f"{reason}.*--chat-template"):
        template.encode(HELLO)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_prevails_over_its_tokenizers(prompt, tmp_path, name):
    from transformers import ProcessorMixin

    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "{{ \'text only\' }}"}')
    (tmp_path / name).write_text(json.dumps({"chat_template": SOURCE}))
    assert ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"] == SOURCE
    assert prompt() == PROMPT


def test_a_broken_tool_template_leaves_the_default_to_serve(prompt, tmp_path, caplog):
    named = {"default": SOURCE, "tool_use": "{% broken %}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert prompt() == PROMPT
    assert "tool_use" in caplog.text


def test_an_empty_template_file_refuses_chats(prompt, tmp_path):
    (tmp_path / "chat_template.jinja").touch()
    with pytest.raises(RequestError, match="is '', which is not Jinja"):
        prompt()
