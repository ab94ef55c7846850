"""Runs in CTranslate2's environment: times the job in one JSON file, and writes another."""

import json
import os
import sys
import time
from pathlib import Path

_WARM_UP_TOKENS = 4


def main(job_file: Path, result_file: Path) -> None:
    job = json.loads(job_file.read_text())
    os.environ.update(job["environment"])
    # Only its converters use these. They are slow to import, and torch brings a second OpenMP.
    sys.modules.update(torch=None, transformers=None)
    import ctranslate2

    translator = ctranslate2.Translator(
        job["folder"],
        compute_type=job["compute_type"],
        inter_threads=job["inter_threads"],
        intra_threads=job["intra_threads"],
    )

    def answer(batch: list[list[str]], tokens: int) -> list[list[str]]:
        results = translator.translate_batch(
            batch,
            max_batch_size=job["max_batch_size"],
            beam_size=1,
            min_decoding_length=tokens,
            max_decoding_length=tokens,
        )
        return [result.hypotheses[0] for result in results]

    answer(job["batches"][0], _WARM_UP_TOKENS)
    start = time.perf_counter()
    answers = [each for batch in job["batches"] for each in answer(batch, job["output_tokens"])]
    seconds = time.perf_counter() - start
    result_file.write_text(json.dumps({"seconds": seconds, "answers": answers}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
