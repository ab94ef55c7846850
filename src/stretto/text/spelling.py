"""Works out from a tokenizer's decoder which bytes each token stands for."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from stretto.errors import ModelError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = sorted(set(range(256)).difference(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


_BYTE_OF = _byte_level_alphabet()


@dataclass(frozen=True)
class Spelling:
    """A decoder as a rule for single tokens: a text is its tokens' bytes, end to end."""

    byte_level: bool = False
    byte_fallback: bool = False  # <0x0A> is one byte
    replacements: tuple[tuple[str, str], ...] = ()
    subword_prefix: str | None = None  # if set, a token without it starts a word
    strips_first_space: bool = False  # the space that encoding put before the text

    @classmethod
    def of(cls, decoder: Any) -> Self:
        """Reads a decoder of the `tokenizers` library."""
        if decoder is None:
            return cls(subword_prefix="##", strips_first_space=True)
        fields: dict[str, Any] = {"replacements": ()}
        steps = [json.loads(decoder.__getstate__())]
        while steps:
            match steps.pop(0):
                case {"type": "Sequence", "decoders": inner}:
                    steps[:0] = inner
                case {"type": "ByteLevel"}:
                    fields["byte_level"] = True
                case {"type": "ByteFallback"}:
                    fields["byte_fallback"] = True
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    fields["replacements"] += ((old, new),)
                case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                    fields["replacements"] += ((old, " "),)
                    fields["strips_first_space"] = scheme != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                    fields["strips_first_space"] = start == 1
                case {"type": "WordPiece", "prefix": prefix}:
                    fields.update(subword_prefix=prefix, strips_first_space=True)
                case {"type": "Fuse"}:
                    pass
                case step:
                    raise ModelError(
                        f"The tokenizer's decoder {json.dumps(step)} is not supported: use a model "
                        "with a byte-level, SentencePiece or WordPiece vocabulary."
                    )
        return cls(**fields)

    def spell(self, token: str, is_added: bool) -> bytes:
        if self.byte_fallback and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        # An added token is stored as plain text, even in a byte-level vocabulary.
        if self.byte_level and not is_added and all(char in _BYTE_OF for char in token):
            return bytes(_BYTE_OF[char] for char in token)
        for old, new in self.replacements:
            token = token.replace(old, new)
        if (prefix := self.subword_prefix) is not None:
            token = token.removeprefix(prefix) if token.startswith(prefix) else " " + token
        return token.encode()
