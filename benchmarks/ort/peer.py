"""Installs ONNX Runtime, and has it embed texts in a process that has no network."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cache import cached
from benchmarks.environments import environment_python
from benchmarks.processes import call, without_network

VERSION = "1.31.1"
GRAPHS = ("published", "fused")
_MODEL = "Xenova/all-MiniLM-L6-v2"
_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
_BATCH_SIZES = (1, 4, 16)
_DRIVER = Path(__file__).with_name("driver.py")


class Embedded(NamedTuple):
    seconds: float
    tokens: int
    vectors: np.ndarray


@dataclass(frozen=True)
class Setting:
    graph: str  # one of `GRAPHS`
    callers: int  # threads that each run their own batches
    intra_threads: int
    batch_size: int  # of texts that are neighbours by length

    def __str__(self) -> str:
        return (
            f"{self.graph}, {self.callers} x {self.intra_threads} threads, batch {self.batch_size}"
        )


def settings_to_try(threads: int, texts_at_once: int) -> dict[str, Setting]:
    """The settings that may be its best, by their descriptions."""
    layouts = [(1, threads, 1), (1, 1, 1)]
    if texts_at_once > 1:
        # One batch of all the texts is mostly padding, and several times as slow.
        sizes = [size for size in _BATCH_SIZES if size < texts_at_once]
        layouts = [(n, threads // n, size) for n in {1, threads} for size in sizes]
    settings = [Setting(graph, *layout) for graph in GRAPHS for layout in layouts]
    return {str(setting): setting for setting in settings}


def embed(
    precision: str, setting: Setting, calls: Sequence[Sequence[str]], most_tokens: int
) -> Embedded:
    """Tokenising, sorting, padding and pooling are all on the clock."""
    job = {
        "file": str(_graph(setting.graph, precision)),
        "tokenizer": _download("tokenizer.json"),
        "most_tokens": most_tokens,
        "calls": calls,
        **vars(setting),
    }
    with tempfile.TemporaryDirectory() as scratch:
        job_file, result_file = Path(scratch, "job.json"), Path(scratch, "result.json")
        job_file.write_text(json.dumps(job))
        _drive("time", job_file, result_file)
        result = json.loads(result_file.read_text())
    return Embedded(result["seconds"], result["tokens"], np.array(result["vectors"]))


def _drive(*arguments: object) -> None:
    needs = (f"onnxruntime=={VERSION}", "onnx", "sympy", "tokenizers<1")
    python = environment_python(f"onnxruntime-{VERSION}", *needs, torch=False)
    call(*without_network(), python, _DRIVER, *arguments)


def _download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(_MODEL, name)


def _graph(graph: str, precision: str) -> Path:
    if graph == "published":
        return Path(_download(_FILES[precision]))
    return cached(
        f"onnxruntime-{VERSION}/minilm-fused-{precision}.onnx",
        lambda path: _drive("fuse", _download(_FILES["float32"]), path, precision),
    )
