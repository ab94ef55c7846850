"""Finds the source of a model's chat templates."""

import os
from pathlib import Path

from stretto.errors import ConfigError, ModelError
from stretto.loading.folder import read_optional_json, read_text

DEFAULT = "default"
TOOL_USE = "tool_use"  # preferred when a request has tools


def find_templates(folder: Path) -> dict[str, str]:
    """The model's templates by name, from the first place that has any.

    A processor's comes before its tokenizer's, which may have no place for images.
    """
    files = {
        DEFAULT: folder / "chat_template.jinja",
        TOOL_USE: folder / "additional_chat_templates" / f"{TOOL_USE}.jinja",
    }
    if sources := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return sources
    for name in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        if sources := _read_entry(folder / name):
            return sources
    return {}


def read_override(override: str) -> dict[str, str]:
    """Reads --chat-template, which is a file's path or the template itself."""
    # Unlike pathlib, os.path does not raise on a template that is too long to be a path.
    if os.path.isfile(name := os.path.expanduser(override)):  # noqa: PTH111, PTH113
        path = Path(name)
        sources = _read_entry(path) if path.suffix == ".json" else {DEFAULT: read_text(path)}
    else:
        sources = {DEFAULT: override}
    if not any(map(is_jinja, sources.values())):
        raise ConfigError(
            f"--chat-template {override!r:.200} is neither a Jinja template nor a file that holds "
            "one. Check the path."
        )
    return sources


def is_jinja(source: str) -> bool:
    return "{{" in source or "{%" in source


def _read_entry(path: Path) -> dict[str, str]:
    entry = read_optional_json(path).get("chat_template") or {}
    if isinstance(entry, str):
        return {DEFAULT: entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        entry = {str(item.get("name")): item.get("template") for item in entry}
    if not isinstance(entry, dict) or not all(isinstance(text, str) for text in entry.values()):
        raise ModelError(
            f"In {path}, chat_template is {entry!r:.80}: make it a string or a list of named ones."
        )
    return entry
