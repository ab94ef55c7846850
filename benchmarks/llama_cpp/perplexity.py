"""Gets llama.cpp's perplexity and token ids for a text."""

import re
import tempfile
from pathlib import Path

from benchmarks.client import tokenize
from benchmarks.errors import BenchmarkError
from benchmarks.llama_cpp.build import binary_folder
from benchmarks.processes import call
from benchmarks.servers import peer_command, serve


def perplexity(file: Path, text: str, chunks: int, chunk_tokens: int, threads: int) -> float:
    """Over the second half of each of the text's first `chunks` chunks."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as prose:
        prose.write(text)
        prose.flush()
        log = call(
            *(binary_folder() / "llama-perplexity", "-m", file, "-f", prose.name, "-t", threads),
            *("-c", chunk_tokens, "-b", chunk_tokens, "--chunks", chunks, "-fa", "on"),
            *("--no-warmup", "--offline"),
        )
    if not (match := re.search(r"Final estimate: PPL = ([\d.]+)", log)):
        raise BenchmarkError(f"llama-perplexity gave no estimate for {file}:\n{log[-1000:]}")
    return float(match[1])


def token_ids(file: Path, text: str, threads: int) -> list[int]:
    with serve(peer_command(file, threads, "-c 4096 --no-warmup --no-repack")) as server:
        return tokenize(server.port, text)
