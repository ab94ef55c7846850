"""Finds the logits processors that are named at start-up. A request never names code."""

import inspect
import pkgutil
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any

from stretto.errors import ConfigError
from stretto.sampling.processor import LogitsProcessor

ENTRY_POINT_GROUP = "stretto.logits_processors"


def load_processor_classes(named: Iterable[Any]) -> list[type[LogitsProcessor]]:
    """Installed ones first, then the given classes and `"module:Class"` strings, each once."""
    points = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name)
    installed = [f"{point.module}:{point.attr}" for point in points]
    return list(dict.fromkeys(_load(entry) for entry in (*installed, *named)))


def _load(entry: Any) -> type[LogitsProcessor]:
    found = entry
    if isinstance(entry, str):
        if ":" not in entry:
            raise ConfigError(f"Name the logits processor {entry!r} as module:Class.")
        try:
            found = pkgutil.resolve_name(entry)
        except Exception as error:  # importing runs the user's code
            raise ConfigError(
                f"Cannot load the logits processor {entry!r}: {error}. "
                "Its module must be installed, or on PYTHONPATH."
            ) from error
    if not (isinstance(found, type) and issubclass(found, LogitsProcessor)):
        raise ConfigError(f"{entry!r} is not a subclass of stretto.logits.LogitsProcessor.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"The logits processor {found.__name__} must define {missing}.")
    return found
