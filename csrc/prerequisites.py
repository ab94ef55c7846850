"""Prints the compiler that will build the core, or exits with a sentence on what to install.

CMake runs it, and so does `make` before there is an environment. So it must parse in Python 3.6.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

_LEAST_PYTHON = (3, 11)
_LEAST_GCC = 12  # the first with __builtin_shufflevector
_LEAST_CLANG = 14
_COMPILERS = ("c++", "g++", "clang++")

_PYTHON = "{}.{}".format(*sys.version_info)
_WANTED = f"Stretto needs gcc {_LEAST_GCC} or clang {_LEAST_CLANG} or later"
_INSTALL = "`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`"


def check_python(for_venv: bool) -> None:
    if sys.platform == "win32":
        sys.exit("Stretto does not run on Windows: install WSL 2, and Stretto inside it.")
    if sys.version_info < _LEAST_PYTHON:
        least = "{}.{}".format(*_LEAST_PYTHON)
        sys.exit(
            f"Stretto needs Python {least} or later, and {sys.executable} is {_PYTHON}: "
            f"install a newer one and name it, as in `make run PYTHON=python{least}`."
        )
    if for_venv and find_spec("ensurepip") is None:
        sys.exit(
            f"Stretto needs a virtual environment, and {sys.executable} cannot make one: "
            f"install its venv module, with `apt install python{_PYTHON}-venv`."
        )
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        sys.exit(
            f"Stretto needs Python's headers, and {headers} has no Python.h: install them, with "
            f"`apt install python{_PYTHON}-dev` or `dnf install python{_PYTHON}-devel`."
        )


def choose_compiler(named: str) -> str:
    """The one that was named, or else the first usual one that will do."""
    if named and not shutil.which(shlex.split(named)[0]):
        sys.exit(f"{_WANTED}, and CXX names {named}, which is missing: install it, or unset CXX.")
    found = [named] if named else [name for name in _COMPILERS if shutil.which(name)]
    if not found:
        sys.exit(f"{_WANTED}, and there is no C++ compiler: install one, with {_INSTALL}.")
    for compiler in found:
        if not _fault(compiler):
            return compiler
    sys.exit(
        f"{_WANTED}, and {found[0]} {_fault(found[0])}: install one, such as with "
        f"`apt install g++-{_LEAST_GCC}`, and name it, as in `export CXX=g++-{_LEAST_GCC}`."
    )


def _fault(compiler: str) -> str:
    macros = _preprocess(compiler, "", "-dM")
    clang = re.search(r"__clang_major__ (\d+)", macros)
    gcc = re.search(r"__GNUC__ (\d+)", macros)  # which clang defines too
    name, version, least = ("clang", clang, _LEAST_CLANG) if clang else ("gcc", gcc, _LEAST_GCC)
    if not version:
        return "does not work as either"
    if int(version[1]) < least:
        return f"is {name} {version[1]}"
    if not _preprocess(compiler, "#include <span>\n#include <numbers>\n", "-std=c++20"):
        return "has no C++20 library"
    return ""


def _preprocess(compiler: str, source: str, flag: str) -> str:
    """Empty if that fails."""
    command = [*shlex.split(compiler), flag, "-E", "-x", "c++", "-"]
    try:
        output = subprocess.check_output(command, input=source.encode(), stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return output.decode(errors="replace")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", action="store_true", help="an environment is still to be made")
    check_python(parser.parse_args().venv)
    print(choose_compiler(os.environ.get("CXX", "").strip()))
