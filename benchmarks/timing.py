"""Times one workload against one running server."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import psutil

from benchmarks.errors import BenchmarkError
from benchmarks.processes import Program
from benchmarks.streams import complete, complete_all
from benchmarks.workloads import Request, Workload, make_requests, with_adapters

PROBE = Request("The capital of Italy is Rome. The capital of France is", 8)
_PROBE_ANSWER = "Paris"
_NOISE_CORES = 0.1


@dataclass(frozen=True)
class Timing:
    seconds: float
    prompt_tokens: int
    cached_tokens: int | None  # not every side tells
    output_tokens: int
    # These two are known only where the answers are streamed.
    first_token_p50_s: float | None = None
    gap_p99_s: float | None = None
    spare_cores: float | None = None  # how many more than the side's threads others left free

    def is_disturbed(self) -> bool:
        return self.spare_cores is not None and self.spare_cores < -_NOISE_CORES


def check_probe(text: str) -> None:
    """Refuses a side whose answer to `PROBE` is nonsense."""
    if _PROBE_ANSWER not in text:
        raise BenchmarkError(f"{PROBE.prompt!r} went on with {text!r}, not {_PROBE_ANSWER!r}.")


def warm_up(port: int, *, check_text: bool, adapter: str | None = None) -> None:
    """Sends one short request. With `check_text`, a server that answers nonsense is an error."""
    text = complete(port, replace(PROBE, adapter=adapter)).text
    if check_text:
        check_probe(text)


def watch_cores(program: Program, threads: int, measure: Callable[[], Timing]) -> Timing:
    """Notes what other programs took meanwhile.

    llama.cpp's threads spin for each other, so a busy machine slows it far more than the rest,
    and the ratio would flatter Stretto.
    """

    def others_cpu_s() -> float:
        machine = psutil.cpu_times()
        return machine.user + machine.nice + machine.system - program.cpu_s() - time.process_time()

    before_s = others_cpu_s()
    timing = measure()
    taken_cores = (others_cpu_s() - before_s) / timing.seconds
    return replace(timing, spare_cores=psutil.cpu_count() - threads - taken_cores)


def time_workload(port: int, workload: Workload, seed: int, adapters: Sequence[str] = ()) -> Timing:
    requests = with_adapters(make_requests(workload, seed), adapters)
    completions = complete_all(port, requests, workload.clients)
    start_s = min(each.sent_s for each in completions)
    gaps_s = sorted(b - a for each in completions for a, b in pairwise(each.arrivals_s)) or [0.0]
    return Timing(
        seconds=max(each.ended_s for each in completions) - start_s,
        prompt_tokens=sum(each.prompt_tokens for each in completions),
        cached_tokens=sum(each.cached_tokens for each in completions),
        output_tokens=sum(request.output_tokens for request in requests),
        first_token_p50_s=statistics.median(
            each.arrivals_s[0] - each.sent_s for each in completions
        ),
        gap_p99_s=gaps_s[int(0.99 * len(gaps_s))],
    )
