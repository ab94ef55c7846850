"""Times the serving workloads on Stretto and on llama.cpp, through HTTP, and prints the ratios."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from benchmarks.command import PEER, STRETTO, new_parser, positive, progress, run
from benchmarks.hardware import describe_machine
from benchmarks.llama_cpp.build import VERSION
from benchmarks.llama_cpp.convert import GGUF_TYPES
from benchmarks.models import MODELS, Model
from benchmarks.rounds import Run, take_turns
from benchmarks.servers import PEER_SETTINGS, peer_command, serve, stretto_command
from benchmarks.table import ABSENT, cell, markdown_table, verdict
from benchmarks.timing import Timing, time_workload, warm_up
from benchmarks.workloads import WORKLOADS, Workload

_SETTINGS: dict[str, tuple[str, ...]] = {STRETTO: ("",), PEER: PEER_SETTINGS}


@dataclass(frozen=True)
class Comparison:
    """All the runs of one workload at one precision."""

    quantize: str
    workload: Workload
    runs: list[Run]

    def median_s(self, side: str) -> float | None:
        seconds = [each.timing.seconds for each in self.runs if each.side == side]
        return statistics.median(seconds) if seconds else None

    def ratio(self) -> float | None:
        """How many times as fast as the peer Stretto is."""
        ours, theirs = self.median_s(STRETTO), self.median_s(PEER)
        return None if ours is None or theirs is None else theirs / ours


def compare(model: Model, workload: Workload, options: argparse.Namespace) -> Iterator[Comparison]:
    """Times one workload at each precision."""

    def measure(quantize: str, side: str, setting: str, seed: int) -> Timing:
        if side == STRETTO:
            command = stretto_command(model, quantize, options.threads)
        else:
            command = peer_command(model, quantize, options.threads, setting)
        # A server for each timing: it is alone on the cores, and holds nothing from another run.
        with serve(command) as server:
            warm_up(server.port, check_text=model.trained)
            timing = time_workload(server.port, workload, seed)
        label = f"{workload.name} {quantize} round {seed - options.seed + 1}/{options.rounds}"
        progress(f"{label:<21}{timing.seconds:7.2f} s  {side} {setting}".rstrip())
        return timing

    settings = {side: each for side, each in _SETTINGS.items() if options.only in (None, side)}
    seeds = range(options.seed, options.seed + options.rounds)
    for quantize in options.quantize:
        runs = take_turns(settings, seeds, partial(measure, quantize))
        yield Comparison(quantize, workload, runs)
        # The settings differ in their KV cache, not in their weights, so the winner is kept.
        settings = {each.side: (each.setting,) for each in runs}


def comparison_table(comparisons: Sequence[Comparison]) -> str:
    header = ("workload", "weights", "Stretto, s", "llama.cpp, s", "ratio", "target", "met")
    return markdown_table((*header, "llama.cpp's setting"), [_row(each) for each in comparisons])


def _row(comparison: Comparison) -> list[str]:
    ratio, target = comparison.ratio(), comparison.workload.target_ratio
    return [
        comparison.workload.name,
        comparison.quantize,
        cell(comparison.median_s(STRETTO), ".2f"),
        cell(comparison.median_s(PEER), ".2f"),
        cell(ratio, ".2f"),
        cell(target, ".1f"),
        verdict(None if ratio is None else ratio >= target),
        next((f"`{each.setting}`" for each in comparison.runs if each.side == PEER), ABSENT),
    ]


def _parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--quantize", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--only", choices=_SETTINGS, help="time one side, for tuning")
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def main() -> None:
    options = _parse_options()
    model = MODELS[options.model]()
    comparisons = [
        each for name in options.workloads for each in compare(model, WORKLOADS[name], options)
    ]
    machine = describe_machine()
    print(f"{model.title}, {options.threads} threads, on {machine}.")
    print(f"Median of {options.rounds}; llama.cpp from llama-cpp-python {VERSION}.\n")
    print(comparison_table(comparisons))
    if options.json:
        record = {
            "model": model.title,
            "threads": options.threads,
            "machine": machine,
            "llama_cpp_python": VERSION,
            "comparisons": [asdict(each) | {"ratio": each.ratio()} for each in comparisons],
        }
        options.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    run(main)
