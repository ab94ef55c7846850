"""Gets llama.cpp's float32 logits at every position of a prompt.

llama-perplexity will not do: it scores half of each context, and keeps 16 bits of each value.
"""

import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.cache import cached
from benchmarks.llama_cpp.build import VERSION, binary_folder, source_folder
from benchmarks.processes import call

_SOURCE = Path(__file__).with_name("dump_logits.cpp")


def prompt_logits(
    gguf: Path, token_ids: list[int], threads: int
) -> tuple[NDArray[np.float32], int]:
    """The logits, as [tokens, vocabulary], and the bytes of the file's tensors."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch) / "logits"
        call(_dumper(), gguf, threads, dump, *token_ids)
        with dump.open("rb") as file:
            weight_bytes = int(np.fromfile(file, np.uint64, count=1)[0])
            return np.fromfile(file, np.float32).reshape(len(token_ids), -1), weight_bytes


def _dumper() -> Path:
    source, libraries = source_folder(), binary_folder()
    compiler = (os.environ.get("CXX", "c++"), "-std=c++17", "-O1")
    includes = (f"-I{source / 'include'}", f"-I{source / 'ggml' / 'include'}")
    links = (f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama")
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]
    return cached(
        f"dump_logits-{VERSION}-{digest}",
        lambda path: call(*compiler, *includes, _SOURCE, *links, "-o", path),
    )
