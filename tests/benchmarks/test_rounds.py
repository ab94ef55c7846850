"""The order of the timings, and the report made from them."""

import pytest

from benchmarks.command import PEER, STRETTO
from benchmarks.errors import BenchmarkError
from benchmarks.rounds import Run, take_turns
from benchmarks.serving import Comparison, comparison_table
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS


def timing(seconds: float, prompt_tokens: int = 10) -> Timing:
    return Timing(seconds, prompt_tokens, 0, 1, 0.0, 0.0)


def report_row(workload: str, seconds: dict[str, list[float]]) -> list[str]:
    runs = [Run(side, "-c 1", 0, timing(each)) for side in seconds for each in seconds[side]]
    table = comparison_table([Comparison("q4", WORKLOADS[workload], runs)])
    return [cell.strip() for cell in table.splitlines()[2].strip("|").split("|")]


def test_sides_take_turns_and_keep_the_setting_that_won_the_first_round() -> None:
    calls = []

    def measure(side: str, setting: str, seed: int) -> Timing:
        calls.append(f"{side}{setting}{seed}")
        return timing(1 if setting == "+" else 2)

    runs = take_turns({"a": [""], "b": ["-", "+"]}, [7, 8, 9], measure)
    assert calls == ["a7", "b-7", "b+7", "b+8", "a8", "a9", "b+9"]
    assert [run.timing.seconds for run in runs if run.side == "b"] == [1, 1, 1]


def test_sides_that_tokenize_differently_are_not_compared() -> None:
    with pytest.raises(BenchmarkError, match="same prompts"):
        take_turns({"a": [""], "bb": [""]}, [0], lambda side, *_: timing(1, len(side)))


def test_the_ratio_of_medians_is_held_against_the_workloads_target() -> None:
    seconds = {STRETTO: [2.0, 9.0, 1.0], PEER: [3.0, 2.5, 30.0]}
    assert report_row("solo", seconds)[2:] == ["2.00", "3.00", "1.50", "1.3", "yes", "`-c 1`"]
    assert report_row("crowd", seconds)[5:7] == ["2.0", "NO"]


def test_one_side_alone_has_no_ratio() -> None:
    assert report_row("solo", {STRETTO: [2.0]})[2:] == ["2.00", "-", "-", "1.3", "-", "-"]
