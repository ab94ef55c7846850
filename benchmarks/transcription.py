"""Times Whisper on Stretto and on faster-whisper, and prints the ratios and the error rates."""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.client import HOST, TIMEOUT_S
from benchmarks.command import STRETTO, new_parser, positive, progress, run
from benchmarks.ct2 import whisper as peer
from benchmarks.ct2.peer import LIBRARIES, Setting
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine
from benchmarks.models import Model
from benchmarks.rounds import median_s, take_turns
from benchmarks.servers import serve, stretto_command
from benchmarks.speech import book, joined, prompts, word_error_rate, words
from benchmarks.table import markdown_table, verdict
from benchmarks.timing import Timing

PEER = "faster-whisper"
# Stretto's flags, and the peer's type.
_PRECISIONS = {
    "float32": (("--kv-cache-dtype", "f32"), "float32"),
    "q8": (("--quantize", "q8"), "int8"),
}
_NONSENSE = 50  # errors in a hundred words
_HEADER = (
    *("files", "weights", "Stretto, s", f"{PEER}, s", "ratio", "target", "met"),
    *("Stretto's errors, %", f"{PEER}'s errors, %", f"{PEER}'s setting"),
)


@dataclass(frozen=True)
class Workload:
    files: int
    seconds: int  # of each, at least
    target: float


_WORKLOADS = {"one": Workload(1, 130, 1.0), "eight": Workload(8, 45, 1.5)}


def whisper(size: str) -> Model:
    from huggingface_hub import snapshot_download

    name = f"openai/whisper-{size}"
    folder = snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    return Model(f"whisper-{size}", name, Path(folder), trained=True)


def post_all(port: int, files: Sequence[bytes], salt: str) -> tuple[float, list[str]]:
    """Sends them all at once. A new salt keeps the server from finding any of it in its cache."""

    def post(file: bytes) -> str:
        fields = {"language": "en", "cache_salt": salt}
        reply = client.post("/v1/audio/transcriptions", data=fields, files={"file": file})
        if reply.status_code != 200:
            raise BenchmarkError(f"A transcription gave HTTP {reply.status_code}: {reply.text}")
        return reply.json()["text"]

    with (
        httpx.Client(
            base_url=f"http://{HOST}:{port}", timeout=TIMEOUT_S, trust_env=False
        ) as client,
        ThreadPoolExecutor(len(files)) as pool,
    ):
        start = time.perf_counter()
        texts = list(pool.map(post, files))
        return time.perf_counter() - start, texts


def best_library(model: Model, compute_type: str, threads: int) -> str:
    warm_up, file = book()[1].wav(), joined(book()).wav()

    def seconds(library: str) -> float:
        setting = Setting(1, threads, 1, library)
        return peer.transcribe(model, compute_type, setting, warm_up, [file])[0]

    return min(LIBRARIES, key=seconds)


def compare(
    model: Model,
    precision: str,
    workload: Workload,
    port: int,
    library: str,
    options: argparse.Namespace,
) -> list[str]:
    """Returns a row of the table."""
    settings = peer.settings_to_try(options.threads, workload.files, library)
    warm_up = book()[1].wav()
    heard: dict[tuple[str, str, int], list[tuple[str, str]]] = {}

    def measure(side: str, setting: str, seed: int) -> Timing:
        speeches = [prompts(workload.seconds, 100 * seed + n) for n in range(workload.files)]
        files, truths = [each.wav() for each in speeches], [each.text for each in speeches]
        if side == STRETTO:
            post_all(port, [warm_up], f"warm {workload.files} {seed}")
            seconds, texts = post_all(port, files, f"{workload.files} {seed}")
        else:
            compute_type = _PRECISIONS[precision][1]
            seconds, texts = peer.transcribe(model, compute_type, settings[setting], warm_up, files)
        if (errors := word_error_rate(truths, texts)) > _NONSENSE:
            raise BenchmarkError(f"{side} got {errors:.0f}% of the words wrong: {texts[0]!r:.300}")
        heard[side, setting, seed] = list(zip(truths, texts, strict=True))
        label = f"{workload.files} {precision} round {seed - options.seed + 1}/{options.rounds}"
        progress(f"{label:<22}{seconds:7.2f} s {errors:5.1f}%  {side} {setting}".rstrip())
        return Timing(seconds, 0, None, sum(len(words(text)) for text in texts))

    def errors_of(side: str) -> float:
        pairs = (p for r in runs if r.side == side for p in heard[side, r.setting, r.seed])
        return word_error_rate(*zip(*pairs, strict=True))

    seeds = range(options.seed, options.seed + options.rounds)
    runs = take_turns({STRETTO: ("",), PEER: list(settings)}, seeds, measure)
    ours, theirs = median_s(runs, STRETTO), median_s(runs, PEER)
    return [
        *(str(workload.files), precision, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"),
        *(f"{workload.target:.1f}", verdict(theirs / ours >= workload.target)),
        *(f"{errors_of(STRETTO):.1f}", f"{errors_of(PEER):.1f}"),
        next(f"`{each.setting}`" for each in runs if each.side == PEER),
    ]


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", choices=("tiny", "base", "small"), default="tiny")
    parser.add_argument("--weights", nargs="+", choices=_PRECISIONS, default=[*_PRECISIONS])
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=[*_WORKLOADS])
    parser.add_argument("--library", choices=LIBRARIES, help="the peer's (default: the faster)")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    options = parser.parse_args()

    model, workloads = whisper(options.model), [_WORKLOADS[name] for name in options.workloads]
    rows = []
    for precision in options.weights:
        flags, compute_type = _PRECISIONS[precision]
        library = options.library or best_library(model, compute_type, options.threads)
        with serve([*stretto_command(model.folder, options.threads), *flags]) as server:
            rows += [compare(model, precision, w, server.port, library, options) for w in workloads]
    print(f"{model.title}, {options.threads} threads, on {describe_machine()}.")
    print(f"Median of {options.rounds}; {PEER} {peer.VERSION}, whose int8 stands beside q8.")
    print(f"Stretto is asked over HTTP, and {PEER} in process. Both are greedy, with timestamps.")
    print("Stretto's KV is f32 with float32 weights, and f16 with q8.")
    print("It holds Whisper's float32 weights as float16, which changes none of them.")
    for each in workloads:
        print(f"{each.files} at once: telephone prompts, joined to {each.seconds} s or more.")
    print(f"\n{markdown_table(_HEADER, rows)}")


if __name__ == "__main__":
    run(main)
