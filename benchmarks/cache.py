"""Keeps what is slow to make, such as builds and model files, outside the source tree."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.command import progress


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home).absolute() / "stretto-bench"


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """The file or folder `name` in the cache, which `make` creates if it is absent.

    `make` writes to a path in a scratch folder, and the result moves into place when it is whole.
    """
    path = cache_root() / name
    if not path.exists():
        progress(f"Making {path}, once")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            make(draft)
            if not path.exists():  # another run may have been quicker
                draft.rename(path)
    return path
