"""Decides the order in which the sides are timed, and which of a side's settings is kept."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.errors import BenchmarkError
from benchmarks.timing import Timing


@dataclass(frozen=True)
class Run:
    """One timing of one side."""

    side: str
    setting: str
    seed: int
    timing: Timing


def median_s(runs: Sequence[Run], side: str) -> float:
    return statistics.median(run.timing.seconds for run in runs if run.side == side)


def take_turns(
    settings: Mapping[str, Sequence[str]],
    seeds: Sequence[int],
    measure: Callable[[str, str, int], Timing],
    token_slack: int = 0,
) -> list[Run]:
    """One run of each side for each seed, where `measure` takes a side, a setting and a seed.

    The first round tries all of a side's `settings` and keeps the fastest for the rest. The order
    of the sides is reversed each round, so that a drift in the machine's speed favours neither.
    The sides' counts of prompt tokens may differ by `token_slack`.
    """
    candidates = dict(settings)
    sides = list(settings)
    runs: list[Run] = []
    for seed in seeds:
        for side in sides:
            tries = [Run(side, each, seed, measure(side, each, seed)) for each in candidates[side]]
            runs.append(min(tries, key=lambda run: run.timing.seconds))
            candidates[side] = [runs[-1].setting]
        prompt_tokens = {run.side: run.timing.prompt_tokens for run in runs[-len(sides) :]}
        if max(prompt_tokens.values()) - min(prompt_tokens.values()) > token_slack:
            raise BenchmarkError(f"The sides read the same prompts as {prompt_tokens} tokens.")
        sides.reverse()
    return runs
