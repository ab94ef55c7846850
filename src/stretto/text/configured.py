"""Changes a tokenizer as its tokenizer_config.json says, in the way that transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from stretto.loading.folder import read_optional_json

_ADDED_TOKENS = "added_tokens.json"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# For these values of model_type, tokenizer.json has the last word, whatever class is named.
_WITHOUT_CLASS = ("mistral", "ministral", "mixtral", "phi3", "granitemoehybrid", "smolvlm")
_USUAL_CLASSES = {"gpt2": "GPT2", "mamba": "GPTNeoX", "mamba2": "GPTNeoX"}
_END_OF_TEXT = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
_CLASS_DEFAULTS = {
    "GPT2": _END_OF_TEXT,
    "GPTNeoX": _END_OF_TEXT,
    "Qwen2": {"eos_token": "<|endoftext|>"},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>"},
}


def read_config(folder: Path) -> dict[str, Any]:
    """Its `tokenizer_class` is the one that counts, such as "Llama", with its defaults set."""
    config = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # the older layout
        config |= read_optional_json(folder / "special_tokens_map.json")
        config[_ADDED_TOKENS] = read_optional_json(folder / _ADDED_TOKENS)
    model_type = str(read_optional_json(folder / "config.json").get("model_type"))
    named = str(config.get("tokenizer_class") or _USUAL_CLASSES.get(model_type, ""))
    kind = "" if model_type.startswith(_WITHOUT_CLASS) else named.partition("Tokenizer")[0]
    return _CLASS_DEFAULTS.get(kind, {}) | config | {"tokenizer_class": kind}


def configure(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Takes what `read_config` returns."""
    match config["tokenizer_class"]:
        case "Llama" if getattr(backend.model, "byte_fallback", False):
            _place_spaces(backend, config)
        case "T5" | "XLMRoberta":
            # These have never seen a space that starts no word, which some files keep.
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    _add_tokens(backend, config)


def find_named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    values = {**config, **(extra if isinstance(extra, dict) else {})}
    texts = {name: _text(value) for name, value in values.items() if name.endswith("_token")}
    return {name: text for name, text in texts.items() if text}


def listed_tokens(config: Mapping[str, Any], key: str) -> list[str]:
    values = config.get(key)
    return list(filter(None, map(_text, values))) if isinstance(values, list) else []


def _text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _place_spaces(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """One goes before the whole text, and with `legacy` also after each control token."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)


def _add_tokens(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """Fine-tunes often declare their tokens only in tokenizer_config.json, which then prevails."""
    present = backend.get_added_tokens_decoder()
    named = list(find_named_tokens(config).values())
    listed = listed_tokens(config, "extra_special_tokens")
    listed = listed or listed_tokens(config, "additional_special_tokens")
    tokens = {
        token_id: AddedToken(text, special=text in named + listed)
        for text, token_id in (config.get(_ADDED_TOKENS) or {}).items()
    }
    tokens |= backend.get_added_tokens_decoder() | {
        int(token_id): AddedToken(
            entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        )
        for token_id, entry in (config.get("added_tokens_decoder") or {}).items()
    }
    for token in tokens.values():
        if token.content in named:
            token.special = True
    changed = [t for i, t in sorted(tokens.items()) if repr(t) != repr(present.get(i))]
    added = {token.content for token in (*present.values(), *changed)}
    changed += [
        AddedToken(text, special=True, normalized=False)
        for text in named + listed
        if text not in added and backend.token_to_id(text) is not None
    ]
    if changed:
        backend.add_tokens(changed)
