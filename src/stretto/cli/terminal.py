"""Prints a model's text, which must never be able to give a terminal orders."""

import sys

# Every control character but tab and newline. Without ESC or CSI, a sequence is plain text.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def show(text: str) -> None:
    """Writes to standard output at once, with `?` for what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.translate(_CONTROLS).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()
