"""Reads real prose, Ambrose Bierce's *The Devil's Dictionary*, from Debian's dict-devil."""

import gzip
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.errors import BenchmarkError

DICTIONARY = Path("/usr/share/dictd/devil.dict.dz")
_MAX_CHARS_PER_TOKEN = 16  # far above the mean of any vocabulary; spares tokenizing the book


def prose_text() -> str:
    """The book from its preface on, with each paragraph on one line."""
    if not DICTIONARY.is_file():
        raise BenchmarkError(
            f"{DICTIONARY} is missing. Install it with `apt-get install dict-devil`."
        )
    book = gzip.decompress(DICTIONARY.read_bytes()).decode().split("PREFACE", 1)[-1]
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in book.strip().split("\n\n"))


def prose_token_ids(folder: Path | str, count: int) -> list[int]:
    """The first `count` tokens of the prose, by the tokenizer of the model in `folder`."""
    text = prose_text()[: (count + 8) * _MAX_CHARS_PER_TOKEN]
    tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
    token_ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    if len(token_ids) < count:
        raise BenchmarkError(f"The prose has {len(token_ids)} tokens, fewer than {count}.")
    return token_ids[:count]
