"""Cuts a window's tokens at their timestamps, and finds where the next window must begin."""

import math
from typing import NamedTuple

import numpy as np

from stretto.media.log_mel import HOP, RATE, Samples
from stretto.models.whisper import FRAMES_PER_POSITION

TICK = HOP * FRAMES_PER_POSITION  # samples from one timestamp to the next

# Whisper makes up words for silence, and puts its first timestamp within a second whenever the
# speech begins. So a window starts just before the first sound above this level: 60 dB down.
_SILENCE = 1e-3
_LEAD = 10 * TICK
_LONGEST_LEAD = RATE

# A timestamp often falls inside a word, which a window that began there would lose or repeat.
_SEARCH = 20 * TICK  # to either side, for a pause
_GAP = 4 * TICK  # between two words
_PAUSE = 8 * TICK  # between two phrases
_PAUSE_DECIBELS = 15  # below the window's level
_MOST_READ_AGAIN = 8 * RATE  # to begin at a pause
_DECIBELS_A_SECOND = 30  # by which a pause must be quieter, for being further off

_SHORTEST = RATE  # of a window that is halved. More tokens than fit in that are not speech.


class Stretch(NamedTuple):
    """Its times count samples from the window's start."""

    start: int
    end: int
    token_ids: list[int]  # with its timestamps


def leading_silence(window: Samples) -> int:
    """How many samples to pass over, if any."""
    sounding = np.abs(window) > _SILENCE
    first = int(sounding.argmax())
    if not sounding[first]:
        return len(window)
    return (first - _LEAD) // TICK * TICK if first > _LONGEST_LEAD else 0


def cut(
    token_ids: list[int], first_id: int, window: Samples, *, is_last: bool, is_cut_short: bool
) -> tuple[list[Stretch], int]:
    """Returns the stretches to keep, and how many of the window's samples are done with.

    Whisper opens, and does not close, a stretch that runs past the window. That one is left to
    the next window, which begins in the pause before it.
    """
    length = len(window)
    *stretches, rest = _split(token_ids, first_id, length)
    if not stretches:  # another window would begin at the same place, and do no better
        return [rest] if rest.token_ids else [], length
    goes_on = is_cut_short or bool(rest.token_ids)
    if not (is_last or goes_on) and len(stretches) > 1 and stretches[-1].end > length - _GAP:
        stretches.pop()  # the window's end closed it, perhaps inside a word
        goes_on = True
    stretches = [stretch for stretch in stretches if stretch.start < length]
    if not stretches or stretches[-1].end == length or (is_last and not goes_on):
        return stretches, length
    if not goes_on:  # a word may have just begun, too late to be noticed
        return stretches, _quietest_near(window, length, stretches[-1].end, _GAP)
    index, seam = _best_seam(stretches, window)
    return [*stretches[:index], stretches[index]._replace(end=seam)], seam


def shorter(token_ids: list[int], first_id: int, window: Samples) -> Samples | None:
    """For tokens that ran out: the first half of the window, if they closed no stretch in it."""
    if len(window) < 2 * _SHORTEST or len(_split(token_ids, first_id, len(window))) > 1:
        return None
    return window[: _quietest_near(window, len(window) // 2 // TICK * TICK, 0, _PAUSE)]


def _split(token_ids: list[int], first_id: int, length: int) -> list[Stretch]:
    """The last is what follows those that were closed, and may have no tokens."""

    def time(token_id: int) -> int:
        return min((token_id - first_id) * TICK, length)

    stretches, opened = [], list[int]()
    for token_id in token_ids:
        opened.append(token_id)
        if token_id >= first_id and len(opened) > 1:
            stretches.append(Stretch(time(opened[0]), time(token_id), opened))
            opened = []
    return [*stretches, Stretch(time(opened[0]) if opened else length, length, opened)]


def _best_seam(stretches: list[Stretch], window: Samples) -> tuple[int, int]:
    """The last stretch that ends in a real pause, or else the very last, and where it ends."""
    level = _decibels(window)
    for index, stretch in reversed(list(enumerate(stretches))):
        if stretch.end < stretches[-1].end - _MOST_READ_AGAIN:
            break
        seam = _quietest_near(window, stretch.end, stretch.start + TICK, _PAUSE)
        if _decibels(_around(window, seam, _PAUSE)) < level - _PAUSE_DECIBELS:
            return index, seam
    last = stretches[-1]
    return len(stretches) - 1, _quietest_near(window, last.end, last.start + TICK, _GAP)


def _quietest_near(window: Samples, place: int, earliest: int, width: int) -> int:
    def cost(at: int) -> float:
        return _decibels(_around(window, at, width)) + _DECIBELS_A_SECOND * abs(at - place) / RATE

    places = range(max(place - _SEARCH, earliest), min(place + _SEARCH, len(window)) + 1, TICK)
    return min(places, key=cost)


def _around(window: Samples, at: int, width: int) -> Samples:
    return window[max(at - width // 2, 0) : at + width // 2]


def _decibels(samples: Samples) -> float:
    return 10 * math.log10(np.square(samples).mean() + (_SILENCE / 10) ** 2)
