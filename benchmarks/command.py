"""What the benchmark commands share: their common flags, progress lines and way of ending."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence

from benchmarks.errors import BenchmarkError

STRETTO = "stretto"
PEER = "llama.cpp"
OPENVINO = "openvino"
_TYPES = ("Q8_0", "Q4_0", "Q4_K_M")


def progress(message: str) -> None:
    """Writes to stderr, so that stdout holds only the report."""
    print(message, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    """Reads a flag's value as a count of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=positive, default=2, help="for each side (default: 2)")
    return parser


def add_types(parser: argparse.ArgumentParser, default: Sequence[str] = _TYPES) -> None:
    parser.add_argument(
        "--types",
        nargs="+",
        type=str.upper,
        default=default,
        metavar="TYPE",
        help=f"any that llama-quantize makes (default: {' '.join(default)})",
    )


def run(main: Callable[[], None]) -> None:
    """Runs a command so that, however it ends, the processes that it started are stopped."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
