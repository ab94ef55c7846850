"""Prints a recurrent model's time per token and its memory, at a short context and a long one."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from benchmarks.command import new_parser, positive, progress, run
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine
from benchmarks.models import Model, shape_mamba2
from benchmarks.prose import prose_token_ids
from benchmarks.table import markdown_table, verdict
from stretto import LLM, SamplingParams
from stretto.config import EngineConfig
from stretto.front.local_engine import LocalEngine
from stretto.front.prompts import RawPrompt

_QUANTIZE = "q8"
_TURNS = 8  # of each context in a round: short turns, so that both meet the same drift
_PARAMS = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
# The long context's figure over the short one's. The ledger is exact; the others allow for noise.
_TIME_LIMIT = 1.05
_HELD_LIMIT = 1.0
_PROCESS_LIMIT = 1.02


@dataclass(frozen=True)
class Memory:
    """The most that was seen while one request was being answered."""

    held_bytes: int
    process_bytes: int


def measure_memory(model: Model, prompts: Sequence[list[int]], threads: int) -> list[Memory]:
    """Prefix caching is off, so that there is no evictable checkpoint to set aside."""
    config = EngineConfig(model.source, _QUANTIZE, threads, enable_prefix_caching=False)
    engine, process = LocalEngine.load(config), psutil.Process()
    peaks = []
    for prompt in prompts:
        progress(f"Memory at {len(prompt):,} tokens")
        request = engine.intake.open("bench", RawPrompt(prompt), _PARAMS)
        samples = [
            (engine.stage.stats().cache_held_bytes, process.memory_info().rss)
            for _ in engine.steps([request])
        ]
        if request.record.error is not None:
            raise BenchmarkError(f"The request failed: {request.record.error}")
        peaks.append(Memory(*map(max, zip(*samples, strict=True))))
    return peaks


def measure_token_ms(
    model: Model, prompts: Sequence[list[int]], threads: int, rounds: int
) -> list[float]:
    """Each prompt is read once. After that it is in the prefix cache, so turns follow closely."""
    llm = LLM(model.source, quantize=_QUANTIZE, threads=threads)

    def token_ms(index: int) -> float:
        [output] = llm.generate({"prompt_token_ids": prompts[index]}, _PARAMS)
        if output.error is not None or output.metrics.itl_avg_ms is None:
            raise BenchmarkError(f"The request failed: {output.error}")
        return output.metrics.itl_avg_ms

    order = list(range(len(prompts)))
    for index in order:
        progress(f"Caching {len(prompts[index]):,} tokens")
        token_ms(index)
    means: list[list[float]] = [[] for _ in prompts]
    for number in range(rounds):
        progress(f"Round {number + 1}/{rounds}")
        turns: list[list[float]] = [[] for _ in prompts]
        for _ in range(_TURNS):
            for index in order:
                turns[index].append(token_ms(index))
            order.reverse()
        for index in order:
            means[index].append(statistics.mean(turns[index]))
    return [statistics.median(each) for each in means]


def growth_table(
    contexts: Sequence[int], token_ms: Sequence[float], memory: Sequence[Memory]
) -> str:
    def row(label: str, values: Sequence[float], limit: float) -> list[str]:
        short, long = values
        ratio = long / short
        figures = (f"{each:.2f}" for each in (short, long, ratio, limit))
        return [label, *figures, verdict(ratio <= limit)]

    rows = [
        row("time per token, ms", token_ms, _TIME_LIMIT),
        row("state held, MB", [each.held_bytes / 1e6 for each in memory], _HELD_LIMIT),
        row("process's RSS, MB", [each.process_bytes / 1e6 for each in memory], _PROCESS_LIMIT),
    ]
    lengths = (f"{tokens:,} tokens" for tokens in contexts)
    return markdown_table(("measure", *lengths, "ratio", "limit", "met"), rows)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--contexts",
        nargs=2,
        type=positive,
        default=[1000, 10_000],
        metavar=("SHORT", "LONG"),
        help="in tokens; SHORT should fill a step, whose scratch memory counts",
    )
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()

    model, contexts = shape_mamba2(), sorted(options.contexts)
    prompts = [prose_token_ids(model.folder, tokens) for tokens in contexts]
    memory = measure_memory(model, prompts, options.threads)  # first, while the process is fresh
    token_ms = measure_token_ms(model, prompts, options.threads, options.rounds)
    print(f"{model.title} at {_QUANTIZE}, {options.threads} threads, on {describe_machine()}.")
    print(f"In process. Time is the median of {options.rounds}, with both contexts cached.")
    print("Memory is the peak over one request, with prefix caching off.\n")
    print(growth_table(contexts, token_ms, memory))


if __name__ == "__main__":
    run(main)
