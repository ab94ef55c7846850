"""The targets and verdicts of the serving benchmark, and the report made from saved results."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import report, results
from benchmarks.bandwidth import Bandwidth
from benchmarks.command import OPENVINO, PEER, STRETTO
from benchmarks.comparison import Comparison, comparison_table, contests
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import AVX2, NATIVE
from benchmarks.latency import Latency, Throughput, Wait
from benchmarks.memory import PeakMemory
from benchmarks.perplexity import Perplexity
from benchmarks.rounds import Run
from benchmarks.serving import settings_to_try
from benchmarks.timing import Timing

SETUP = ("a machine", 2, "smollm2", "Q4_0")
SECONDS = {STRETTO: [2.0, 9.0, 1.0], PEER: [3.0, 2.5, 30.0], OPENVINO: [2.4, 2.4, 2.4]}


def comparison(workload: str, seconds: dict[str, list[float]] = SECONDS) -> Comparison:
    runs = [
        Run(side, "-c 1", seed, Timing(each, 10, 0, output_tokens=100))
        for side in seconds
        for seed, each in enumerate(seconds[side])
    ]
    return Comparison(*SETUP, workload, NATIVE, {side: side for side in seconds}, runs)


def ratio_target_met(each: Comparison, peer: str) -> list[str]:
    row = comparison_table([each], peer).splitlines()[-1]
    return [cell.strip() for cell in row.split("|")[6:9]]


def test_the_ratio_of_medians_is_held_against_the_target_of_the_model_peer_and_kernels() -> None:
    solo, crowd = comparison("solo"), comparison("crowd")
    assert ratio_target_met(solo, PEER) == ["1.50", "2.00", "NO"]
    assert ratio_target_met(replace(solo, model="1b"), PEER) == ["1.50", "1.15", "yes"]
    assert ratio_target_met(replace(crowd, isa=AVX2), PEER) == ["1.50", "1.00", "yes"]
    assert ratio_target_met(solo, OPENVINO) == ["1.20", "1.00", "yes"]
    assert ratio_target_met(crowd, OPENVINO) == ["1.20", "1.30", "NO"]


@pytest.mark.parametrize(
    ("read_gb_s", "expected"), [(5.0, ["1.35", "yes"]), (6.0, ["1.62", "NO"]), (50, ["2.00", "NO"])]
)
def test_nine_tenths_of_the_bandwidth_is_enough(read_gb_s: float, expected: list[str]) -> None:
    at_5_gb_s = replace(comparison("solo"), bandwidth=Bandwidth(10**8, read_gb_s))
    assert ratio_target_met(at_5_gb_s, PEER)[1:] == expected


def test_a_ratio_from_a_busy_machine_has_no_verdict_and_settles_no_setting() -> None:
    busy = comparison("long", {STRETTO: [1.0], PEER: [90.0]})
    busy.runs[1] = replace(busy.runs[1], timing=Timing(90.0, 10, 0, 100, spare_cores=-0.8))
    assert ratio_target_met(busy, PEER)[-1] == "disturbed"
    assert settings_to_try(PEER, ("-c 2", "-c 1"), [busy]) == ["-c 2", "-c 1"]


def test_a_newer_run_replaces_only_the_contests_that_it_has_both_sides_of() -> None:
    first = comparison("long")
    again = comparison("long", {STRETTO: [1.0], PEER: [4.0]})
    alone = comparison("long", {STRETTO: [0.5]})
    assert contests([first, again, alone]) == {(PEER, NATIVE): [again], (OPENVINO, NATIVE): [first]}


def test_a_setting_that_won_before_is_the_only_one_tried() -> None:
    assert settings_to_try(PEER, ("-c 2", "-c 1"), [comparison("long")]) == ["-c 1"]
    assert settings_to_try(PEER, ("-c 2", "-c 3"), [comparison("long")]) == ["-c 2", "-c 3"]


def test_the_report_joins_files(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    first, second, plot = tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "speed.svg"
    solo = replace(comparison("solo"), bandwidth=Bandwidth(10**8, 10.0))
    results.append(first, solo)
    results.append(first, Latency(*SETUP, [Wait(0.1, 3.0), Wait(0.26, 3.0), Wait(0.1, 3.0)]))
    results.append(second, Throughput(*SETUP, [16, 32, 64], [[100.0], [200.0], [90.0]]))
    results.append(second, Perplexity(*SETUP, 4, 99.4, 100.0, 9, 0))
    results.append(second, PeakMemory(*SETUP, 400_000_000, 500_000_000, 749_000_000))
    assert results.read([first, second], Comparison) == [solo]

    report.main([str(first), str(second), "--plot", str(plot)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "| 100 | 10.0 | 50% |" in printed
    assert "| 0.260 | 0.25 | NO |" in printed
    assert "| 64 | 90 | 90 to 90 | 0.90 | 0.45 | NO |" in printed
    assert "| -0.60% | 0 of 9 | NO |" in printed
    assert "| 400 | 500 | 749 | 750 | yes |" in printed
    assert ">1.50<" in plot.read_text()


def test_a_file_of_something_else_is_refused_by_name(tmp_path: Path) -> None:
    (tmp_path / "notes.json").write_text("[1, 2]\n")
    with pytest.raises(BenchmarkError, match=r"notes\.json"):
        results.read([tmp_path / "notes.json"], Comparison)
