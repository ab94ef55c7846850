"""Writes the sound, images and arrays that `stretto run` makes to files."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from stretto.cli.terminal import note
from stretto.errors import ConfigError
from stretto.media.sound_encoders import MEDIA_TYPES, encode_sound
from stretto.outputs import OmniRequestOutput
from stretto.pipeline.graph import Graph
from stretto.pipeline.pieces import FINAL_TYPES, is_preview, merge, value_of

# The first of each kind is its default.
_SUFFIXES = {
    **{f".{format}": "audio" for format in ("wav", *MEDIA_TYPES)},
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp"), "image"),
    ".npy": "latents",
}


class Products:
    """A file's suffix says what it is for. An output that has none gets a name that is free."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = [file.expanduser() for file in files]
        self._places: dict[object, Path] = {}
        self._pieces: dict[object, list[OmniRequestOutput]] = defaultdict(list)
        for file in self._files:
            if file.suffix.lower() not in _SUFFIXES:
                raise ConfigError(f"--output {file} must end in one of {', '.join(_SUFFIXES)}.")
            if not file.parent.is_dir() or file.is_dir():
                raise ConfigError(f"--output {file} must name a file in a folder that exists.")

    def plan(self, graph: Graph) -> None:
        left = self._files.copy()
        for stage in graph.finals:
            kind = FINAL_TYPES[stage.node.gives[0]]
            if file := next((f for f in left if _SUFFIXES[f.suffix.lower()] == kind), None):
                self._places[stage.name] = left.pop(left.index(file))
        if left:
            kinds = " and ".join(dict.fromkeys(stage.node.gives[0] for stage in graph.finals))
            raise ConfigError(
                f"Nothing is left for --output {left[0]}: {graph.name} gives {kinds}."
            )

    def add(self, output: OmniRequestOutput) -> None:
        if not is_preview(output):
            self._pieces[output.stage_id].append(output)
        if output.finished:
            self._write(merge(self._pieces.pop(output.stage_id)))

    def _write(self, output: OmniRequestOutput) -> None:
        kind, given = output.final_output_type, self._places.get(output.stage_id)
        suffix = next(suffix for suffix in _SUFFIXES if _SUFFIXES[suffix] == kind)
        value = value_of(output, kind)
        items = value if kind == "image" else [] if value is None else [value]
        if not items:
            note(f"The stage {output.stage_id} made nothing to write.")
        for index, item in enumerate(items):
            file = given if given and not index else _free(given or Path(f"output{suffix}"))
            try:
                _save(kind, item, file)
            except OSError as error:
                raise ConfigError(f"{file} cannot be written ({error.strerror}).") from error
            note(f"Wrote {file}")


def _save(kind: str, item: Any, file: Path) -> None:
    if kind == "audio":
        format: Any = file.suffix.lower()[1:]
        file.write_bytes(encode_sound(item.samples, item.rate, format))
    elif kind == "image":
        item.save(file)
    else:
        with file.open("wb") as opened:
            np.save(opened, item)


def _free(file: Path) -> Path:
    names = (file.with_stem(f"{file.stem}-{n}") if n > 1 else file for n in count(1))
    return next(name for name in names if not name.exists())
