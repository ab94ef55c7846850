"""Gives each peer a virtual environment of its own, outside the source tree."""

import sys
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.processes import call

_TORCH = "torch==2.13.0"  # installed first, so that no other package chooses another


def environment_python(name: str, *packages: str) -> Path:
    """The interpreter of the environment `name`, which holds torch and `packages`."""

    def make(folder: Path) -> None:
        # The folder is moved afterwards. That breaks its scripts, but not `python -m`.
        call(sys.executable, "-m", "venv", folder)
        install = (folder / "bin" / "python", "-m", "pip", "install")
        call(*install, _TORCH)
        call(*install, *packages)

    return cached(f"{name}-venv", make) / "bin" / "python"
