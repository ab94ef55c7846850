"""The image benchmark's verdicts, and its guard against sides that read different tiles."""

import pytest

from benchmarks.command import PEER, STRETTO
from benchmarks.errors import BenchmarkError
from benchmarks.images import Comparison, first_token_table, second_question_table
from benchmarks.rounds import Run, take_turns
from benchmarks.timing import Timing


def last_row(table):
    return [cell.strip() for cell in table.splitlines()[-1].strip("|").split("|")]


@pytest.mark.parametrize(("peer_s", "second_s", "met"), [(15, 0.9, "yes"), (14, 1.1, "NO")])
def test_the_tables_hold_each_figure_to_its_target(peer_s, second_s, met):
    ours, theirs = Timing(10, 872, None, 1), Timing(peer_s, 873, None, 1)
    runs = [Run(STRETTO, "", 1, ours), Run(PEER, "-fa on", 1, theirs)]
    comparisons = {"Q8_0": Comparison(runs, {ours: second_s, theirs: 0.2})}
    first, second = (last_row(f(comparisons)) for f in (first_token_table, second_question_table))
    assert (first[1], first[4], first[6]) == ("872, 873", f"{peer_s / 10:.2f}", met)
    assert (second[3], second[5]) == (f"{second_s * 10:.1f}%", met)


def test_sides_may_differ_by_a_few_tokens_but_not_by_a_tile():
    def turns(peer_tokens):
        tokens = {STRETTO: 872, PEER: peer_tokens}
        settings = dict.fromkeys(tokens, ("",))
        return take_turns(settings, [1], lambda side, *_: Timing(1, tokens[side], None, 1), 16)

    assert len(turns(873)) == 2
    with pytest.raises(BenchmarkError, match="808"):
        turns(808)
