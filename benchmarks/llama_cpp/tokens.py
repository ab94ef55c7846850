"""Gets llama.cpp's token ids for texts, and what it takes each token of a GGUF file for."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.llama_cpp.programs import program
from benchmarks.processes import call


@dataclass(frozen=True)
class Tokens:
    ids: list[list[int]]  # of each text as a raw prompt
    pieces: list[bytes]  # of each token
    end_token_ids: frozenset[int]
    special_token_ids: frozenset[int]


def tokenize(gguf: Path, texts: Sequence[str]) -> Tokens:
    with tempfile.TemporaryDirectory() as scratch:
        source, dump = Path(scratch) / "texts", Path(scratch) / "tokens"
        source.write_bytes(b"".join(b"%d %b" % (len(t), t) for t in map(str.encode, texts)))
        call(program("dump_tokens"), gguf, source, dump)
        lines = dump.read_text().splitlines()
    tokens = [line.split(" ") for line in lines[len(texts) :]]
    return Tokens(
        ids=[list(map(int, line.split())) for line in lines[: len(texts)]],
        pieces=[bytes.fromhex(piece) for _, _, piece in tokens],
        end_token_ids=frozenset(i for i, token in enumerate(tokens) if token[0] == "1"),
        special_token_ids=frozenset(i for i, token in enumerate(tokens) if token[1] == "1"),
    )
