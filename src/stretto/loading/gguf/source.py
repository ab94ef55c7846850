"""A GGUF model as a `ModelSource`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stretto.errors import ModelError
from stretto.loading.checkpoint import Checkpoint
from stretto.loading.folder import GenerationDefaults, checked_defaults
from stretto.loading.gguf import implied
from stretto.loading.gguf.checkpoint import GGUFCheckpoint
from stretto.loading.gguf.families import Family, find_family
from stretto.loading.gguf.file import GGUFFile, open_file
from stretto.loading.gguf.paired import PairedCheckpoint
from stretto.loading.gguf.projector import Projector
from stretto.loading.gguf.tensors import under
from stretto.loading.gguf.unfusing import unfuse
from stretto.models.settings import Settings

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GGUFSource:
    def __init__(self, path: Path, mmproj: Path | None = None) -> None:
        self._file = open_file(path)
        self._projector = Projector(mmproj) if mmproj else None

    def settings(self) -> Settings:
        text = self._text_settings()
        return self._projector.settings(self._file, text) if self._projector else text

    def image_settings(self) -> Settings | None:
        return self._projector.image_settings() if self._projector else None

    def checkpoint(self) -> Checkpoint:
        settings, family = self.settings(), self._family()
        file, places = (
            _without_unused(unfuse(self._file, settings, family.cuts), settings),
            family.places,
        )
        if self._projector is None:
            return GGUFCheckpoint(file, places, settings)
        text = GGUFCheckpoint(file, under(self._projector.kind.text_root, places), settings)
        return PairedCheckpoint(text, self._projector.checkpoint())

    def generation_defaults(self) -> GenerationDefaults:
        fields = {
            k: self._file.value(f"general.sampling.{key}") for k, key in _SAMPLING_KEYS.items()
        }
        ids = self._file.metadata.get("tokenizer.ggml.suppress_tokens")  # `value` would cut it
        fields["suppress_tokens"] = ids.tolist() if isinstance(ids, np.ndarray) else ids
        return checked_defaults(fields, self._file.path)

    def vocabulary(self) -> Mapping[str, Any]:
        return self._file.metadata

    def _text_settings(self) -> Settings:
        if not self._file.tensors:
            raise ModelError(
                f"{self._file.path} has no tensors, only metadata: name a file with weights."
            )
        family, prefix = self._family(), self._file.value("general.architecture")
        for key, harmless in family.refused.items():
            if (value := self._file.value(f"{prefix}.{key}")) not in (None, harmless):
                raise ModelError(
                    f"{self._file.path} sets {prefix}.{key} to {value!r:.40}, which is not "
                    "implemented: use another model."
                )
        names = {ours: f"{prefix}.{theirs}" for ours, theirs in family.keys.items()}
        values = {ours: self._file.value(theirs) for ours, theirs in names.items()}
        values |= {"architectures": [family.architecture], "from_gguf": True}
        settings = Settings(values, str(self._file.path), names)
        settings.number("rms_norm_eps")  # it has no default in GGUF
        if settings.count("num_hidden_layers") > len(self._file.tensors):
            raise settings.refuse("num_hidden_layers", "no more than the file has tensors for")
        layers = settings.count("num_hidden_layers") - int(settings.number("guessing_layers", 0))
        settings = settings.with_values(num_hidden_layers=layers)
        for rule in (implied.vocabulary, *family.rules):
            settings = settings.with_values(**rule(self._file, settings))
        return settings

    def _family(self) -> Family:
        return find_family(self._file.path, self._file.value("general.architecture"))


def _without_unused(file: GGUFFile, settings: Settings) -> GGUFFile:
    """Files carry the layers that guess ahead, and may carry keys for layers that share others'."""
    layers = settings.count("num_hidden_layers")
    guessing = int(settings.number("guessing_layers", 0))
    sharing = min(int(settings.number("num_kv_shared_layers", 0)), layers)
    unused = (
        *(f"blk.{layer}." for layer in range(layers, layers + guessing)),
        *(f"blk.{layer}.attn_{x}" for layer in range(layers - sharing, layers) for x in "kv"),
    )
    return replace(
        file, tensors={n: t for n, t in file.tensors.items() if not n.startswith(unused)}
    )
