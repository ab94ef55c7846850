"""A machine that cannot build the core is told, in one sentence, what to install."""

import re
import shutil
import sys

import pytest

from tests.install.environments import ROOT, attempt, call

COMPILER = shutil.which("c++")
OLD_GCC = "-U__clang_major__ -U__GNUC__ -D__GNUC__=11"
OLD_CLANG = "-U__clang_major__ -D__clang_major__=13"
WANTED = "Stretto needs gcc 12 or clang 14 or later, and "


@pytest.fixture
def programs(tmp_path):
    """A folder to be the whole PATH. It has no compiler."""
    (folder := tmp_path / "programs").mkdir()
    for name in ("find", "make", "uname"):
        (folder / name).symlink_to(shutil.which(name))
    write_program(folder / "python3", sys.executable)
    return folder


def write_program(path, command):
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


def refusal_of_make(programs, **variables):
    """It must be all that is said, but for make's own last line, and leave nothing behind."""
    (clone := programs.parent / "clone").mkdir()
    for name in ("Makefile", "pyproject.toml", "CMakeLists.txt", "csrc"):
        (clone / name).symlink_to(ROOT / name)
    variables = {"PATH": str(programs), "PYTHON": "python3", "CXX": "", **variables}
    done = attempt(programs / "make", "run", cwd=clone, **variables)
    assert (done.returncode, done.stdout, (clone / ".venv").exists()) == (2, "", False)
    sentence, _ = done.stderr.splitlines()
    return sentence


def test_no_compiler(programs):
    sentence = refusal_of_make(programs)
    assert sentence.startswith(f"{WANTED}there is no C++ compiler: install one, with `apt install")


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        (f"{COMPILER} {OLD_GCC}", "is gcc 11"),
        (f"{COMPILER} {OLD_CLANG}", "is clang 13"),
        (f"{COMPILER} -nostdinc++", "has no C++20 library"),
        (shutil.which("false"), "does not work as either"),
    ],
)
def test_a_compiler_that_will_not_do(programs, command, fault):
    write_program(programs / "g++", command)
    assert refusal_of_make(programs).startswith(f"{WANTED}g++ {fault}: install one")


def test_a_named_compiler_is_not_replaced(programs):
    write_program(programs / "g++", COMPILER)
    assert refusal_of_make(programs, CXX="g++-99").startswith(f"{WANTED}CXX names g++-99, which")


def test_an_old_compiler_is_passed_over_for_one_that_will_do(programs):
    write_program(programs / "c++", f"{COMPILER} {OLD_GCC}")
    write_program(programs / "clang++", COMPILER)
    script = ROOT / "csrc" / "prerequisites.py"
    assert call(sys.executable, script, cwd=programs, PATH=str(programs), CXX="") == "clang++\n"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("sys.version_info = (3, 10, 13)", r"Python 3\.11 or later, and \S+ is 3\.10: install"),
        ("sys.modules['ensurepip'] = None", r"`apt install python3\.\d+-venv`\.$"),
        (
            "sysconfig.get_path = lambda *_: '/none'",
            r"no Python\.h.*`apt install python3\.\d+-dev`",
        ),
    ],
)
def test_a_python_that_will_not_do(programs, tmp_path, damage, words):
    (tmp_path / "sitecustomize.py").write_text(f"import sys, sysconfig\n{damage}\n")
    assert re.search(words, refusal_of_make(programs, PYTHONPATH=str(tmp_path)))


def test_no_python(programs):
    (programs / "python3").unlink()
    assert "Python 3.11 or later, and python3 is missing: install it" in refusal_of_make(programs)


@pytest.mark.slow
def test_pip_shows_the_sentence_as_the_one_error(programs, sdist, empty):
    """This PATH has no CMake either, so the build has to bring its own."""
    command = ("pip", "install", "--no-deps", "--no-cache-dir", sdist)
    done = empty.attempt(*command, PATH=str(programs), CXX="")
    said = done.stdout + done.stderr
    assert (done.returncode, said.count("CMake Error"), "Traceback" in said) == (1, 1, False), said
    assert re.search(f"^ *{WANTED}there is no C.. compiler: .*--install`.$", said, re.MULTILINE)
