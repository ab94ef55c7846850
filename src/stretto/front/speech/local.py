"""Transcribes on an engine in this process."""

from typing import Any


def transcribe(*arguments: Any, **options: Any) -> Any:
    raise NotImplementedError
