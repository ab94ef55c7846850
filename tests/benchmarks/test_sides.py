"""The checks that a peer runs as it is said to, with stand-ins for the peers."""

from pathlib import Path

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.hardware import AVX2, NATIVE
from benchmarks.openvino.peer import open_pipeline
from benchmarks.sides import loaded_features

LOG = "starting\nsystem_info: n_threads = 2 | CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | FMA = 1 |"


def test_an_avx2_peer_may_have_loaded_no_wider_kernels() -> None:
    assert loaded_features(LOG, AVX2) == ["AVX", "AVX2"]
    assert loaded_features(f"{LOG} AVX_VNNI = 1 |", NATIVE) == ["AVX", "AVX2", "AVX_VNNI"]
    with pytest.raises(BenchmarkError, match="AVX_VNNI"):
        loaded_features(f"{LOG} AVX_VNNI = 1 |", AVX2)


def test_a_peer_without_vector_kernels_is_no_peer() -> None:
    with pytest.raises(BenchmarkError, match="native kernels"):
        loaded_features("system_info: n_threads = 2 | CPU : SSE3 = 1 |", NATIVE)


def test_openvino_is_not_run_without_unshare(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BenchmarkError, match="telemetry"), open_pipeline(tmp_path, 2, "any"):
        pass
