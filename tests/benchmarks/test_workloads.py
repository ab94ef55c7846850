"""The requests that a workload draws."""

import statistics

import pytest

from benchmarks.workloads import WORKLOADS, Workload, make_requests


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_requests_have_the_stated_sizes(workload: Workload) -> None:
    requests = make_requests(workload, seed=1)
    prompts = [request.prompt.split() for request in requests]
    own_words = [len(prompt) - workload.shared_words for prompt in prompts]
    assert len(requests) == workload.requests
    assert len({tuple(prompt[: workload.shared_words]) for prompt in prompts}) == 1
    assert statistics.mean(own_words) == workload.prompt_words
    assert statistics.mean(request.output_tokens for request in requests) == workload.output_tokens


def test_a_seed_fixes_the_requests_and_another_shares_no_prefix() -> None:
    first, again, other = (make_requests(WORKLOADS["agents"], seed) for seed in (1, 1, 2))
    assert first == again
    assert first[0].prompt[:20] != other[0].prompt[:20]
