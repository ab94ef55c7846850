"""Prints for the user. A model's text must never be able to give a terminal orders."""

import sys
from typing import TextIO

# Every control character but tab and newline. Without ESC or CSI, a sequence is plain text.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def show(text: str, file: TextIO | None = None) -> None:
    """Writes at once, by default to standard output, with `?` for what its encoding lacks."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    file.write(text.translate(_CONTROLS).encode(encoding, "replace").decode(encoding))
    file.flush()


def note(text: str) -> None:
    """A line of Stretto's own, which stays out of a file that the answers go to."""
    print(text, file=sys.stderr, flush=True)
