"""Choosing the device, and sizing the weights and the cache by its memory."""

import asyncio
import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import torch

from stretto.backends import registry
from stretto.backends.gpu import probe
from stretto.backends.gpu.device import Device
from stretto.config import EngineConfig, format_bytes
from stretto.errors import ConfigError, ModelError
from stretto.server.demand.memory import measure_room
from stretto.startup import Fleet
from tests.server.harness import ROOT
from tests.support.stages import open_stage


def pretend(
    monkeypatch, *, gpus=1, status=0, has_cuda=True, capability=(9, 0), lacks=(), triton="3.6.0"
):
    def load(name):
        if gpus is None:
            raise OSError(name)
        return SimpleNamespace(cuInit=lambda flags: status, cuDeviceGetCount=count)

    def count(reference):
        reference._obj.value = gpus
        return 0

    monkeypatch.setattr(probe, "ctypes", SimpleNamespace(**vars(probe.ctypes) | {"CDLL": load}))
    monkeypatch.setattr(probe, "find_spec", lambda name: None if name in lacks else name)
    monkeypatch.setattr(probe.shutil, "which", lambda name: None if "gcc" in lacks else name)
    monkeypatch.setattr("importlib.metadata.version", lambda name: triton)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"gpus": None}, "there is no NVIDIA driver"),
        ({"gpus": 0}, "the NVIDIA driver finds no GPU"),
        ({"status": 100}, "CUDA error 100"),
        ({"lacks": ["triton"]}, "Python lacks triton, which Stretto's `torch` extra installs"),
        ({"triton": "3.2.0+git1"}, "Triton is 3.2, and the kernels need 3.6"),
        ({"lacks": ["gcc"]}, "Triton needs a C compiler"),
        ({"has_cuda": False}, "has no CUDA that works with this driver"),
        ({"capability": (7, 5)}, "the Tesla T4 has compute capability 7.5"),
    ],
)
def test_auto_says_why_it_takes_the_cpu_and_cuda_is_refused(monkeypatch, caplog, machine, reason):
    pretend(monkeypatch, **machine)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(logging.getLogger("stretto"), "propagate", True)
    with caplog.at_level(logging.INFO, "stretto"):
        assert registry.open_backend("auto", 1).name.startswith("native")
    assert "Device: cpu, since" in caplog.text
    assert reason in caplog.text
    with pytest.raises(ConfigError, match=reason):
        registry.open_backend("cuda", 1)


def test_auto_takes_a_gpu(monkeypatch):
    pretend(monkeypatch)
    assert registry.open_backend("auto", 1).name.startswith("cuda on")


def test_without_a_gpu_auto_imports_no_torch():
    script = "import sys, stretto.backends.registry as r; r.open_backend('auto', 1)\n"
    script += "assert not {'torch', 'triton'} & sys.modules.keys()"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], check=True, env=hidden)


def test_the_cache_is_sized_from_the_devices_memory(small_model, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda device: 10 * 2**20)
    stage = open_stage(small_model(), device="cuda", cache_memory=None)
    assert stage.info.cache_bytes == 9 * 2**20
    with pytest.raises(ConfigError, match=r"11\.0 MiB, but only 10\.0 MiB is free"):
        open_stage(small_model(), device="cuda", cache_memory="11MiB")


def test_models_on_demand_are_fitted_to_the_devices_memory(small_model, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda device: 2**25)
    stats = open_stage(small_model(), device="cuda").stats()
    stage = SimpleNamespace(failure=None, last_stats=lambda: stats)
    fleet = Fleet.__new__(Fleet)
    fleet._keeper, fleet._stages = (
        SimpleNamespace(count=AsyncMock(), has_one_cache=True),
        {"model": stage},
    )
    assert asyncio.run(measure_room(fleet, EngineConfig(""))).free_bytes == 2**25


def test_a_model_that_does_not_fit_is_refused_with_both_numbers(small_model, monkeypatch):
    needed, taken = open_stage(small_model(), device="cuda").info.weight_bytes, []
    empty = Device.empty
    monkeypatch.setattr(Device, "free_bytes", lambda device: 200 * 1024)
    monkeypatch.setattr(Device, "empty", lambda *a, **k: taken.append(empty(*a, **k)) or taken[-1])
    with pytest.raises(ModelError, match=r"the GPU has 200\.0 KiB free") as refusal:
        open_stage(small_model(), device="cuda")
    vectors = 5 * 72 * 4
    assert f"needs {format_bytes(needed - vectors)}" in str(refusal.value)
    assert 0 < sum(each.nbytes for each in taken) <= 200 * 1024


# A GPU machine may have only torch, Triton, transformers, and what those need.
_WITHOUT_THE_REST = """
import sys
for name in (
    "stretto.backends.native._core msgspec gguf llguidance av starlette uvicorn pytest peft PIL "
    "soundfile soxr psutil prometheus_client hypothesis accelerate"
).split():
    sys.modules[name] = None
"""


@pytest.mark.slow
def test_gpu_check_needs_few_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_WITHOUT_THE_REST)
    only = ["exact: whisper", "oracle: qwen3_vl", "op: adapters", "type: Q4_K", "BertModel"]
    command = [sys.executable, "-m", "tests.gpu", "--shapes", "tiny", "--only", *only]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert "5 of 5 checks passed" in done.stdout
    assert "tiny, 3 streams" in done.stdout
