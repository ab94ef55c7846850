"""Checks the adapter that a request names, and tells it from others by its content alone."""

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from stretto.engine.request import AdapterSource
from stretto.errors import ModelError, RequestError
from stretto.loading.adapter import ADAPTER_FILES, read_adapter
from stretto.params import LoRARequest

_REMEMBERED = 1024
_CLOCK_TICK_S = 0.05  # file times move in steps of less than this, unless they are whole seconds


class AdapterChecker:
    """Any thread may call it. A folder is read again only when its files have changed."""

    def __init__(self, adaptable: Mapping[str, tuple[int, int]], named: Mapping[str, str]) -> None:
        """Raises `ModelError` if one of the folders in `named` cannot be used."""
        self.named = {name: Path(folder).absolute() for name, folder in named.items()}
        self._adaptable = adaptable
        self._sources: dict[object, AdapterSource] = {}  # oldest first
        self._reading = threading.Lock()  # so that a burst of requests reads a new folder once
        for folder in self.named.values():
            self._source(folder)

    def find(self, asked: object) -> AdapterSource | None:
        """Takes a `LoRARequest`, a name that was given at start-up, or `None` for no adapter."""
        if asked is None:
            return None
        if isinstance(asked, LoRARequest):
            return self.check(Path(asked.lora_path).absolute(), "lora_request")
        if isinstance(asked, str) and asked in self.named:
            return self.check(self.named[asked], "lora_request")
        raise RequestError(
            "lora_request must be a LoRARequest, or one of the names given in lora "
            f"({', '.join(self.named) or 'there are none'}), but is {asked!r:.80}.",
            "lora_request",
        )

    def check(self, folder: Path, field: str) -> AdapterSource:
        """Raises a `RequestError` that blames `field` if the folder cannot be used."""
        try:
            return self._source(folder)
        except ModelError as error:
            raise RequestError(str(error), field) from error

    def _source(self, folder: Path) -> AdapterSource:
        version = _version(folder)
        if source := self._sources.get(version):
            return source
        with self._reading:
            if source := self._sources.get(version):
                return source
            source = AdapterSource(str(folder), read_adapter(folder, self._adaptable).digest)
            if version is not None:
                if len(self._sources) == _REMEMBERED:
                    del self._sources[next(iter(self._sources))]
                self._sources[version] = source
            return source


def _version(folder: Path) -> object | None:
    """A value that any write to the folder's files will change, or `None` if there is none yet."""
    try:
        files = [(folder / name).stat() for name in ADAPTER_FILES]
    except (OSError, ValueError):
        return None
    if any(map(_is_fresh, files)):
        return None
    return folder, *((f.st_dev, f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in files)


def _is_fresh(file: os.stat_result) -> bool:
    """Whether a second write could still be given the same time as the last."""
    tick_s = _CLOCK_TICK_S if file.st_ctime_ns % 10**9 else 2
    return abs(time.time() - file.st_ctime) < tick_s
