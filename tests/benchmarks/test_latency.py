"""Which waits are charged to a long prompt."""

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.latency import longest_wait_s


def test_a_wait_counts_in_full_if_any_of_it_is_beside_the_prompt() -> None:
    assert longest_wait_s([[0, 9, 12, 13, 21, 50], [9, 11, 15]], start_s=10, end_s=20) == 8


def test_streams_that_end_before_the_prompt_prove_nothing() -> None:
    with pytest.raises(BenchmarkError, match="ended before"):
        longest_wait_s([[9, 11, 15]], start_s=10, end_s=20)
