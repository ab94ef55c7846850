"""Starting, loading and stopping a server, with a mock in its place."""

import sys
from pathlib import Path

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.servers import serve
from benchmarks.timing import time_workload, warm_up
from benchmarks.workloads import WORKLOADS

MOCK = [sys.executable, str(Path(__file__).with_name("mock_server.py"))]


def test_a_workload_is_counted_and_its_server_is_stopped() -> None:
    with serve(MOCK) as server:
        warm_up(server.port, check_text=True)
        timing = time_workload(server.port, WORKLOADS["solo"], seed=0)
    assert (timing.prompt_tokens, timing.output_tokens) == (32, 256)
    assert server.program.process.poll() is not None


def test_nonsense_is_an_error_only_from_a_trained_model() -> None:
    with serve([*MOCK, "--word", "zzz"]) as server:
        warm_up(server.port, check_text=False)
        with pytest.raises(BenchmarkError, match="zzz"):
            warm_up(server.port, check_text=True)


def test_a_server_that_stops_early_is_not_timed() -> None:
    with pytest.raises(BenchmarkError, match="Asked for"), serve([*MOCK, "--stop-after=3"]) as mock:
        time_workload(mock.port, WORKLOADS["solo"], seed=0)
    assert mock.program.process.poll() is not None


def test_a_server_that_fails_to_start_shows_its_output() -> None:
    with pytest.raises(BenchmarkError, match="unrecognized arguments"), serve([*MOCK, "--bad"]):
        pass
