"""Prints what each precision loses, as mean KL from transformers in float32 on real prose.

Every side reads the same tokens as one prompt, and is scored at every position.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from benchmarks.command import PEER, STRETTO, new_parser, positive, progress, run
from benchmarks.divergence import mean_kl
from benchmarks.hardware import describe_machine
from benchmarks.llama_cpp import logits as peer
from benchmarks.llama_cpp.convert import gguf_file
from benchmarks.models import Model, smollm2
from benchmarks.prose import prose_token_ids
from benchmarks.table import cell, markdown_table, verdict
from stretto.config import EngineConfig, Quantization

STORED = "as stored"
_GGUF_TYPES = {"q8": "Q8_0", "q4": "Q4_0"}  # the peer of each value of `--quantize`
_PRECISIONS = {STRETTO: (STORED, *_GGUF_TYPES), PEER: tuple(_GGUF_TYPES)}
_STORED_KL_LIMIT = 0.001
_PEER_KL_MARGIN = 1.1  # quantised, Stretto may lose a tenth more than the peer, at no more bytes

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Score:
    kl: float
    weight_bytes: int


def reference_logits(model: Model, token_ids: list[int]) -> Logits:
    import torch
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    with torch.inference_mode():
        return np.asarray(oracle(torch.tensor([token_ids])).logits[0])


def side_logits(
    side: str, model: Model, precision: str, token_ids: list[int], threads: int
) -> tuple[Logits, int]:
    """One side's logits, and the bytes of its weights."""
    if side == PEER:
        return peer.prompt_logits(gguf_file(model, _GGUF_TYPES[precision]), token_ids, threads)
    from benchmarks import unscheduled

    quantize = None if precision == STORED else cast(Quantization, precision)
    config = EngineConfig(str(model.folder), quantize=quantize, threads=threads)
    return unscheduled.prompt_logits(config, token_ids)


def score_table(scores: Mapping[tuple[str, str], Score]) -> str:
    """`scores` is keyed by side and precision."""
    header = ("weights", "Stretto KL", "llama.cpp KL", "limit", "Stretto bytes", "llama.cpp bytes")
    rows = [
        _row(precision, scores.get((STRETTO, precision)), scores.get((PEER, precision)))
        for precision in _PRECISIONS[STRETTO]
    ]
    return markdown_table((*header, "met"), rows)


def _row(precision: str, ours: Score | None, theirs: Score | None) -> list[str]:
    limit = met = None
    if precision == STORED:
        limit = _STORED_KL_LIMIT
        met = ours.kl < limit if ours else None
    elif theirs:
        limit = theirs.kl * _PEER_KL_MARGIN
        met = (ours.kl <= limit and ours.weight_bytes <= theirs.weight_bytes) if ours else None
    return [
        precision,
        *(cell(score.kl if score else None, ".6f") for score in (ours, theirs)),
        cell(limit, ".6f"),
        *(cell(score.weight_bytes if score else None, ",") for score in (ours, theirs)),
        verdict(met),
    ]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--tokens", type=positive, default=2000)
    parser.add_argument("--only", choices=_PRECISIONS, help="score one side, for tuning")
    options = parser.parse_args()

    model = smollm2()
    token_ids = prose_token_ids(model.folder, options.tokens)
    progress("Running transformers in float32")
    reference = reference_logits(model, token_ids)
    scores = {}
    for side in [options.only] if options.only else _PRECISIONS:
        for precision in _PRECISIONS[side]:
            logits, weight_bytes = side_logits(side, model, precision, token_ids, options.threads)
            scores[side, precision] = score = Score(mean_kl(reference, logits), weight_bytes)
            progress(f"{side} {precision}: KL {score.kl:.6f}")
    print(f"{model.title}, {len(token_ids):,} tokens of prose, on {describe_machine()}.\n")
    print(score_table(scores))


if __name__ == "__main__":
    run(main)
