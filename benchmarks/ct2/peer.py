"""Installs CTranslate2, converts a model for it, and has it answer batches of inputs."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.environments import environment_python
from benchmarks.models import Model
from benchmarks.processes import call

VERSION = "4.9.4"
_NEEDS = (f"ctranslate2=={VERSION}", "transformers==4.57.6", "sentencepiece", "protobuf")
_DRIVER = Path(__file__).with_name("driver.py")
# It chooses its matrix library by the CPU's maker, which is not always the faster choice.
LIBRARIES = {
    "no MKL": {"CT2_USE_MKL": "0"},
    "packed MKL": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"},
}


@dataclass(frozen=True)
class Setting:
    inter_threads: int
    intra_threads: int
    max_batch_size: int
    library: str  # a key of `LIBRARIES`

    def __str__(self) -> str:
        threads = f"inter {self.inter_threads}, intra {self.intra_threads}"
        return f"{threads}, batch {self.max_batch_size}, {self.library}"


def settings_to_try(threads: int, batch_size: int, libraries: Sequence[str]) -> dict[str, Setting]:
    """The settings that may be its best, by their descriptions.

    It sorts a batch by length before it splits it, so smaller parts waste less on padding.
    """
    layouts = [(1, threads, batch_size)]
    if batch_size > 1:
        layouts.append((threads, 1, math.ceil(batch_size / threads)))
        layouts.append((threads, 1, math.ceil(batch_size / threads / 2)))
    settings = [Setting(*layout, library) for layout in layouts for library in libraries]
    return {str(setting): setting for setting in settings}


def peer_python() -> Path:
    return environment_python(f"ctranslate2-{VERSION}", *_NEEDS)


def converted(model: Model, *flags: str) -> Path:
    """The model in float32. CTranslate2 quantises it on loading."""
    converter = ("-m", "ctranslate2.converters.transformers", "--model", model.folder)
    return cached(
        f"ctranslate2-{VERSION}/{model.folder.name}",
        lambda path: call(peer_python(), *converter, *flags, "--output_dir", path),
    )


def translate(
    model: Model,
    compute_type: str,
    setting: Setting,
    batches: Sequence[Sequence[Sequence[str]]],
    output_tokens: int,
) -> tuple[float, list[list[str]]]:
    """The seconds for all batches, and each input's greedy answer. Tokens are spelled out."""
    job = {
        "folder": str(converted(model)),
        "compute_type": compute_type,
        "batches": batches,
        "output_tokens": output_tokens,
        "environment": LIBRARIES[setting.library],
        **vars(setting),
    }
    with tempfile.TemporaryDirectory() as scratch:
        job_file, result_file = Path(scratch, "job.json"), Path(scratch, "result.json")
        job_file.write_text(json.dumps(job))
        call(peer_python(), _DRIVER, job_file, result_file)
        result = json.loads(result_file.read_text())
    return result["seconds"], result["answers"]
