"""The prose loader, on a stand-in for the dictionary."""

import gzip
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import prose
from benchmarks.errors import BenchmarkError


@pytest.fixture
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setattr(prose, "DICTIONARY", tmp_path / "book.dz")
    prose.DICTIONARY.write_bytes(gzip.compress(b"notice\n  PREFACE\n\none  two\n three\n\ntwo\n"))
    tokenizer = Tokenizer(models.WordLevel({"one": 1, "two": 2, "three": 3, "?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_prose_starts_after_the_front_matter_and_is_unwrapped(folder: Path) -> None:
    assert prose.prose_text() == "one two three\n\ntwo"
    assert prose.prose_token_ids(folder, 3) == [1, 2, 3]


def test_asking_for_more_than_the_book_is_an_error(folder: Path) -> None:
    with pytest.raises(BenchmarkError, match="has 4 tokens"):
        prose.prose_token_ids(folder, 5)


def test_a_missing_dictionary_names_its_package(folder: Path) -> None:
    prose.DICTIONARY.unlink()
    with pytest.raises(BenchmarkError, match="dict-devil"):
        prose.prose_token_ids(folder, 1)
