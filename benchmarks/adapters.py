"""Times `crowd` through HTTP with its requests spread over LoRA adapters, and on the base model."""

import argparse
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from benchmarks.cache import cached
from benchmarks.command import new_parser, positive, progress, run
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine
from benchmarks.models import Model, smollm2
from benchmarks.rounds import Run, median_s, take_turns
from benchmarks.servers import serve, stretto_command
from benchmarks.streams import complete
from benchmarks.table import markdown_table, verdict
from benchmarks.timing import Timing, time_workload, warm_up
from benchmarks.workloads import WORKLOADS, Request
from stretto.config import Quantization

BASE, ADAPTED = "base", "adapters"
_ADAPTERS = 8
_RANK = 16
_TARGET_RATIO = 0.8
_WORKLOAD = WORKLOADS["crowd"]


def adapter_folder(model: Model, seed: int) -> Path:
    def write(folder: Path) -> None:
        from benchmarks.random_adapter import write_random_adapter  # imports torch, which is slow

        config = json.loads((model.folder / "config.json").read_text())
        write_random_adapter(folder, config, _RANK, seed)

    return cached(f"adapters/{model.folder.name}-rank{_RANK}-seed{seed}", write)


def compare(
    model: Model, folders: Mapping[str, Path], quantize: str, options: argparse.Namespace
) -> list[Run]:
    """Times both sides at one precision, each time on a new server."""

    def measure(side: str, _setting: str, seed: int) -> Timing:
        names = list(folders) if side == ADAPTED else []
        flags = [f"--quantize={quantize}", *(f"--lora={name}={folders[name]}" for name in names)]
        with serve([*stretto_command(model.source, options.threads), *flags]) as server:
            for adapter in (None, *names):  # this also loads each adapter
                warm_up(server.port, check_text=model.trained, adapter=adapter)
            if names:
                _check_effect(server.port, names)
            timing = time_workload(server.port, _WORKLOAD, seed, names)
        label = f"{quantize} round {seed - options.seed + 1}/{options.rounds}"
        progress(f"{label:<15}{timing.seconds:7.2f} s  {side}")
        return timing

    seeds = range(options.seed, options.seed + options.rounds)
    return take_turns({BASE: ("",), ADAPTED: ("",)}, seeds, measure)


def adapters_table(runs: Mapping[str, Sequence[Run]]) -> str:
    """`runs` are by precision. Every run of a workload has the same number of output tokens."""
    rows = []
    for quantize, each in runs.items():
        base, adapted = (each[0].timing.output_tokens / median_s(each, x) for x in (BASE, ADAPTED))
        ratio = adapted / base
        figures = (f"{base:.0f}", f"{adapted:.0f}", f"{ratio:.2f}", f"{_TARGET_RATIO:.1f}")
        rows.append([quantize, *figures, verdict(ratio >= _TARGET_RATIO)])
    header = ("weights", "base, tokens/s", "adapters, tokens/s", "ratio", "target", "met")
    return markdown_table(header, rows)


def _check_effect(port: int, adapters: Sequence[str]) -> None:
    """A server that ignored its adapters would meet any target."""

    def story(adapter: str | None) -> str:
        return complete(port, Request("Once upon a time", 32, adapter)).text

    base = story(None)
    if all(story(adapter) == base for adapter in adapters):
        raise BenchmarkError(f"Every adapter wrote the same text as the base model: {base!r}.")


def main() -> None:
    parser = new_parser(__doc__)
    precisions = get_args(Quantization)
    parser.add_argument("--quantize", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first round")
    options = parser.parse_args()

    model = smollm2()
    folders = {f"adapter{seed}": adapter_folder(model, seed) for seed in range(_ADAPTERS)}
    runs = {each: compare(model, folders, each, options) for each in options.quantize}
    print(f"{model.title}, {options.threads} threads, on {describe_machine()}.")
    print(
        f"Median of {options.rounds}. `{_WORKLOAD.name}`: {_WORKLOAD.clients} clients, "
        f"on {_ADAPTERS} adapters of rank {_RANK} for all seven projections.\n"
    )
    print(adapters_table(runs))


if __name__ == "__main__":
    run(main)
