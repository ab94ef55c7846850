"""Gets llama.cpp's float32 logits at every position of a prompt.

llama-perplexity will not do: it scores half of each context, and keeps 16 bits of each value.
"""

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.llama_cpp.programs import program
from benchmarks.processes import call


def prompt_logits(
    gguf: Path, token_ids: list[int], threads: int
) -> tuple[NDArray[np.float32], int]:
    """The logits, as [tokens, vocabulary], and the bytes of the file's tensors."""
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch) / "logits"
        call(program("dump_logits"), gguf, threads, dump, *token_ids)
        with dump.open("rb") as file:
            weight_bytes = int(np.fromfile(file, np.uint64, count=1)[0])
            return np.fromfile(file, np.float32).reshape(len(token_ids), -1), weight_bytes
