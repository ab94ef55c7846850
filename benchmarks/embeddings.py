"""Times all-MiniLM-L6-v2 on Stretto and on ONNX Runtime, on texts of mixed length."""

import argparse
import base64
import http.client
import json
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.client import HOST, TIMEOUT_S
from benchmarks.command import STRETTO, new_parser, positive, progress, run
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine
from benchmarks.ort import peer
from benchmarks.ort.peer import Embedded
from benchmarks.prose import prose_text
from benchmarks.rounds import Run, median_s, take_turns
from benchmarks.servers import serve, stretto_command
from benchmarks.table import markdown_table, verdict
from benchmarks.timing import Timing
from stretto import LLM

PEER = "ONNX Runtime"
SERVED = "stretto serve"
_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 256  # the model's
_PEER_PRECISIONS = {"float32": "float32", "q8": "int8"}
_LEAST_COSINE = {"float32": 0.9999, "q8": 0.9}  # with Stretto's float32, or a side is broken
_WARM_UP_TEXTS = 16

Calls = list[list[str]]


@dataclass(frozen=True)
class Workload:
    name: str
    calls: int
    texts: int  # in each call
    words: tuple[int, int]  # the fewest and the most in a text


_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("corpus", 1, 128, (4, 180)),  # indexing documents
        Workload("batches", 8, 16, (4, 180)),  # the same, through a client that sends few at once
        Workload("queries", 128, 1, (4, 24)),  # searching
    )
}


def make_calls(workload: Workload, seed: int) -> Calls:
    """Passages of prose. Their lengths are evenly spaced in logarithm, so most are short."""
    rng = random.Random(f"{workload.name}{seed}")
    words, count = prose_text().split(), workload.calls * workload.texts
    lengths = rng.sample(np.geomspace(*workload.words, count).round().astype(int).tolist(), count)
    starts = rng.sample(range(len(words) - max(lengths)), count)
    texts = [" ".join(words[i : i + n]) for i, n in zip(starts, lengths, strict=True)]
    return [texts[start : start + workload.texts] for start in range(0, count, workload.texts)]


def timed(embed: Callable[[list[str]], tuple[list, int]], calls: Calls) -> Embedded:
    """`embed` gives the vectors and the count of tokens. An encoder caches nothing."""
    embed([text for call in calls for text in call][:_WARM_UP_TEXTS])
    start = time.perf_counter()
    results = [embed(call) for call in calls]
    seconds = time.perf_counter() - start
    vectors = np.array([vector for each, _ in results for vector in each])
    return Embedded(seconds, sum(tokens for _, tokens in results), vectors)


def in_process(llm: LLM, texts: list[str]) -> tuple[list, int]:
    outputs = llm.embed(texts, truncate_prompt_tokens=_MOST_TOKENS)
    tokens = sum(len(each.prompt_token_ids) for each in outputs)
    return [each.outputs.embedding for each in outputs], tokens


def over_http(connection: http.client.HTTPConnection, texts: list[str]) -> tuple[list, int]:
    """In base64, as OpenAI's client asks for it."""
    body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": _MOST_TOKENS}
    connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
    reply = json.load(connection.getresponse())
    if "error" in reply:
        raise BenchmarkError(f"A request failed: {reply['error']['message']}")
    vectors = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]]
    return vectors, reply["usage"]["prompt_tokens"]


