"""Remembers what spoken answers said, since OpenAI's clients send one back as a bare id."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from stretto.errors import RequestError
from stretto.server.core.guard import Key

_KEPT_S = 24 * 3600
_MOST_CHARACTERS = 2**24
_ENTRY_CHARACTERS = 200  # what an entry costs beside its text


class SpokenAnswers:
    """Kept for each API key, the oldest first. Any thread may call it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Key | None, str], tuple[str, int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def keep(self, key: Key | None, audio_id: str, text: str) -> int:
        """Returns when it expires, as a Unix time. A very busy server forgets sooner."""
        now_s = int(time.time())
        with self._lock:
            self._kept[key, audio_id] = (text, now_s + _KEPT_S)
            self._characters += len(text) + _ENTRY_CHARACTERS
            while self._kept and (
                self._characters > _MOST_CHARACTERS or next(iter(self._kept.values()))[1] < now_s
            ):
                self._characters -= len(self._kept.popitem(last=False)[1][0]) + _ENTRY_CHARACTERS
        return now_s + _KEPT_S

    def recall(self, key: Key | None, audio_ids: Iterable[str]) -> dict[str, str]:
        """The texts of those that it has."""
        found = ((each, self._kept.get((key, each))) for each in audio_ids)
        return {each: kept[0] for each, kept in found if kept and kept[1] >= time.time()}


def bare_ids(messages: list[Any]) -> list[str]:
    """Those of the spoken answers that came without their text."""
    spoken = (each for each in messages if _is_spoken(each))
    return [str(each["audio"].get("id")) for each in spoken if _own_text(each) is None]


def as_text(messages: list[Any], texts: Mapping[str, str]) -> list[Any]:
    """Puts in each assistant's message the text of its `audio`."""
    return [_as_text(m, i, texts) if _is_spoken(m) else m for i, m in enumerate(messages)]


def _as_text(message: dict[str, Any], index: int, texts: Mapping[str, str]) -> dict[str, Any]:
    audio_id, given = message["audio"].get("id"), _own_text(message)
    if (text := texts.get(str(audio_id)) if given is None else given) is None:
        raise RequestError(
            f"messages[{index}].audio.id is {audio_id!r:.80}, which has expired or is not this "
            "server's. Send that answer's transcript as its content.",
            "messages",
        )
    return message | {"audio": None, "content": text}


def _is_spoken(message: Any) -> bool:
    is_answer = isinstance(message, dict) and message.get("role") == "assistant"
    return is_answer and isinstance(message.get("audio"), dict)


def _own_text(message: dict[str, Any]) -> Any:
    return message.get("content") or message["audio"].get("transcript")
