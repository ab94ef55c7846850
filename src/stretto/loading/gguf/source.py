"""A GGUF model as a `ModelSource`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stretto.errors import ModelError
from stretto.loading.checkpoint import Checkpoint
from stretto.loading.folder import GenerationDefaults
from stretto.loading.gguf.header import read_header
from stretto.models.settings import Settings


class GGUFSource:
    def __init__(self, path: Path) -> None:
        self._header = read_header(path)

    def settings(self) -> Settings:
        raise ModelError("GGUF weights are not supported yet.")

    def checkpoint(self) -> Checkpoint:
        raise ModelError("GGUF weights are not supported yet.")

    def generation_defaults(self) -> GenerationDefaults:
        return GenerationDefaults()

    def vocabulary(self) -> Mapping[str, Any]:
        return self._header.metadata
