"""Puts a GGUF file's tokenizer together, and finds its chat templates."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from stretto.errors import ModelError
from stretto.text.gguf.byte_level import build_byte_level, read_split
from stretto.text.gguf.fields import Fields
from stretto.text.gguf.sentencepiece import build_gemma4, build_sentencepiece
from stretto.text.gguf.vocabulary import Kind, Vocabulary
from stretto.text.gguf.wordpiece import ROLES, build_wordpiece
from stretto.text.templates import DEFAULT, TOOL_USE
from stretto.text.tokenizer import Conventions, Tokenizer

_TEMPLATE_KEYS = {DEFAULT: "tokenizer.chat_template", TOOL_USE: "tokenizer.chat_template.tool_use"}
_TEMPLATE_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}


@dataclass(frozen=True)
class GGUFText:
    path: Path  # only for messages
    metadata: Mapping[str, Any]

    def tokenizer(self) -> Tokenizer:
        fields = Fields(self.path, self.metadata)
        match kind := fields.value("model", str):
            case "gpt2":
                split = read_split(fields)
                vocabulary = Vocabulary.read(fields, {})
                backend, adds_bos = build_byte_level(fields, vocabulary, split), split.adds_bos
            case "llama":
                vocabulary = Vocabulary.read(fields, {"unknown": 0, "bos": 1, "eos": 2})
                backend, adds_bos = build_sentencepiece(fields, vocabulary), True
            case "gemma4":
                vocabulary = Vocabulary.read(fields, {})
                backend, adds_bos = build_gemma4(fields, vocabulary), True
            case "bert":
                vocabulary = Vocabulary.read(fields, ROLES)
                backend, adds_bos = build_wordpiece(fields, vocabulary), True
            case other:
                raise fields.error(
                    "model",
                    f"is {other!r:.60}, but Stretto reads only 'gpt2' (byte-level BPE), 'llama' "
                    "(SentencePiece), 'gemma4' and 'bert' (WordPiece)",
                    "run the model from its safetensors folder",
                )
        _add_tokens(backend, vocabulary, self._is_phi3)
        before = _frame(fields, vocabulary, "bos", adds_bos)
        after = _frame(fields, vocabulary, "eos", False)
        if kind == "bert":  # whatever the file's flags say
            before, after = (vocabulary.roles["bos"],), (vocabulary.roles["seperator"],)
        elif kind == "gemma4" and "bos" in vocabulary.roles:  # its first files say that it has none
            before = (vocabulary.roles["bos"],)
        conventions = Conventions(
            before=before,
            after=after,
            before_chat=before,
            end_token_ids=vocabulary.end_ids,
            silent_token_ids=frozenset(vocabulary.of_kind(Kind.UNUSED)),
        )
        named_tokens = {
            name: vocabulary.tokens[vocabulary.roles[role]]
            for role, name in _TEMPLATE_NAMES.items()
            if role in vocabulary.roles
        }
        return Tokenizer(backend, named_tokens, conventions)

    def templates(self) -> dict[str, str]:
        sources = {}
        for name, key in _TEMPLATE_KEYS.items():
            source = self.metadata.get(key, "")
            if not isinstance(source, str):
                raise ModelError(f"In {self.path}, {key} is {source!r:.80}, but must be a string.")
            if source:
                sources[name] = source
        return {DEFAULT: sources[TOOL_USE]} if sources.keys() == {TOOL_USE} else sources

    def digest(self) -> bytes:
        digest = hashlib.sha256(bytes([self._is_phi3]))
        for key in sorted(key for key in self.metadata if key.startswith("tokenizer.ggml.")):
            value = self.metadata[key]
            digest.update(
                ascii((key, value.tolist() if hasattr(value, "tolist") else value)).encode()
            )
        return digest.digest()

    @property
    def _is_phi3(self) -> bool:
        """Its added tokens swallow the spaces after them. GGUF has no field for that."""
        name = str(self.metadata.get("general.name")).lower()
        return "phi-3" in name or "phi3" in name


def _add_tokens(backend: tokenizers.Tokenizer, vocabulary: Vocabulary, is_phi3: bool) -> None:
    added = []
    for token_id in vocabulary.of_kind(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED):
        text = vocabulary.tokens[token_id]
        is_special = vocabulary.kinds[token_id] != Kind.USER_DEFINED
        strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
        added.append(AddedToken(text, special=is_special, rstrip=strips, normalized=False))
    backend.add_tokens(added)


def _frame(fields: Fields, vocabulary: Vocabulary, role: str, default: bool) -> tuple[int, ...]:
    """The BOS or EOS token, if a text gets one."""
    if not fields.value(f"add_{role}_token", bool, default):
        return ()
    if role not in vocabulary.roles:
        raise fields.error(f"{role}_token_id", "names no token, though every text needs it")
    return (vocabulary.roles[role],)
