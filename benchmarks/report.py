"""Prints the tables of the results that the other commands saved, and plots the speed."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.command import run
from benchmarks.comparison import Comparison, comparison_sections
from benchmarks.errors import BenchmarkError
from benchmarks.latency import Latency, Throughput, latency_sections, throughput_sections
from benchmarks.memory import PeakMemory, memory_sections
from benchmarks.perplexity import Perplexity, perplexity_sections

_SECTIONS = {
    Comparison: comparison_sections,
    Perplexity: perplexity_sections,
    Latency: latency_sections,
    Throughput: throughput_sections,
    PeakMemory: memory_sections,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        default=[results.default_file()],
        help=f"a later result replaces an earlier one (default: {results.default_file()})",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an .svg or a .png to write")
    options = parser.parse_args(arguments)

    found = {result_type: results.read(options.files, result_type) for result_type in _SECTIONS}
    if not any(found.values()):
        raise BenchmarkError("There are no results yet. Run `make bench` first.")
    sections = {}
    for result_type, write in _SECTIONS.items():
        if found[result_type]:
            sections |= write(found[result_type])
    results.show([result for each in found.values() for result in each], sections)
    if options.plot:
        from benchmarks.plot import plot_speed  # imports matplotlib, which is slow

        plot_speed(found[Comparison], options.plot)


if __name__ == "__main__":
    run(main)
