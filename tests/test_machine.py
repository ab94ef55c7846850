"""Threads and memory follow the cores and limits that a fake /sys and /proc describe."""

import os
import sys

import psutil
import pytest

from stretto import machine
from stretto.machine import linux_memory_bytes, linux_threads

GIB = 1024**3
MEMINFO = {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {16 * 1024**2} kB"}


@pytest.fixture
def root(tmp_path):
    def build(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return build


def cpus(name, values):
    return {f"sys/devices/system/cpu/cpu{i}/{name}": value for i, value in enumerate(values)}


def version2(files, group="/pod/app"):
    return {
        "proc/self/cgroup": f"0::{group}",
        "proc/self/mountinfo": "21 1 8:1 / / rw - ext4 /dev/sda rw\n"
        "30 21 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
    } | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}


def version1(files, mounted="/"):
    return {
        "proc/self/cgroup": "5:cpuset:/\n4:memory:/pod/app\n3:cpu,cpuacct:/pod/app",
        "proc/self/mountinfo": "\n".join(
            f"31 21 0:27 {mounted} /sys/fs/cgroup/{names} ro - cgroup cgroup rw,{names}"
            for names in ("cpuset", "cpu,cpuacct", "memory")
        ),
    } | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}


def quota1(folder, quota_us):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota_us,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
    }


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (range(6), (4, "4 physical cores of 6 allowed CPUs")),
        ([0, 2], (1, "1 physical core of 2 allowed CPUs")),
        ([2, 3], (2, "2 physical cores of 2 allowed CPUs")),
    ],
)
def test_siblings_in_the_mask_count_once(root, mask, expected):
    siblings = cpus("topology/thread_siblings_list", ["0,2", "1,3", "0,2", "1,3", "4", "5"])
    assert linux_threads(root(siblings), mask) == expected


def test_far_slower_cores_count_only_when_the_mask_has_no_others(root):
    phone = root(cpus("cpu_capacity", [300, 300, 300, 800, 1024]))
    assert linux_threads(phone, range(5)) == (2, "2 fast physical cores of 5 allowed CPUs")
    assert linux_threads(phone, range(3)).number == 3


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (version2({"pod/app/cpu.max": "max 100000"}), 8),
        (version2({"pod/app/cpu.max": "1600000 100000"}), 8),
        (version2({"pod/app/cpu.max": "50000 100000"}), 1),
        (version2({"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "150000 50000"}), 3),
        (version2({"other/cpu.max": "100000 100000"}), 8),
        (version2({"cpu.max": "200000 100000"}, group="/"), 2),
        (version1(quota1("pod/app", -1)), 8),
        (version1(quota1("pod/app", -1) | quota1("pod", 300000)), 3),
        (version1(quota1(".", 200000), mounted="/pod/app"), 2),
    ],
)
def test_the_tightest_quota_above_the_process_caps_the_threads(root, files, threads):
    assert linux_threads(root(files), range(8)).number == threads


def test_a_quota_is_rounded_down_and_named(root):
    limited = root(version2({"pod/cpu.max": "250000 100000"}))
    assert linux_threads(limited, range(8)) == (2, "a container quota of 2.5 CPUs")


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 16),
        (version2({"pod/app/memory.max": "max", "pod/app/memory.current": GIB}), 16),
        (version2({"pod/app/memory.max": 8 * GIB, "pod/memory.high": 4 * GIB}), 4),
        (version2({"pod/app/memory.max": GIB, "pod/app/memory.current": 2 * GIB}), 0),
        (
            version2(
                {
                    "pod/memory.max": 8 * GIB,
                    "pod/memory.current": 7 * GIB,
                    "pod/memory.stat": f"shmem {GIB}\nactive_file {GIB}\ninactive_file {3 * GIB}",
                }
            ),
            5,
        ),
        (version1({"memory/pod/app/memory.limit_in_bytes": 2**63 - 4096}), 16),
        (
            version1(
                {
                    "memory/memory.limit_in_bytes": 4 * GIB,
                    "memory/memory.usage_in_bytes": 3 * GIB,
                    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
                },
                mounted="/pod/app",
            ),
            3,
        ),
    ],
)
def test_memory_is_the_tightest_limit_less_what_cannot_be_reclaimed(root, files, gibibytes):
    assert linux_memory_bytes(root(MEMINFO | files)) == gibibytes * GIB


def test_this_machine_gets_numbers_within_what_it_has():
    assert 1 <= machine.default_threads() <= psutil.cpu_count()
    assert 0 < machine.available_memory_bytes() <= psutil.virtual_memory().total


def test_a_mac_uses_its_performance_cores_and_half_of_its_memory(monkeypatch, tmp_path):
    half = psutil.virtual_memory().total // 2
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_sysctl", {"hw.perflevel0.physicalcpu": 6}.get)
    assert (machine.default_threads(), machine.describe_threads()) == (6, "6 performance cores")
    assert machine.available_memory_bytes() == pytest.approx(half, rel=0.01)
