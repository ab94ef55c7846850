"""Opens the cores with the best instruction set that they have, or that `STRETTO_ISA` names."""

import os

from stretto.backends.native import _core
from stretto.errors import ConfigError


def choose_isa() -> str:
    available = _core.instruction_sets()
    isa = os.environ.get("STRETTO_ISA") or available[-1]
    if isa not in available:
        raise ConfigError(
            f"STRETTO_ISA is {isa!r}, but this processor runs only: {', '.join(available)}."
        )
    return isa


def open_device(isa: str, threads: int) -> _core.Device:
    try:
        return _core.Device(isa, threads)
    except RuntimeError as error:
        raise ConfigError(f"Cannot start {threads} threads: {error}. Ask for fewer.") from error
