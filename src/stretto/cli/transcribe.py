"""`stretto run --audio`."""

from pathlib import Path

from stretto.config import EngineConfig


def transcribe_file(
    config: EngineConfig, audio: Path, prompt: str | None, language: str | None
) -> None:
    raise NotImplementedError
