"""Finds how many cores and how much memory this process may really use."""

import os
import platform
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")
# The pool's threads claim work as they go, so a slower core still helps. Below this share of the
# fastest core's capacity, waiting for its last item costs more than it adds.
_SLOWEST_USEFUL_SHARE = 0.5
_ASSUMED_MEMORY_BYTES = 4 * 1024**3


class Threads(NamedTuple):
    """A thread count, and a phrase that says where it came from."""

    number: int
    reason: str


def default_threads() -> int:
    """One thread for each physical core that the process may use, within its CPU quota."""
    return _choose_threads().number


def describe_threads() -> str:
    """Where `default_threads` came from, such as "8 physical cores of 16 allowed CPUs"."""
    return _choose_threads().reason


def available_memory_bytes() -> int:
    """What the process can still take without swapping or passing a container's limit."""
    if (available := linux_memory_bytes(_ROOT)) is not None:
        return available
    if sys.platform == "win32":
        return _windows_memory_bytes()
    try:
        # macOS keeps nearly all memory in use as cache, so its count of free pages says little.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (OSError, ValueError):
        return _ASSUMED_MEMORY_BYTES


def linux_threads(root: Path, cpus: Collection[int]) -> Threads:
    """Chooses a thread count for the affinity mask `cpus`, from /sys and /proc under `root`."""
    capacities: dict[str, int] = {}  # by core, which is named by the list of its SMT siblings
    for cpu in cpus:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        core = _read(folder / "topology/thread_siblings_list") or str(cpu)
        capacities[core] = _read_number(folder / "cpu_capacity") or 1024
    slowest = max(capacities.values()) * _SLOWEST_USEFUL_SHARE
    cores = sum(capacity >= slowest for capacity in capacities.values())

    quota = min(_cpu_quotas(root), default=None)
    if quota is not None and quota < cores:
        # Rounded down: threads that overspend a quota are all stopped until its next period.
        return Threads(max(1, int(quota)), f"a container quota of {_count(quota, 'CPU')}")
    kind = "physical core" if cores == len(capacities) else "fast physical core"
    return Threads(cores, f"{_count(cores, kind)} of {_count(len(cpus), 'allowed CPU')}")


def linux_memory_bytes(root: Path) -> int | None:
    """The least room that /proc or any cgroup under `root` reports, or `None` if none does."""
    rooms = list(_cgroup_rooms_bytes(root))
    kibibytes = _read_table(root / "proc/meminfo")
    if "MemAvailable" in kibibytes:
        rooms.append(kibibytes["MemAvailable"] * 1024)
    elif "MemFree" in kibibytes:
        rooms.append((kibibytes["MemFree"] + kibibytes.get("Cached", 0)) * 1024)
    return max(0, min(rooms)) if rooms else None


def _choose_threads() -> Threads:
    if hasattr(os, "sched_getaffinity"):
        return linux_threads(_ROOT, os.sched_getaffinity(0))
    if sys.platform == "darwin":
        if cores := _sysctl("hw.perflevel0.physicalcpu"):
            return Threads(cores, _count(cores, "performance core"))
        if cores := _sysctl("hw.physicalcpu"):
            return Threads(cores, _count(cores, "physical core"))
    cpus = os.cpu_count() or 1
    if cpus > 2 and platform.machine().lower() in ("amd64", "x86_64"):
        return Threads(cpus // 2, f"half of {cpus} CPUs, assuming two to a core")
    return Threads(cpus, _count(cpus, "CPU"))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():  # no limit is "max" or "-1"
            yield int(quota) / int(period)


def _cgroup_rooms_bytes(root: Path) -> Iterator[int]:
    # The names of a limit and of the use, and the prefix of the totals in memory.stat.
    layouts = (
        ("memory.max", "memory.current", ""),
        ("memory.high", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for group in _cgroups(root, "memory"):
        for limit_name, use_name, prefix in layouts:
            if (limit := _read_number(group / limit_name)) is not None:
                stat = _read_table(group / "memory.stat")
                cache = sum(stat.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
                yield limit - max(0, (_read_number(group / use_name) or 0) - cache)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, since each one's limit binds."""
    paths: dict[str, str] = {}  # by controller; version 2 has the empty name
    for line in _read(root / "proc/self/cgroup").splitlines():
        names, _, path = line.partition(":")[2].partition(":")
        paths.update(dict.fromkeys(names.split(","), path))

    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        if source.startswith("cgroup2 "):
            own = PurePosixPath(paths.get("", "/"))
        elif source.startswith("cgroup ") and controller in source.split()[-1].split(","):
            own = PurePosixPath(paths.get(controller, "/"))
        else:
            continue
        # A container may have only its own part of the tree mounted.
        mounted, mount_point = mount.split()[3:5]
        parts = own.relative_to(mounted).parts if own.is_relative_to(mounted) else ()
        for depth in range(len(parts) + 1):
            yield root.joinpath(mount_point.lstrip("/"), *parts[:depth])


def _sysctl(name: str) -> int:
    import ctypes

    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


if sys.platform == "win32":

    def _windows_memory_bytes() -> int:
        import ctypes

        # MEMORYSTATUSEX as eight words: its size is in the first, and ullAvailPhys is the third.
        status = (ctypes.c_uint64 * 8)(64)
        known = ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2]) if known else _ASSUMED_MEMORY_BYTES


def _count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdecimal() else None


def _read_table(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
