"""The embedding benchmark's texts, and its verdict."""

from benchmarks.command import STRETTO
from benchmarks.embeddings import PEER, SERVED, Workload, comparison_table, make_calls
from benchmarks.rounds import Run
from benchmarks.timing import Timing


def test_every_seed_has_other_texts_of_the_same_mixed_lengths():
    def lengths(calls):
        return sorted(len(text.split()) for call in calls for text in call)

    first, second = (make_calls(Workload("any", 3, 4, (4, 180)), seed) for seed in (0, 1))
    assert first != second and [len(call) for call in first] == [4, 4, 4]
    assert lengths(first) == lengths(second)
    assert (lengths(first)[0], lengths(first)[-1]) == (4, 180)


def test_stretto_is_faster_only_if_it_also_is_when_served():
    def row(served_s):
        seconds = {STRETTO: 1.0, SERVED: served_s, PEER: 2.0}
        runs = [Run(side, "", 0, Timing(s, 10, 0, 0)) for side, s in seconds.items()]
        line = comparison_table({("corpus", "q8"): runs}).splitlines()[-1]
        return [cell.strip() for cell in line.split("|")][7:10]

    assert row(1.6) == ["2.00", "1.25", "yes"]
    assert row(2.5) == ["2.00", "0.80", "NO"]
