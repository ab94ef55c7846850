"""Times one workload against one running server."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from benchmarks.errors import BenchmarkError
from benchmarks.streams import complete, complete_all
from benchmarks.workloads import Request, Workload, make_requests, with_adapters

PROBE = Request("The capital of Italy is Rome. The capital of France is", 8)
_PROBE_ANSWER = "Paris"


@dataclass(frozen=True)
class Timing:
    seconds: float
    prompt_tokens: int
    cached_tokens: int | None  # not every side tells
    output_tokens: int
    # These two are known only where the answers are streamed.
    first_token_p50_s: float | None = None
    gap_p99_s: float | None = None


def check_probe(text: str) -> None:
    """Refuses a side whose answer to `PROBE` is nonsense."""
    if _PROBE_ANSWER not in text:
        raise BenchmarkError(f"{PROBE.prompt!r} went on with {text!r}, not {_PROBE_ANSWER!r}.")


def warm_up(port: int, *, check_text: bool, adapter: str | None = None) -> None:
    """Sends one short request. With `check_text`, a server that answers nonsense is an error."""
    text = complete(port, replace(PROBE, adapter=adapter)).text
    if check_text:
        check_probe(text)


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
