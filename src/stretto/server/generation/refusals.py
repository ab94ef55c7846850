"""The fields of OpenAI's API and of other servers that no route for generating text honours."""

from stretto.server.reading.fields import Fields, without_nulls
from stretto.server.reading.unsupported import Refusals, refuse_listed, unsupported

_OLD_TOOLS = "it is the older form of tools and tool_choice, so use those"
_OLD_GRAMMARS = "it is the older form of structured_outputs, so use that"
_ONLY_TEXT = "this model writes only text, and is not a pipeline with a voice"
_NO_TRANSFER = "state moves only between replicas, with --prefill-replicas"
_STRUCTURE = "a grammar or a schema goes in structured_outputs or response_format"
_SAMPLERS = "tokens are chosen by temperature, top_k, top_p, min_p and the three penalties"
_ONE_PASS = "choices are sampled and never ranked, so use n"

# Here false and empty values ask for nothing too.
_UNSUPPORTED: Refusals = {
    "functions": (_OLD_TOOLS, ()),
    "function_call": (_OLD_TOOLS, ("none", "auto")),
    "web_search_options": ("the server runs no tools of its own", ()),
    "guided_json": (_OLD_GRAMMARS, ()),
    "guided_regex": (_OLD_GRAMMARS, ()),
    "guided_choice": (_OLD_GRAMMARS, ()),
    "guided_grammar": (_OLD_GRAMMARS, ()),
    "audio": (_ONLY_TEXT, ()),
    "modalities": (_ONLY_TEXT, (["text"],)),
    "stage_params": ("this model is not a pipeline", ()),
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
    "kv_transfer_params": (_NO_TRANSFER, ()),
    "ec_transfer_params": (_NO_TRANSFER, ()),
    "return_prompt_text": ("/tokenize and /detokenize show a prompt", ()),
    "logprob_token_ids": ("only the likeliest tokens and the chosen one are scored", ()),
    "repetition_detection": ("an answer that repeats itself is ended only by its cap", ()),
    "watermarking": ("answers carry no watermark", ()),
    # llama.cpp's and Ollama's
    "grammar": (_STRUCTURE, ()),
    "json_schema": (_STRUCTURE, ()),
    "format": (_STRUCTURE, ()),
    "n_predict": ("here it is max_tokens", (-1,)),
    "repeat_penalty": ("here it is repetition_penalty", (1,)),
    "n_probs": ("here it is logprobs", ()),
    "lora": ("an adapter's name goes in model", ()),
    "options": ("sampling fields stand beside model, under OpenAI's names", ()),
    "think": ("here it is reasoning_effort", ()),
    "mirostat": (_SAMPLERS, ()),
    "typical_p": (_SAMPLERS, (1,)),
    "top_n_sigma": (_SAMPLERS, (-1,)),
    "dynatemp_range": (_SAMPLERS, ()),
    "dry_multiplier": (_SAMPLERS, ()),
    "xtc_probability": (_SAMPLERS, ()),
}
_ASKS_WHEN_EMPTY = ("web_search_options", "guided_json", "json_schema", "n_predict", "think")


def refuse_unsupported(fields: Fields) -> None:
    for name, value in fields.items():
        if name not in _UNSUPPORTED:
            continue
        reason, harmless = _UNSUPPORTED[name]
        if name == "best_of" and value == fields.get("n"):
            continue  # every candidate is returned, so none has to be ranked
        if (value or name in _ASKS_WHEN_EMPTY) and without_nulls(value) not in harmless:
            raise unsupported(name, value, reason)


def refuse_tools(fields: Fields, reason: str) -> None:
    refuse_listed(fields, {"tools": (reason, ([],)), "tool_choice": (reason, ("none", "auto"))})
