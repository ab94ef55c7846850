"""Builds the check program in the ways that it is tested, and runs it."""

import functools
import platform
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest

from stretto.backends.native import _core

ROOT = Path(__file__).parents[2]
HOST = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
INSTALL = "Run `make system-packages` to install it."
_HUNG_S = 900

Digests = dict[str, dict[str, str]]  # by instruction set, then topic


@dataclass(frozen=True)
class Build:
    name: str
    compiler: str
    flags: str = ""
    only: tuple[str, ...] = ()  # the instruction sets beside portable; by default, all
    options: tuple[str, ...] = ()


def gcc(architecture):
    """The build that users get, cross-compiled if this machine is of the other architecture."""
    if architecture == HOST:
        return Build("gcc", "g++")
    options = ("-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={architecture}")
    compiler = f"{architecture}-linux-gnu-g++"
    if architecture == "aarch64":
        return Build("gcc-aarch64", compiler, "-static", (), options)
    # qemu has no AVX-512, and version 7.2 misreads some of the gathers that the vectoriser makes.
    return Build("gcc-x86_64", compiler, "-static -fno-tree-vectorize", ("avx2",), options)


def _sanitized(name, sanitizers, only):
    """Unoptimised, since optimising the instrumented tiles takes many minutes."""
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -gline-tables-only"
    return Build(name, "clang++", flags, only, ("-DCMAKE_CXX_FLAGS_RELEASE=-O0",))


EMULATED_SETS = ("emulated_avx512", "emulated_avx512_vnni", "emulated_avx512_bf16", "emulated_amx")
CLANG = Build("clang", "clang++", options=("-DSTRETTO_EMULATE=ON",))
# The instruction sets share their indexing, but for the size of a tile, and all of their threading.
BEST = _core.instruction_sets()[-1]
ADDRESS = _sanitized("address", "address,undefined", ("portable", BEST))
THREAD = _sanitized("thread", "thread", ("portable",))


def _find(program):
    return shutil.which(program) or pytest.fail(f"{program} is missing. {INSTALL}", pytrace=False)


def _call(*command, advice=""):
    done = subprocess.run(command, capture_output=True, text=True, timeout=_HUNG_S)
    if done.returncode != 0:
        words = " ".join(map(str, command))
        output = (done.stdout + done.stderr)[-6000:]
        pytest.fail(f"{output}\n`{words}` ended with {done.returncode}. {advice}", pytrace=False)
    return done.stdout


@functools.cache
def _program(build):
    """Warnings are errors. The folder is kept, so a later run compiles only what has changed."""
    folder = ROOT / "build" / "checks" / build.name
    cmake = _find("cmake")
    advice = f"Is a header or a library missing? {INSTALL}"
    _call(
        *(cmake, "-S", ROOT, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
        f"-DCMAKE_MAKE_PROGRAM={_find('ninja')}",
        f"-DCMAKE_CXX_COMPILER={_find(build.compiler)}",
        f"-DCMAKE_CXX_FLAGS=-Werror {build.flags}",
        f"-DSTRETTO_ONLY={';'.join(build.only)}",
        *build.options,
        advice=advice,
    )
    _call(cmake, "--build", folder, advice=advice)
    return folder / "check"


@functools.cache
def check(build, qemu=None, cpu=None) -> Digests:
    """Fails unless every check passes. `qemu` is an architecture, and `cpu` one of its models."""
    emulator = (_find(f"qemu-{qemu}"), "-cpu", cpu) if qemu else ()
    digests = defaultdict(dict)
    for line in _call(*emulator, _program(build)).splitlines():
        isa, topic, digest = line.split()
        digests[isa][topic] = digest
    return dict(digests)


def functions(build):
    return _call(_find("nm"), "--demangle", "--defined-only", _program(build)).splitlines()
