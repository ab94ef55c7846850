"""Prints what Stretto's server costs a machine: its start, memory, idling and sharing of cores."""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.client import chat
from benchmarks.command import new_parser, positive, progress, run
from benchmarks.hardware import describe_machine
from benchmarks.models import smollm2
from benchmarks.processes import Program, running
from benchmarks.servers import serve, stretto_command
from benchmarks.table import ABSENT, markdown_table, verdict
from benchmarks.timing import time_workload
from benchmarks.workloads import WORKLOADS

_FIRST_ANSWER_LIMIT_S = 3
_MEMORY_LIMIT_MB = 500
_IDLE_LIMIT_PERCENT = 1  # of a core: the kernel counts in ticks, so a lone timer can show
_SETTLE_S = 1  # for spinning threads to fall asleep


@dataclass(frozen=True)
class Footprint:
    first_answer_s: float
    memory_mb: float
    idle_cpu_percent: float
    solo_s: float
    solo_beside_busy_s: float


def measure(command: Sequence[str], idle_s: float) -> Footprint:
    """Follows one server from its start."""
    start = time.perf_counter()
    with serve(command) as server:
        chat(server.port, "Hello!", max_tokens=8)
        first_answer_s = time.perf_counter() - start

        chat(server.port, "Tell me a story about a lighthouse keeper.", max_tokens=128)
        memory_mb = _memory_bytes(server.program) / 1e6

        time.sleep(_SETTLE_S)
        before_s = server.program.cpu_s()
        time.sleep(idle_s)
        idle_cpu_percent = 100 * (server.program.cpu_s() - before_s) / idle_s

        solo_s = time_workload(server.port, WORKLOADS["solo"], seed=0).seconds
        with running(sys.executable, "-c", "while True: pass"):
            beside_busy_s = time_workload(server.port, WORKLOADS["solo"], seed=1).seconds
    return Footprint(first_answer_s, memory_mb, idle_cpu_percent, solo_s, beside_busy_s)


def footprint_table(rounds: Sequence[Footprint]) -> str:
    def row(label: str, values: list[float], limit: int | None = None) -> list[str]:
        median = statistics.median(values)
        if limit is None:
            return [label, f"{median:.2f}", ABSENT, ABSENT]
        return [label, f"{median:.2f}", str(limit), verdict(median < limit)]

    slowdowns = [each.solo_beside_busy_s / each.solo_s for each in rounds]
    rows = [
        row("first answer, s", [each.first_answer_s for each in rounds], _FIRST_ANSWER_LIMIT_S),
        row("PSS after a chat, MB", [each.memory_mb for each in rounds], _MEMORY_LIMIT_MB),
        row("idle, % of a core", [each.idle_cpu_percent for each in rounds], _IDLE_LIMIT_PERCENT),
        row("`solo`, s", [each.solo_s for each in rounds]),
        row("`solo` beside a busy process, s", [each.solo_beside_busy_s for each in rounds]),
        row("slowdown, times", slowdowns),
    ]
    return markdown_table(("measure", "median", "limit", "met"), rows)


def _memory_bytes(program: Program) -> int:
    """The proportional set size of all its processes. Only Linux has it; elsewhere, the unique."""
    usages = [process.memory_full_info() for process in program.family()]
    return sum(getattr(usage, "pss", usage.uss) for usage in usages)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--idle-seconds", type=positive, default=5)
    options = parser.parse_args()

    model = smollm2()
    command = [*stretto_command(model.source, options.threads), "--quantize=q8"]
    rounds = []
    for index in range(options.rounds):
        progress(f"Round {index + 1}/{options.rounds}")
        rounds.append(measure(command, options.idle_seconds))
    print(f"{model.title} at q8, {options.threads} threads, on {describe_machine()}.\n")
    print(footprint_table(rounds))


if __name__ == "__main__":
    run(main)
