"""The files that the manual's examples expect their reader to have."""

import json
import re
from pathlib import Path

from benchmarks import models
from benchmarks.llama_cpp.convert import gguf_file, projector_file
from benchmarks.speech import RATE, book
from tests.docs.manual import ROOT
from tests.support.speech import encoded


def _photograph(path: Path) -> None:
    import skimage.data
    from PIL import Image

    Image.fromarray(skimage.data.chelsea()).save(path)


def _adapters(path: Path) -> None:
    from benchmarks.random_adapter import write_random_adapter

    config = json.loads((models.smollm2().folder / "config.json").read_text())
    path.mkdir()
    for seed, name in enumerate(["legal", "sql"]):
        write_random_adapter(path / name, config, rank=4, seed=seed)


_MAKERS = {
    "examples": lambda path: path.symlink_to(ROOT / "examples"),
    "models": Path.mkdir,
    "adapters": _adapters,
    "photo.jpg": _photograph,
    "talk.mp3": lambda path: path.write_bytes(encoded(book()[0].samples, RATE, "MP3")),
    "question.wav": lambda path: path.write_bytes(book()[1].wav()),
    # These build llama.cpp, so only slow tests may need them.
    "SmolLM2-135M-Instruct-Q8_0.gguf": lambda path: path.symlink_to(
        gguf_file(models.smollm2(), "Q8_0")
    ),
    "SmolVLM-256M-Instruct-Q8_0.gguf": lambda path: path.symlink_to(
        gguf_file(models.smolvlm(), "Q8_0")
    ),
    "mmproj-SmolVLM-256M-Instruct-Q8_0.gguf": lambda path: path.symlink_to(
        projector_file(models.smolvlm(), "Q8_0")
    ),
}


def provide(folder: Path, example: str) -> None:
    """Makes those that the example names."""
    for name, make in _MAKERS.items():
        if re.search(rf"(?<![\w/-]){re.escape(name)}\b", example) and not (folder / name).exists():
            make(folder / name)
