"""The verdicts of the quality report."""

import math

import pytest

from benchmarks.command import PEER, STRETTO
from benchmarks.quality import Score, score_table


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        (Score(0.21, 100), "yes"),
        (Score(0.23, 100), "NO"),
        (Score(0.01, 101), "NO"),
        (Score(math.nan, 100), "NO"),
    ],
)
def test_quantised_weights_must_match_the_peer_in_loss_and_size(ours: Score, expected: str) -> None:
    table = score_table({(STRETTO, "q4"): ours, (PEER, "q4"): Score(0.2, 100)})
    assert table.splitlines()[-1].split("|")[-2].strip() == expected
