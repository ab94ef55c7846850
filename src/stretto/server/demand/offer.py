"""Examines a model on disk: whether it can be served, what for, and how much memory it needs."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from stretto.config import EngineConfig, Quantization
from stretto.errors import ModelError
from stretto.extras import require_extra
from stretto.front.tasks import Use
from stretto.loading import diffusers
from stretto.loading.gguf.file import open_file
from stretto.loading.gguf.names import part_names
from stretto.loading.outline import read_outline
from stretto.loading.shards import Entry, read_entries, read_header
from stretto.loading.source import ModelSource, open_source
from stretto.loading.stored import StoredModel
from stretto.loading.voice import read_settings
from stretto.media.images.registry import find_family
from stretto.server.served.abilities import Abilities
from stretto.startup import Wanted
from stretto.text.source import open_text
from stretto.text.templates import DEFAULT

# With their scales, and the head that `q4` keeps at six bits.
_BITS_A_WEIGHT: dict[Quantization, float] = {"q8": 8.5, "q4": 5.0}
_VOICE_COPIES = 3  # ONNX Runtime holds the graph, and its own rearranged weights
_KINDS: dict[Use, str] = {
    "generate": "text",
    "transcribe": "transcription",
    "embed": "embedding",
    "score": "reranker",
    "speak": "voice",
    "diffuse": "image",
}


@dataclass(frozen=True)
class Offer:
    """A model that is whole on disk, and of a kind that Stretto runs."""

    stored: StoredModel
    abilities: Abilities
    file_bytes: int
    memory_bytes: int  # as it is stored
    weights: int | None = None  # how many, if they can be quantised
    projector: Path | None = None
    parent: None = None

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def uses(self) -> tuple[Use, ...]:
        return tuple(task for task in self.abilities.tasks if task != "chat")

    @property
    def kind(self) -> str:
        """For people to read."""
        if "image" in self.abilities.inputs:
            return "vision"
        return "chat" if "chat" in self.abilities.tasks else _KINDS[self.uses[0]]

    def wanted(self, shared: EngineConfig) -> Wanted:
        """It is named by its path, so that loading it cannot lead to a download."""
        config = shared.for_another(str(self.stored.path))
        quantize = shared.quantize if self.weights else None
        return Wanted(replace(config, quantize=quantize, mmproj=_text(self.projector)))

    def needed_bytes(self, quantize: Quantization | None) -> int:
        if quantize and self.weights:
            return min(self.memory_bytes, int(self.weights * _BITS_A_WEIGHT[quantize] / 8))
        return self.memory_bytes


def examine(stored: StoredModel) -> Offer:
    """Reads only settings and headers. Raises a `ModelError` that says why it cannot be served."""
    if stored.kind == "voice":
        return _voice(stored)
    if stored.kind == "diffusion":
        return _diffusion(stored)
    for projector in stored.projectors:
        with contextlib.suppress(ModelError):  # the model still reads text
            return _tokens(stored, projector)
    return _tokens(stored, None)


def _tokens(stored: StoredModel, projector: Path | None) -> Offer:
    path = stored.path
    source = open_source(path, _text(projector))
    outline = read_outline(path, source)
    if path.is_dir():
        if not (path / "tokenizer.json").is_file():
            raise ModelError(f"{path} has no tokenizer.json: download or copy the model again.")
        entries = read_entries(path).values()
        nbytes, weights = _size({entry.path for entry in entries}), _count(entries)
    else:
        files = [*map(path.with_name, part_names(path.name)), *filter(None, [projector])]
        nbytes, weights = _size(files), _count_gguf(path, projector)
    sees = outline.takes_images and _has_vision(source)
    abilities = Abilities.of_tokens(outline.tasks, _has_template(path, source), sees)
    return Offer(
        stored, abilities, nbytes, nbytes, weights if outline.takes_quantize else None, projector
    )


def _voice(stored: StoredModel) -> Offer:
    require_extra("speech", stored.name)
    read_settings(stored.path)
    nbytes = _size([stored.path])
    return Offer(stored, Abilities.of(("speak",), ["text"]), nbytes, _VOICE_COPIES * nbytes)


def _diffusion(stored: StoredModel) -> Offer:
    name, root = stored.name, stored.path
    require_extra("diffusion", name)
    diffusers.require_whole(name, root)
    _, components = diffusers.read_index(name, root)
    files: list[Path] = []
    for component in (each for each in components if each.has_weights):
        folder = component.folder(root)
        files += diffusers.find_weights(name, component, diffusers.files_in(folder)).paths(folder)
    weights = sum(_count(read_header(file).values()) for file in files)
    reads = any("Tokenizer" in component.class_name for component in components)
    abilities = Abilities.of(("diffuse",), ["text"] if reads else [])
    return Offer(stored, abilities, _size(files), 4 * weights)  # it runs in float32


def _has_template(path: Path, source: ModelSource) -> bool:
    with contextlib.suppress(ModelError):
        return DEFAULT in open_text(path, source.vocabulary()).templates()
    return False


def _has_vision(source: ModelSource) -> bool:
    with contextlib.suppress(ModelError):
        find_family(source)
        return True
    return False


def _count(entries: Iterable[Entry]) -> int:
    return sum(math.prod(entry.shape) for entry in entries)


def _count_gguf(path: Path, projector: Path | None) -> int:
    files = [open_file(path), *([open_file(projector, "mmproj")] if projector else [])]
    return sum(math.prod(tensor.shape) for file in files for tensor in file.tensors.values())


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _text(path: Path | None) -> str | None:
    return None if path is None else str(path)
