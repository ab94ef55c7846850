"""Times the first token about a photograph on Stretto and llama.cpp, from the same GGUF files."""

import base64
import io
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.client import chat_reply
from benchmarks.command import PEER, STRETTO, add_types, new_parser, positive, progress, run
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import describe_machine
from benchmarks.llama_cpp.build import VERSION
from benchmarks.llama_cpp.convert import gguf_file, projector_file
from benchmarks.models import Model, smolvlm
from benchmarks.rounds import Run, median_s, take_turns
from benchmarks.servers import peer_command, serve, stretto_command
from benchmarks.table import markdown_table, verdict
from benchmarks.timing import Timing, warm_up, watch_cores

_TARGET_RATIO = 1.5
_MOST_SECOND_SHARE = 0.1
# scikit-image's, each with a word that a sensible description has.
_PHOTOGRAPHS = {"chelsea": "cat", "coffee": "cup", "astronaut": "astronaut"}
_QUESTIONS = ("Describe this image.", "What colours are in it?")
_DESCRIPTION_TOKENS = 32
_PEER_SETTINGS = ("-fa on", "-fa off")  # which its tower follows too
_LAYOUT_TOKENS = 16  # the sides may lay the prompt out differently, but a tile is 64 tokens


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Run]  # of the first question
    second_s: Mapping[Timing, float]  # by the first question's timing

    def second_question_s(self, side: str) -> float:
        return statistics.median(self.second_s[r.timing] for r in self.runs if r.side == side)


def data_url(photograph: str) -> str:
    from PIL import Image
    from skimage import data

    jpeg = io.BytesIO()
    Image.fromarray(getattr(data, photograph)()).save(jpeg, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def ask(port: int, url: str, question: str, max_tokens: int = 1) -> tuple[Timing, str]:
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    start_s = time.perf_counter()
    reply = chat_reply(port, parts, max_tokens)
    seconds, usage = time.perf_counter() - start_s, reply["usage"]
    timing = Timing(seconds, usage["prompt_tokens"], None, usage["completion_tokens"])
    return timing, reply["choices"][0]["message"]["content"]


def compare(model: Model, kind: str, photograph: str, threads: int, rounds: int) -> Comparison:
    file, projector, url = gguf_file(model, kind), projector_file(model, kind), data_url(photograph)
    second_s = {}

    def measure(side: str, setting: str, number: int) -> Timing:
        """A server for each timing, so that it has never seen the picture."""
        if side == STRETTO:
            command = stretto_command(file, threads)
        else:
            command = peer_command(file, threads, f"-c 16384 -kvu {setting}")
        with serve([*command, "--mmproj", str(projector)]) as server:
            warm_up(server.port, check_text=False)
            ask_it = partial(ask, server.port, url)
            first = watch_cores(server.program, threads, lambda: ask_it(_QUESTIONS[0])[0])
            second_s[first] = ask_it(_QUESTIONS[1])[0].seconds
            _, text = ask_it(_QUESTIONS[0], _DESCRIPTION_TOKENS)
        if _PHOTOGRAPHS[photograph] not in text.lower():
            raise BenchmarkError(f"{side} described {photograph} as {text!r}.")
        label = f"{kind} round {number}/{rounds}"
        note = " (other programs took some of the cores)" if first.is_disturbed() else ""
        progress(f"{label:<16}{first.seconds:7.2f} s  {side} {setting}{note}: {text!r}")
        return first

    settings = {STRETTO: ("",), PEER: _PEER_SETTINGS}
    runs = take_turns(settings, range(1, rounds + 1), measure, token_slack=_LAYOUT_TOKENS)
    return Comparison(runs, second_s)


def first_token_table(comparisons: Mapping[str, Comparison]) -> str:
    rows = []
    for kind, each in comparisons.items():
        ours, theirs = median_s(each.runs, STRETTO), median_s(each.runs, PEER)
        last = {one.side: one for one in each.runs}
        tokens = ", ".join(str(last[side].timing.prompt_tokens) for side in (STRETTO, PEER))
        figures = (f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}", str(_TARGET_RATIO))
        met = verdict(theirs / ours >= _TARGET_RATIO)
        rows.append([kind, tokens, *figures, met, f"`{last[PEER].setting}`"])
    header = ("type", "prompt tokens", "Stretto, s", f"{PEER}, s", "ratio", "target", "met")
    return markdown_table((*header, f"{PEER}'s setting"), rows)


def second_question_table(comparisons: Mapping[str, Comparison]) -> str:
    rows = []
    for kind, each in comparisons.items():
        ours, theirs = each.second_question_s(STRETTO), each.second_question_s(PEER)
        share = ours / median_s(each.runs, STRETTO)
        figures = (f"{ours:.3f}", f"{theirs:.3f}", f"{share:.1%}", f"{_MOST_SECOND_SHARE:.0%}")
        rows.append([kind, *figures, verdict(share < _MOST_SECOND_SHARE)])
    header = ("type", "Stretto, s", f"{PEER}, s", "share of Stretto's first", "limit", "met")
    return markdown_table(header, rows)


def main() -> None:
    parser = new_parser(__doc__)
    add_types(parser, default=["Q8_0", "F16"])
    parser.add_argument("--photograph", choices=_PHOTOGRAPHS, default="chelsea")
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()

    model = smolvlm()
    comparisons = {
        kind: compare(model, kind, options.photograph, options.threads, options.rounds)
        for kind in options.types
    }
    print(f"{model.title}, {options.threads} threads, on {describe_machine()}.")
    print(f"Median of {options.rounds}; llama.cpp from llama-cpp-python {VERSION}.")
    print(f"\n### First token about `{options.photograph}`\n\n{first_token_table(comparisons)}")
    print(f"\n### A second question about it\n\n{second_question_table(comparisons)}")


if __name__ == "__main__":
    run(main)
