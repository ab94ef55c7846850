"""Times flan-t5-small on Stretto and on CTranslate2, both in process, and prints the ratios."""

import argparse
import random
import time
from collections.abc import Mapping, Sequence

from tokenizers import Encoding, Tokenizer

from benchmarks.command import STRETTO, new_parser, positive, progress, run
from benchmarks.ct2.peer import LIBRARIES, VERSION, Setting, settings_to_try, translate
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine
from benchmarks.models import Model, flan_t5
from benchmarks.prose import prose_text
from benchmarks.rounds import Run, median_s, take_turns
from benchmarks.table import markdown_table, verdict
from benchmarks.timing import Timing
from benchmarks.workloads import Workload, spread_lengths
from stretto import LLM, SamplingParams

PEER = "CTranslate2"
_TARGET_RATIO = 1.0
_COMPUTE_TYPES = {"float32": "float32", "q8": "int8"}  # the peer of each of Stretto's precisions
_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("alone", 1, 4, 0, 64, 32),
        Workload("batch", 16, 16, 0, 64, 32),
    )
}
_TASK = "translate English to German: "
_PROBE, _PROBE_ANSWER = _TASK + "The house is wonderful.", "Haus"
_WARM_UP_TOKENS = 4
_HOPELESS = 3  # times as slow as the best library

Batches = list[list[Encoding]]


def make_inputs(workload: Workload, seed: int) -> list[str]:
    """Passages of mixed length, each from another place in the prose, to be translated."""
    rng = random.Random(f"{workload.name}{seed}")
    words = prose_text().split()
    lengths = spread_lengths(workload.prompt_words, workload.requests, rng)
    starts = rng.sample(range(len(words) - max(lengths)), len(lengths))
    return [_TASK + " ".join(words[i : i + n]) for i, n in zip(starts, lengths, strict=True)]


class Sides:
    """Both engines at one precision. Each answers with the seconds it took, and the token ids."""

    def __init__(self, model: Model, precision: str, threads: int) -> None:
        self.model, self.precision, self.threads = model, precision, threads
        self.tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        exact = precision == "float32"
        self._llm = LLM(
            model.source,
            quantize=None if exact else "q8",
            kv_cache_dtype="f32" if exact else "f16",
            threads=threads,
            enable_prefix_caching=False,
        )

    def ours(self, batches: Batches, tokens: int) -> tuple[float, list[list[int]]]:
        def answer(batch: list[Encoding], length: int) -> list[list[int]]:
            # As in the peer, the end token is forbidden, not ignored.
            params = SamplingParams(temperature=0, min_tokens=length, max_tokens=length)
            outputs = self._llm.generate([{"prompt_token_ids": x.ids} for x in batch], params)
            if error := next((output.error for output in outputs if output.error), None):
                raise BenchmarkError(f"A request failed: {error}")
            return [output.outputs[0].token_ids for output in outputs]

        answer(batches[0], _WARM_UP_TOKENS)
        start = time.perf_counter()
        answers = [each for batch in batches for each in answer(batch, tokens)]
        return time.perf_counter() - start, answers

    def theirs(
        self, batches: Batches, tokens: int, setting: Setting
    ) -> tuple[float, list[list[int]]]:
        spelled = [[each.tokens for each in batch] for batch in batches]
        compute_type = _COMPUTE_TYPES[self.precision]
        seconds, answers = translate(self.model, compute_type, setting, spelled, tokens)
        return seconds, [list(map(self.tokenizer.token_to_id, each)) for each in answers]


def promising_libraries(sides: Sides) -> list[str]:
    """The peer's matrix libraries, less any that would only make the first round long."""
    batches = [[sides.tokenizer.encode(_PROBE)]]
    seconds = {
        library: sides.theirs(batches, 16, Setting(1, sides.threads, 1, library))[0]
        for library in LIBRARIES
    }
    return [each for each in seconds if seconds[each] < _HOPELESS * min(seconds.values())]


