"""Writes a transcript's segments as SubRip or WebVTT."""

import html
from collections.abc import Sequence

from stretto.outputs import TranscriptionSegment


def srt(segments: Sequence[TranscriptionSegment]) -> str:
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def vtt(segments: Sequence[TranscriptionSegment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}" for each in segments)
    return "".join(f"{block}\n\n" for block in ("WEBVTT", *cues))


def _line(segment: TranscriptionSegment) -> str:
    """A blank line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: TranscriptionSegment, point: str) -> str:
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"


def _clock(seconds: float, point: str) -> str:
    whole, ms = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"
