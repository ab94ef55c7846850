"""The order of the timings."""

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.rounds import take_turns
from benchmarks.timing import Timing


def timing(seconds: float, prompt_tokens: int = 10) -> Timing:
    return Timing(seconds, prompt_tokens, 0, 1, 0.0, 0.0)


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
