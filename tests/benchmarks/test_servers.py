"""Starting, loading and stopping a server, with a mock in its place."""

import sys
from pathlib import Path

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.memory import peak_bytes
from benchmarks.servers import serve
from benchmarks.streams import complete_all
from benchmarks.timing import time_workload, warm_up
from benchmarks.workloads import WORKLOADS, make_requests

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


def test_a_refusal_shows_its_status_and_reason() -> None:
    with (
        serve([*MOCK, "--status=503"]) as mock,
        pytest.raises(BenchmarkError, match=r"503.*no room"),
    ):
        time_workload(mock.port, WORKLOADS["crowd"], seed=0)


def test_as_many_requests_are_open_as_there_are_clients() -> None:
    requests = make_requests(WORKLOADS["agents"], seed=0)
    with serve(MOCK) as server:
        answers = complete_all(server.port, requests, clients=3)
    assert [each.text for each in answers] == [" Paris" * each.output_tokens for each in requests]
    open_at_each_send = [
        sum(x.sent_s <= each.sent_s < x.ended_s for x in answers) for each in answers
    ]
    assert max(open_at_each_send) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a process's peak in /proc")
def test_peak_memory_counts_what_was_freed_before_it_was_read() -> None:
    with serve([*MOCK, "--touch-bytes=100000000"]) as server:
        assert 100e6 < peak_bytes(server.program) < 150e6
