"""Embeds and scores texts on an engine in this process."""

from typing import Any


def embed(*arguments: Any) -> Any:
    raise NotImplementedError


def score(*arguments: Any) -> Any:
    raise NotImplementedError
