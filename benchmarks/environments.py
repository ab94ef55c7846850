"""Gives each peer a virtual environment of its own, outside the source tree."""

import sys
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.processes import call

_TORCH = "torch==2.13.0"  # installed first, so that no other package chooses another


def environment_python(name: str, *packages: str, torch: bool = True) -> Path:
    """The interpreter of the environment `name`, which holds `packages`."""

    def make(folder: Path) -> None:
        # The folder is moved afterwards. That breaks its scripts, but not `python -m`.
        call(sys.executable, "-m", "venv", folder)
        install = (folder / "bin" / "python", "-m", "pip", "install")
        if torch:
            call(*install, _TORCH)
        call(*install, *packages)

    return cached(f"{name}-venv", make) / "bin" / "python"
