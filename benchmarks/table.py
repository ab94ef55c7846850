"""Writes Markdown tables that also line up in a terminal."""

from collections.abc import Sequence

ABSENT = "-"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in (header, rule, *rows)
    )


def cell(value: float | None, spec: str) -> str:
    """A number in the format `spec`, or a dash for one that was not measured."""
    return ABSENT if value is None else format(value, spec)


def verdict(met: bool | None) -> str:
    """Whether a target was met, or a dash if that is unknown."""
    return ABSENT if met is None else "yes" if met else "NO"
