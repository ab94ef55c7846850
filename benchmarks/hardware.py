"""Names the machine that a figure was measured on."""

import platform
from pathlib import Path

import psutil

NATIVE = "native"  # the instruction set of a side that may use all that the processor has
AVX2 = "avx2"

_CPUINFO = Path("/proc/cpuinfo")
# The instruction sets that decide which kernels either side runs.
_FEATURES = "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 amx_int8 asimddp i8mm sve".split()  # noqa: SIM905


def describe_cpu() -> str:
    """The processor's name and vector features, such as `AMD EPYC (avx2, avx512f)`."""
    lines = _CPUINFO.read_text().splitlines() if _CPUINFO.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    flags = (fields.get("flags") or fields.get("Features") or "").split()
    features = ", ".join(feature for feature in _FEATURES if feature in flags)
    return f"{name} ({features})" if features else name


def describe_machine() -> str:
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{describe_cpu()}, {psutil.cpu_count()} CPUs, {memory_gib:.0f} GiB, {platform.system()}"
