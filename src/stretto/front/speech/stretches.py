"""Cuts a window's tokens at their timestamps, and finds where the next window must begin."""

from typing import NamedTuple


class Stretch(NamedTuple):
    """Its times count timestamps from the window's start."""

    start: int
    end: int
    token_ids: list[int]  # with its timestamps


def cut(token_ids: list[int], first_id: int, length: int) -> tuple[list[Stretch], int]:
    """Returns the stretches to keep of a window that is `length` long, and how far they reach.

    Whisper opens, and does not close, a stretch that runs past the window. That one is left to
    the next window, which begins where the one before it ended.
    """
    stretches: list[Stretch] = []
    opened: list[int] = []
    for token_id in token_ids:
        opened.append(token_id)
        if token_id >= first_id and len(opened) > 1:
            stretches.append(Stretch(opened[0] - first_id, token_id - first_id, opened))
            opened = []
    reach = length
    if opened and stretches:
        reach = min(stretches[-1].end, length)
    elif opened:  # another window would begin at the same place, and do no better
        stretches.append(Stretch(opened[0] - first_id, length, opened))
    return [s._replace(end=min(s.end, length)) for s in stretches if s.start < length], reach
