"""Builds GGUF vocabularies, and the texts that they are tried on."""

import random
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

import gguf
from tokenizers.pre_tokenizers import ByteLevel

from stretto.text.gguf.source import GGUFText
from stretto.text.gguf.vocabulary import Kind

TEXTS = [
    "",
    " ",
    "The quick brown fox doesn't jump; it's 12345.678 km, WE'LL say, in HTTPServer's camelCase.",
    'def f(x):\n\tif x >= 1_000:\r\n        return {"a": [x**2, ~x | 3]}  # a/b\n\n\n',
    "日本語のテキスト、そして中文。한국어 ภาษาไทย हिन्दी العربية Привет ÉCOLE İstanbul ǅ",
    "😀 👩‍👩‍👧 🇫🇷 ❤️ cafe\u0301 café ﬁ ½ ²³ ٣٤٥ １２３ 𝐀𝐛",
    "a  b   \n c\u00a0d\u3000\u3000e \u2028\x85\x0b\x0c\x1c\u200b\ufeff!\x04!\0 ▁ ▁▁x   ",
    " " * 70 + "x" + "\n" * 40 + "=" * 90 + "a" * 100 + "\t" * 35,
    "漢字" * 200,
]
_FRAGMENTS = [
    *(" ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2003", "▁"),
    *("the", " The", "ing", "ABC", "É", "é", "\u0301", "я", "Я", "漢", "の", "한", "😀"),
    *("'s", "'T", "'ll", "'Re", "'", "1", "23", "4567", "٣", "。", "，", "“", "…"),
    *'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~',
]


def random_texts(count: int, extra: tuple[str, ...] = ()) -> list[str]:
    """Mixes fragments that patterns tell apart, the `extra` ones, and any characters at all."""
    rng = random.Random(0)
    pools = [_FRAGMENTS] * 6 + [_characters(), extra or _FRAGMENTS]
    return [
        "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(1, 30)))
        for _ in range(count)
    ]


def text_source(name: str = "test", templates: Any = None, **fields: Any) -> GGUFText:
    """`fields` are those under `tokenizer.ggml`. One that is None is left out."""
    metadata = {f"tokenizer.ggml.{k}": v for k, v in fields.items() if v is not None}
    return GGUFText(Path("test.gguf"), metadata | {"general.name": name} | (templates or {}))


def byte_level_fields(*controls: str, merges: tuple[str, ...] = ("a b",)) -> dict[str, Any]:
    """The controls come first, and the first one is BOS."""
    normal = [*sorted(ByteLevel.alphabet()), *dict.fromkeys(m.replace(" ", "") for m in merges)]
    controls = controls or ("<s>",)
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*controls, *normal],
        "token_type": [Kind.CONTROL.value] * len(controls) + [Kind.NORMAL.value] * len(normal),
        "merges": list(merges),
        "bos_token_id": 0,
    }


def write_vocabulary(path: Path, source: GGUFText) -> Path:
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in source.metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@cache
def _characters() -> list[str]:
    """Those of Unicode 3.2, so that the texts are the same with any Python."""
    every = map(chr, range(0x20000))
    return [c for c in every if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")]