def check_text(sides: Sides, library: str) -> None:
    """Both must translate a sentence. In float32 they must also agree on passages of prose."""
    texts = [_PROBE, *make_inputs(_WORKLOADS["alone"], seed=0)]
    batches = [[sides.tokenizer.encode(text) for text in texts]]
    tokens = _WORKLOADS["alone"].output_tokens
    setting = Setting(1, sides.threads, len(texts), library)
    ours = sides.tokenizer.decode_batch(sides.ours(batches, tokens)[1])
    theirs = sides.tokenizer.decode_batch(sides.theirs(batches, tokens, setting)[1])
    for side, answer in ((STRETTO, ours[0]), (PEER, theirs[0])):
        if _PROBE_ANSWER not in answer:
            raise BenchmarkError(f"{side} answered {_PROBE!r} with {answer!r}.")
    for text, our, their in zip(texts, ours, theirs, strict=True):
        if sides.precision == "float32" and our != their:
            raise BenchmarkError(f"For {text!r}, {STRETTO} wrote {our!r} and {PEER} {their!r}.")


def compare(
    sides: Sides, workload: Workload, libraries: Sequence[str], options: argparse.Namespace
) -> list[Run]:
    settings = settings_to_try(sides.threads, workload.clients, libraries)

    def measure(side: str, setting: str, seed: int) -> Timing:
        inputs = [sides.tokenizer.encode(text) for text in make_inputs(workload, seed)]
        size, tokens = workload.clients, workload.output_tokens
        batches = [inputs[start : start + size] for start in range(0, len(inputs), size)]
        if side == STRETTO:
            seconds, answers = sides.ours(batches, tokens)
        else:
            seconds, answers = sides.theirs(batches, tokens, settings[setting])
        if (lengths := set(map(len, answers))) != {tokens}:
            raise BenchmarkError(f"Asked {side} for {tokens} tokens, but got {sorted(lengths)}.")
        number = seed - options.seed + 1
        label = f"{workload.name} {sides.precision} round {number}/{options.rounds}"
        progress(f"{label:<24}{seconds:7.2f} s  {side} {setting}".rstrip())
        return Timing(seconds, sum(map(len, inputs)), 0, tokens * len(inputs))

    seeds = range(options.seed, options.seed + options.rounds)
    return take_turns({STRETTO: ("",), PEER: list(settings)}, seeds, measure)


def comparison_table(runs: Mapping[tuple[Workload, str], Sequence[Run]]) -> str:
    """`runs` are by workload and precision."""
    rows = []
    for (workload, precision), each in runs.items():
        ours, theirs = median_s(each, STRETTO), median_s(each, PEER)
        ratio, target = theirs / ours, _TARGET_RATIO
        figures = (f"{ours:.2f}", f"{theirs:.2f}", f"{ratio:.2f}", f"{target:.1f}")
        setting = next(f"`{one.setting}`" for one in each if one.side == PEER)
        rows.append([str(workload.clients), precision, *figures, verdict(ratio >= target), setting])
    header = ("at once", "weights", "Stretto, s", f"{PEER}, s", "ratio", "target", "met")
    return markdown_table((*header, f"{PEER}'s setting"), rows)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--weights", nargs="+", choices=_COMPUTE_TYPES, default=[*_COMPUTE_TYPES])
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=[*_WORKLOADS])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first round")
    options = parser.parse_args()

    model, workloads = flan_t5(), [_WORKLOADS[name] for name in options.workloads]
    runs = {}
    for precision in options.weights:
        sides = Sides(model, precision, options.threads)
        libraries = promising_libraries(sides)
        check_text(sides, libraries[0])
        runs |= {(each, precision): compare(sides, each, libraries, options) for each in workloads}
    print(f"{model.title}, {options.threads} threads, on {describe_machine()}.")
    print(f"Median of {options.rounds}; {PEER} {VERSION}, whose int8 stands beside q8.")
    print("Both are driven in process, greedily, with nothing cached.")
    print("Stretto's KV is f32 with float32 weights, and f16 with q8.")
    for each in workloads:
        print(
            f"{each.clients} at once: {each.requests} passages of {each.prompt_words} words "
            f"on average, and {each.output_tokens} output tokens for each."
        )
    print(f"\n{comparison_table(runs)}")


if __name__ == "__main__":
    run(main)
