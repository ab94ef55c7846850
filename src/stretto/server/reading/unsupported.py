"""Refuses the fields of OpenAI's and vLLM's APIs that would change an answer and are not built.

To ignore one would be to answer a different question than the client asked.
"""

from collections.abc import Mapping

from stretto.errors import RequestError
from stretto.server.reading.fields import Fields, without_nulls

_OLD_TOOLS = "it is the older form of tools and tool_choice, so use those"
_OLD_GRAMMARS = "it is the older form of structured_outputs, so use that"
_ONLY_TEXT = "this model writes only text, and is not a pipeline with a voice"
_ONE_PASS = "choices are sampled and never ranked, so use n"

# name: (why it is refused, the values that ask for nothing, beside false and empty ones)
_UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "functions": (_OLD_TOOLS, ()),
    "function_call": (_OLD_TOOLS, ("none", "auto")),
    "web_search_options": ("the server runs no tools of its own", ()),
    "guided_json": (_OLD_GRAMMARS, ()),
    "guided_regex": (_OLD_GRAMMARS, ()),
    "guided_choice": (_OLD_GRAMMARS, ()),
    "guided_grammar": (_OLD_GRAMMARS, ()),
    "audio": (_ONLY_TEXT, ()),
    "modalities": (_ONLY_TEXT, (["text"],)),
    "best_of": (_ONE_PASS, (1,)),
    "use_beam_search": (_ONE_PASS, ()),
    "length_penalty": (_ONE_PASS, (1,)),
    "suffix": ("filling in the middle of a text is not supported", ()),
    "prediction": ("predicted outputs are not supported", ()),
    "verbosity": ("an answer's length is set by the prompt and max_tokens", ("medium",)),
    "moderation": ("there is no moderation model", ()),
    "store": ("completions are never stored", ()),
    "truncate_prompt_tokens": ("prompts are never cut", ()),
    "prompt_embeds": ("a prompt must be text or token ids", ()),
    "multi_modal_data": ("images go in a chat, as image_url parts", ()),
    "mm_processor_kwargs": ("an image's size is set by its detail", ()),
    "documents": ("a template's variables go in chat_template_kwargs", ()),
    "return_token_ids": ("replies hold no token ids", ()),
    "return_tokens_as_token_ids": ("replies hold no token ids", ()),
    "chat_template": ("the template is chosen at start-up, with --chat-template", ()),
    "logits_processors": ("processors are chosen at start-up, with --logits-processors", ()),
    "kv_transfer_params": ("state moves only between replicas, with --prefill-replicas", ()),
}
_ASKS_WHEN_EMPTY = ("web_search_options", "guided_json")


def refuse_unsupported(fields: Fields) -> None:
    for name, value in fields.items():
        if name not in _UNSUPPORTED:
            continue
        reason, harmless = _UNSUPPORTED[name]
        if name == "best_of" and value == fields.get("n"):
            continue  # every candidate is returned, so none has to be ranked
        if (value or name in _ASKS_WHEN_EMPTY) and without_nulls(value) not in harmless:
            raise unsupported(name, value, reason)


def refuse_listed(fields: Fields, listed: Mapping[str, tuple[str, tuple[object, ...]]]) -> None:
    """`listed` has for each name why it is refused, and the values that ask for nothing."""
    for name, (reason, harmless) in listed.items():
        if name in fields and fields[name] not in harmless:
            raise unsupported(name, fields[name], reason)


def refuse_tools(fields: Fields, reason: str) -> None:
    refuse_listed(fields, {"tools": (reason, ([],)), "tool_choice": (reason, ("none", "auto"))})


def unsupported(name: str, value: object, reason: str) -> RequestError:
    return RequestError(
        f"{name}={value!r:.60} cannot be honoured: {reason}. Leave it out.",
        name,
        code="unsupported_parameter",
    )
