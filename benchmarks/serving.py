"""Times the serving workloads on Stretto and its peers, on the same GGUF files."""

import argparse
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from benchmarks import results
from benchmarks.bandwidth import Bandwidth, read_gb_s, token_bytes
from benchmarks.command import (
    OPENVINO,
    PEER,
    STRETTO,
    add_types,
    new_parser,
    positive,
    progress,
    run,
)
from benchmarks.comparison import Comparison, comparison_sections
from benchmarks.hardware import AVX2, NATIVE, describe_machine
from benchmarks.llama_cpp.convert import gguf_file
from benchmarks.models import MODELS
from benchmarks.openvino import peer as openvino
from benchmarks.rounds import Run, take_turns
from benchmarks.sides import LlamaCpp, OpenVino, Side, Stretto, Trial
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS, Workload

_SIDES = (PEER, STRETTO, OPENVINO)  # in their order of turns, with Stretto next to both peers
_BOUND_BY_BANDWIDTH = "solo"


def compare(trial: Trial, kind: str, options: argparse.Namespace) -> Iterator[Comparison]:
    """Times each workload on one file."""
    with ExitStack() as lifetime:
        sides: dict[str, Side] = {PEER: LlamaCpp(trial), STRETTO: Stretto(trial)}
        if kind in openvino.TYPES and trial.isa == NATIVE:
            sides[OPENVINO] = OpenVino(trial, lifetime)
        sides = {name: side for name, side in sides.items() if name in options.sides}
        builds = {name: side.describe() for name, side in sides.items()}
        for workload in options.workloads if sides else ():
            runs, bandwidth = _take_rounds(trial, sides, WORKLOADS[workload], kind, options)
            yield Comparison.here(
                *(trial.threads, options.model, kind),
                workload=workload,
                isa=trial.isa,
                builds=builds,
                runs=runs,
                bandwidth=bandwidth,
            )


def settings_to_try(name: str, settings: Sequence[str], earlier: Sequence[Comparison]) -> list[str]:
    """All of a side's settings, unless one of them won an `earlier` comparison undisturbed."""
    firsts = (next((run for run in each.runs if run.side == name), None) for each in earlier)
    winners = [
        run.setting
        for run in firsts
        if run and run.setting in settings and not run.timing.is_disturbed()
    ]
    return winners[-1:] or list(settings)


def _take_rounds(
    trial: Trial,
    sides: Mapping[str, Side],
    workload: Workload,
    kind: str,
    options: argparse.Namespace,
) -> tuple[list[Run], Bandwidth | None]:
    rates_gb_s = []

    def measure(name: str, setting: str, seed: int) -> Timing:
        timing = sides[name].time(workload, setting, seed)
        label = f"{workload.name} {kind} round {seed - options.seed + 1}/{options.rounds}"
        progress(f"{label:<25}{timing.seconds:7.2f} s  {name} {setting}".rstrip())
        if timing.is_disturbed():
            progress(f"  Disturbed: other programs took {-timing.spare_cores:.2f} of its cores.")
        if name == STRETTO and workload.name == _BOUND_BY_BANDWIDTH:
            rates_gb_s.append(read_gb_s(trial.threads))  # at once, since it drifts
        return timing

    # A side's settings are tried once for each model and workload, whatever the file's type.
    alike = (describe_machine(), trial.threads, options.model, workload.name)
    earlier = [
        each
        for each in results.read([options.json], Comparison)
        if (each.machine, each.threads, each.model, each.workload) == alike
    ]
    settings = {name: settings_to_try(name, side.settings, earlier) for name, side in sides.items()}
    runs = take_turns(settings, range(options.seed, options.seed + options.rounds), measure)
    if not rates_gb_s:
        return runs, None
    return runs, Bandwidth(token_bytes(trial.file), statistics.median(rates_gb_s))


def _parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    add_types(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=_SIDES,
        default=_SIDES,
        help=f"{OPENVINO} runs only on {' and '.join(openvino.TYPES)}, and without --isa",
    )
    parser.add_argument(
        "--isa", choices=(NATIVE, AVX2), default=NATIVE, help="holds both sides to these kernels"
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first round")
    results.add_results_flag(parser)
    options = parser.parse_args()
    options.workloads = list(dict.fromkeys(options.workloads))  # a repeat would find a warm cache
    return options


def main() -> None:
    options = _parse_options()
    model = MODELS[options.model]()
    files = {kind: gguf_file(model, kind) for kind in options.types}
    comparisons = []
    for kind, file in files.items():
        for each in compare(
            Trial(file, model.trained, options.threads, options.isa), kind, options
        ):
            results.append(options.json, each)
            comparisons.append(each)
    results.show(comparisons, comparison_sections(comparisons))


if __name__ == "__main__":
    run(main)
