"""A host takes its threads and its cache from the machine's limits, and shares its cores."""

import logging
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from stretto import machine
from stretto.config import EngineConfig
from stretto.errors import ConfigError
from stretto.stages.host import Host
from tests.support.models import FAMILIES, build_model
from tests.support.requests import make_request
from tests.support.stages import open_stage, run
from tests.test_machine import MEMINFO, quota1, version1, version2

LIMIT = 2**28
CONTAINERS = {
    "v1": version1(quota1("pod", 300000) | {"memory/pod/memory.limit_in_bytes": LIMIT}),
    "v2": version2({"pod/cpu.max": "300000 100000", "pod/memory.max": LIMIT}),
}


@contextmanager
def on_one_cpu():
    """As under `taskset`. The threads and processes that are started meanwhile stay there."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("version", CONTAINERS)
def test_a_containers_limits_size_the_threads_and_the_cache(tmp_path, monkeypatch, caplog, version):
    for name, content in (MEMINFO | CONTAINERS[version]).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    with caplog.at_level(logging.INFO, "stretto"):
        host = Host(EngineConfig("model"))
    assert (host.threads, host.ledger.budget_bytes) == (3, LIMIT // 2)
    assert "Threads: 3 (a container quota of 3 CPUs)" in caplog.text
    with pytest.raises(ConfigError, match=r"only 256\.0 MiB is free"):
        _ = Host(EngineConfig("model", cache_memory=LIMIT + 1)).ledger


def test_the_affinity_mask_sets_the_threads_and_the_log_shows_it(caplog):
    with on_one_cpu(), caplog.at_level(logging.INFO, "stretto"):
        assert Host(EngineConfig("model")).threads == 1
    assert "Threads: 1 (1 physical core of 1 allowed CPU)" in caplog.text


def test_threads_that_lose_their_core_to_a_busy_process_do_not_spin_for_each_other(tmp_path):
    """Processor time, unlike the clock, does not depend on what else the machine is running."""
    wide = FAMILIES["llama"].but(hidden_size=384, intermediate_size=1024)  # work for two threads
    folder, request = build_model(tmp_path, wide), make_request("a", [1] * 200, max_tokens=300)

    def processor_s(threads):
        stage, start_s = open_stage(folder, threads=threads), time.process_time()
        run(stage, [request])
        return time.process_time() - start_s

    with on_one_cpu():
        alone_s = processor_s(1)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                crowded_s = processor_s(2)
            finally:
                busy.kill()
    assert crowded_s < 5 * alone_s
