"""Keeps results in a file of JSON lines, so that runs can be interrupted and put together."""

import argparse
import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from benchmarks.cache import cache_root
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine


@dataclass(frozen=True)
class Result:
    """What was measured, and where. Each benchmark adds its figures in a subclass."""

    machine: str
    threads: int
    model: str  # a key of `MODELS`
    kind: str  # the GGUF file's type

    @classmethod
    def here(cls, threads: int, model: str, kind: str, **figures: object) -> Self:
        return cls(describe_machine(), threads, model, kind, **figures)

    def subject(self) -> Hashable:
        """A result replaces an earlier one with the same subject."""
        return self.model, self.kind


_R = TypeVar("_R", bound=Result)


def default_file() -> Path:
    return cache_root() / "results.jsonl"


def add_results_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        type=_writable,
        default=str(default_file()),
        metavar="FILE",
        help="each result is added to it as a line (default: %(default)s)",
    )


def append(file: Path, result: Result) -> None:
    with file.open("a") as lines:
        lines.write(json.dumps({"result": type(result).__name__, **asdict(result)}) + "\n")


def read(files: Iterable[Path], result_type: type[_R]) -> list[_R]:
    """The results of one type, oldest first."""
    results = []
    for file in files:
        try:
            records = [json.loads(line) for line in file.read_text().splitlines() if line]
            ours = [record for record in records if record["result"] == result_type.__name__]
            results += msgspec.convert(ours, list[result_type])
        except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
            raise BenchmarkError(f"Cannot read results from {file}: {error!r}") from error
    return results


def latest(results: Iterable[_R]) -> list[_R]:
    return list({result.subject(): result for result in results}.values())


def show(results: Iterable[Result], sections: Mapping[str, str]) -> None:
    """Prints where `results` were measured, then the Markdown of `sections` under their titles."""
    for threads, machine in dict.fromkeys((each.threads, each.machine) for each in results):
        print(f"{threads} threads, on {machine}.")
    for title, text in sections.items():
        print(f"\n### {title}\n\n{text}")


def _writable(text: str) -> Path:
    """Fails before a long run, and not after it."""
    file = Path(text)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.open("a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {file}: {error.strerror}") from error
    return file
