"""A model's tokenizer and chat templates, in a folder or a GGUF file, behind one interface."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from stretto.text.gguf.source import GGUFText
from stretto.text.templates import find_templates
from stretto.text.tokenizer import Tokenizer


class TextSource(Protocol):
    def tokenizer(self) -> Tokenizer: ...

    def templates(self) -> dict[str, str]:
        """The source of each chat template, by name."""

    def digest(self) -> bytes:
        """Of the vocabulary, and the rules that cut a text into it."""


@dataclass(frozen=True)
class FolderText:
    folder: Path

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    def templates(self) -> dict[str, str]:
        return find_templates(self.folder)

    def digest(self) -> bytes:
        return hashlib.sha256((self.folder / "tokenizer.json").read_bytes()).digest()


def open_text(path: Path, vocabulary: Path | Mapping[str, Any]) -> TextSource:
    """Takes a model's path, and what its `ModelSource.vocabulary` returns."""
    return FolderText(vocabulary) if isinstance(vocabulary, Path) else GGUFText(path, vocabulary)
