"""The native device picks its instruction set, frees the GIL, and rests when it has no work."""

import platform
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from stretto.backends.native import _core
from stretto.backends.native.backend import NativeBackend
from stretto.backends.registry import open_backend
from stretto.backends.weights import Linear
from stretto.errors import ConfigError
from tests.backends.harness import assert_same_bits, normal, pack

PATIENCE_S = 60  # only a failing test waits this long
# What each instruction set needs beyond the one before it, by the names that Linux gives.
AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
NEEDS = {
    "x86_64": {
        "avx2": AVX2,
        "avx_vnni": AVX2 | {"avx_vnni"},
        "avx512": AVX512,
        "avx512_vnni": AVX512 | {"avx512_vnni"},
        "avx512_bf16": AVX512 | {"avx512_vnni", "avx512_bf16"},
        "amx": AVX512 | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_int8", "amx_bf16"},
    },
    "aarch64": {"neon": {"asimddp"}},
}


def product(backend):
    weights = Linear(pack(backend, [normal(256, 256)], "q8"))
    return backend.compile(lambda ops, x: ops.linear(x, weights), [256])


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        if condition():
            return True
        time.sleep(0.001)
    return False


def test_the_instruction_sets_are_those_that_the_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = [isa for isa, needs in NEEDS[platform.machine()].items() if needs <= flags]
    assert _core.instruction_sets() == ["portable", *wanted]


def test_the_best_instruction_set_is_the_default(monkeypatch):
    best = f"native {_core.instruction_sets()[-1]}"
    monkeypatch.setenv("STRETTO_ISA", "")
    assert NativeBackend(1).name == best
    monkeypatch.delenv("STRETTO_ISA")
    assert NativeBackend(1).name == best


def test_stretto_isa_chooses_another_and_the_identity_says_so(native, single, isa):
    assert native.name == f"native {isa}"
    assert native.identity.startswith(f"native {isa},")
    assert native.identity == single.identity


def test_an_instruction_set_that_cannot_run_here_is_refused(monkeypatch):
    foreign = "neon" if platform.machine() == "x86_64" else "avx2"
    monkeypatch.setenv("STRETTO_ISA", foreign)
    with pytest.raises(ConfigError, match=f"'{foreign}'.*{', '.join(_core.instruction_sets())}"):
        NativeBackend(1)
    with pytest.raises(ValueError, match="cannot run"):
        _core.Device(foreign, 1)


def test_the_torch_device_without_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "stretto.backends.torch.backend")
    with pytest.raises(ConfigError, match="`torch` extra"):
        open_backend("torch", 1)


@pytest.mark.parametrize("call", ["run", "matrix", "argmax", "draw", "score"])
def test_the_gil_is_free_during(call):
    """With switching off, the other thread can only run while this one has let the GIL go."""
    device, x = _core.Device("portable", 1), normal(64, 4096)
    program, whole = _core.Program(device, [4096, 4096], 1, []), _core.View(0, 0, 4096)
    program.add(_core.View(1, 0, 4096), whole, whole)
    out, f32 = np.empty_like(x), _core.Format.f32
    work = {
        "run": lambda: program.run(out, [x], [], [], [], []),
        "matrix": lambda: device.matrix([(x, f32, False)], 4096, None, False),
        "argmax": lambda: device.argmax(x),
        "draw": lambda: device.draw(x, [0], [0], [0.9], [0.5]),
        "score": lambda: device.score(x, [0] * 64, [1] * 64),
    }[call]
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval, deadline = sys.getswitchinterval(), time.monotonic() + PATIENCE_S
    sys.setswitchinterval(10 * PATIENCE_S)
    try:
        other.start()
        go.set()
        while not ran and time.monotonic() < deadline:
            work()
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_callers_on_several_threads_take_turns(native):
    compiled, inputs = product(native), [normal(rows, 256) for rows in range(1, 60)]
    wanted = [compiled(None, x) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        got = list(callers.map(lambda x: compiled(None, x), inputs))
    assert_same_bits(np.concatenate(got), np.concatenate(wanted))


def test_idle_threads_sleep_and_end_with_their_back_end():
    before = thread_ids()
    backend = NativeBackend(3)
    workers = thread_ids() - before
    assert len(workers) == 2
    compiled = product(backend)
    compiled(None, normal(64, 256))
    assert backend.compute_s > 0

    def activity():
        threads = [psutil.Process(worker) for worker in workers]
        return [(thread.status(), thread.num_ctx_switches()) for thread in threads]

    def never_woken():
        first = activity()
        time.sleep(0.3)
        return first == activity() and all(state == psutil.STATUS_SLEEPING for state, _ in first)

    assert eventually(never_woken)
    del backend, compiled
    assert eventually(lambda: not workers & thread_ids())
