"""Runs in OpenVINO GenAI's environment: loads one file, then times each job on its input.

A job and its result are a line of JSON each. Between jobs it waits on the pipe, and uses no CPU.
"""

import json
import os
import sys
import time
from typing import Any


def load(file: str, options: dict[str, Any]) -> Any:
    from openvino_genai import ContinuousBatchingPipeline, SchedulerConfig

    scheduler = SchedulerConfig()
    for name, value in options["scheduler"].items():
        setattr(scheduler, name, value)
    return ContinuousBatchingPipeline(file, scheduler, "CPU", options["properties"])


def run_job(pipeline: Any, requests: list[dict[str, Any]], clients: int) -> dict[str, Any]:
    """Keeps `clients` requests open, as that many clients of a server would."""
    from openvino_genai import GenerationConfig, GenerationStatus

    tokenizer = pipeline.get_tokenizer()
    waiting = list(enumerate(requests))
    running, answers = {}, {}
    prompt_tokens = 0
    start = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < clients:
            index, request = waiting.pop(0)
            token_ids = tokenizer.encode(request["prompt"]).input_ids
            prompt_tokens += token_ids.size
            config = GenerationConfig(
                max_new_tokens=request["output_tokens"], do_sample=False, ignore_eos=True
            )
            running[index] = pipeline.add_request(index, token_ids, config)
        pipeline.step()
        for index, handle in list(running.items()):
            if handle.get_status() != GenerationStatus.RUNNING:
                answers[index] = running.pop(index).read_all()[0].generated_ids
    seconds = time.perf_counter() - start
    in_order = [answers[index] for index in range(len(requests))]
    return {
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": [len(answer) for answer in in_order],
        "texts": [tokenizer.decode(answer) for answer in in_order],
    }


def main(file: str, options: str) -> None:
    # The library prints to stdout, so results keep the pipe and all else goes to stderr.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        pipeline = load(file, json.loads(options))
        for line in sys.stdin:
            print(json.dumps(run_job(pipeline, **json.loads(line))), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
