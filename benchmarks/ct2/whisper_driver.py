"""Runs in faster-whisper's environment: times the job in one JSON file, and writes another."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(job_file: Path, result_file: Path) -> None:
    job = json.loads(job_file.read_text())
    os.environ.update(job["environment"])
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(
        job["folder"],
        device="cpu",
        compute_type=job["compute_type"],
        num_workers=job["inter_threads"],
        cpu_threads=job["intra_threads"],
    )
    options = {"language": "en", "beam_size": 1, "best_of": 1, "without_timestamps": False}

    def transcribe(file: str) -> str:
        if (size := job["max_batch_size"]) > 1:
            segments, _ = BatchedInferencePipeline(model).transcribe(
                file, batch_size=size, **options
            )
        else:
            segments, _ = model.transcribe(file, condition_on_previous_text=False, **options)
        return "".join(segment.text for segment in segments)

    with ThreadPoolExecutor(job["inter_threads"]) as pool:
        list(pool.map(transcribe, [job["warm_up"]] * job["inter_threads"]))
        start = time.perf_counter()
        texts = list(pool.map(transcribe, job["files"]))
        seconds = time.perf_counter() - start
    result_file.write_text(json.dumps({"seconds": seconds, "texts": texts}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
