"""Sets Stretto's perplexity and token ids beside llama.cpp's, on the same GGUF files and prose.

Both read the same chunks, each from an empty cache, and are scored on each chunk's second half.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from benchmarks import results
from benchmarks.command import add_types, new_parser, positive, progress, run
from benchmarks.errors import BenchmarkError
from benchmarks.llama_cpp import perplexity as peer
from benchmarks.llama_cpp.convert import gguf_file
from benchmarks.models import MODELS, TITLES
from benchmarks.prose import prose_text
from benchmarks.table import markdown_table, verdict
from stretto import LLM, SamplingParams
from stretto.config import EngineConfig
from stretto.front.codec import Codec
from stretto.loading.hub import resolve_model

CHUNK_TOKENS = 512
_FIRST_SCORED = CHUNK_TOKENS // 2 + 1  # llama-perplexity's choice
_CHUNKS = {"smollm2": 24, "1b": 4}
_LIMIT = 0.005


@dataclass(frozen=True)
class Perplexity(results.Result):
    chunks: int
    ours: float
    theirs: float
    text_tokens: int
    differing_tokens: int  # of the whole text, and not only of the chunks

    def gap(self) -> float:
        return self.ours / self.theirs - 1


def stretto_perplexity(llm: LLM, token_ids: Sequence[int], chunks: int) -> float:
    """llama-perplexity would start each chunk with a BOS, but these models' tokenizer adds none."""
    if len(token_ids) < chunks * CHUNK_TOKENS:
        most = len(token_ids) // CHUNK_TOKENS
        raise BenchmarkError(f"The prose has only {most} chunks, so --chunks cannot be {chunks}.")
    logprobs = []
    for start in range(0, chunks * CHUNK_TOKENS, CHUNK_TOKENS):
        chunk = list(token_ids[start : start + CHUNK_TOKENS])
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [output] = llm.generate({"prompt_token_ids": chunk}, params)
        if output.prompt_logprobs is None:
            raise BenchmarkError(f"The request failed: {output.error}")
        scored = list(zip(chunk, output.prompt_logprobs, strict=True))[_FIRST_SCORED:]
        logprobs += [entries[token_id].logprob for token_id, entries in scored]
    return math.exp(-statistics.fmean(logprobs))


def stretto_token_ids(file: Path, text: str) -> list[int]:
    return Codec.load(resolve_model(str(file)), EngineConfig(str(file))).tokenizer.encode(text)


def perplexity_sections(scores: Sequence[Perplexity]) -> dict[str, str]:
    header = ("model", "type", "tokens scored", "Stretto", "llama.cpp", "difference")
    rows = [
        [
            *(TITLES[each.model], each.kind, f"{each.chunks * (CHUNK_TOKENS - _FIRST_SCORED):,}"),
            *(f"{each.ours:,.3f}", f"{each.theirs:,.3f}", f"{each.gap():+.2%}"),
            f"{each.differing_tokens:,} of {each.text_tokens:,}",
            verdict(abs(each.gap()) <= _LIMIT and not each.differing_tokens),
        ]
        for each in results.latest(scores)
    ]
    table = markdown_table((*header, "token ids that differ", "met"), rows)
    return {"Perplexity": f"The limit is {_LIMIT:.1%}, with the same token ids.\n\n{table}"}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    add_types(parser)
    parser.add_argument("--chunks", type=positive, help=f"of {CHUNK_TOKENS} (default: {_CHUNKS})")
    results.add_results_flag(parser)
    options = parser.parse_args()

    model, text, threads = MODELS[options.model](), prose_text(), options.threads
    chunks = options.chunks or _CHUNKS[options.model]
    files = {kind: gguf_file(model, kind) for kind in options.types}
    scores = []
    for kind, file in files.items():
        our_ids, their_ids = stretto_token_ids(file, text), peer.token_ids(file, text, threads)
        score = Perplexity.here(
            *(threads, options.model, kind),
            chunks=chunks,
            ours=stretto_perplexity(LLM(file, threads=threads), our_ids, chunks),
            theirs=peer.perplexity(file, text, chunks, CHUNK_TOKENS, threads),
            text_tokens=len(their_ids),
            differing_tokens=sum(a != b for a, b in zip_longest(our_ids, their_ids)),
        )
        progress(f"{kind}: {score.ours:.3f} beside {score.theirs:.3f}, {score.gap():+.2%}")
        results.append(options.json, score)
        scores.append(score)
    results.show(scores, perplexity_sections(scores))


if __name__ == "__main__":
    run(main)