class Sides:
    """All three at one precision."""

    def __init__(self, precision: str, threads: int, port: int, exact: LLM) -> None:
        self.precision, self._threads, self._port, self._exact = precision, threads, port, exact
        self._llm = LLM(_MODEL, quantize="q8", threads=threads) if precision == "q8" else exact

    def embed(self, side: str, setting: peer.Setting | None, calls: Calls) -> Embedded:
        if setting is not None:
            return peer.embed(_PEER_PRECISIONS[self.precision], setting, calls, _MOST_TOKENS)
        if side == STRETTO:
            return timed(partial(in_process, self._llm), calls)
        with closing(http.client.HTTPConnection(HOST, self._port, TIMEOUT_S)) as connection:
            return timed(partial(over_http, connection), calls)

    def least_cosines(self) -> dict[str, float]:
        """Of each side's embeddings with Stretto's in float32."""
        calls = make_calls(Workload("check", 1, 64, (4, 180)), seed=0)
        expected = np.array(in_process(self._exact, calls[0])[0])
        graphs = {f"{PEER}, {g}": peer.Setting(g, 1, self._threads, 1) for g in peer.GRAPHS}
        cosines = {
            side: float((self.embed(side, setting, calls).vectors * expected).sum(1).min())
            for side, setting in {STRETTO: None, SERVED: None, **graphs}.items()
        }
        if min(cosines.values()) < _LEAST_COSINE[self.precision]:
            raise BenchmarkError(f"The sides' embeddings differ. Their least cosines: {cosines}.")
        return cosines


def compare(sides: Sides, workload: Workload, options: argparse.Namespace) -> list[Run]:
    settings = peer.settings_to_try(options.threads, workload.texts)

    def measure(side: str, setting: str, seed: int) -> Timing:
        result = sides.embed(side, settings.get(setting), make_calls(workload, seed))
        label = (
            f"{workload.name} {sides.precision} round {seed - options.seed + 1}/{options.rounds}"
        )
        progress(f"{label:<28}{result.seconds:7.3f} s  {side} {setting}".rstrip())
        return Timing(result.seconds, result.tokens, 0, 0)

    seeds = range(options.seed, options.seed + options.rounds)
    return take_turns({STRETTO: ("",), SERVED: ("",), PEER: list(settings)}, seeds, measure)


def comparison_table(runs: Mapping[tuple[str, str], Sequence[Run]]) -> str:
    """`runs` are by workload and precision."""
    rows = []
    for key, each in runs.items():
        ours, served, theirs = (median_s(each, side) for side in (STRETTO, SERVED, PEER))
        figures = [f"{seconds:.3f}" for seconds in (ours, served, theirs)]
        figures += [f"{theirs / ours:.2f}", f"{theirs / served:.2f}"]
        setting = next(f"`{one.setting}`" for one in each if one.side == PEER)
        tokens = f"{each[0].timing.prompt_tokens:,}"
        rows.append([*key, tokens, *figures, verdict(max(ours, served) < theirs), setting])
    header = ("workload", "weights", "tokens", "in process, s", "served, s", f"{PEER}, s")
    return markdown_table((*header, "ratio", "served", "faster", f"{PEER}'s setting"), rows)


def main() -> None:
    parser = new_parser(__doc__)
    precisions = list(_PEER_PRECISIONS)
    parser.add_argument("--weights", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=[*_WORKLOADS])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="of the first round")
    options = parser.parse_args()

    exact, runs, cosines = LLM(_MODEL, threads=options.threads), {}, {}
    for precision in options.weights:
        flags = ["--quantize", "q8"] if precision == "q8" else []
        with serve([*stretto_command(_MODEL, options.threads), *flags]) as server:
            sides = Sides(precision, options.threads, server.port, exact)
            cosines[precision] = sides.least_cosines()
            for name in options.workloads:
                runs[name, precision] = compare(sides, _WORKLOADS[name], options)
    print(f"all-MiniLM-L6-v2, {options.threads} threads, on {describe_machine()}.")
    print(f"Median of {options.rounds}; {PEER} {peer.VERSION} in process, whose int8 is beside q8.")
    for precision, least in cosines.items():
        listed = "; ".join(f"{side} {cosine:.5f}" for side, cosine in least.items())
        print(f"Least cosine of {precision} with Stretto's float32: {listed}.")
    print(f"\n{comparison_table(runs)}")


if __name__ == "__main__":
    run(main)
