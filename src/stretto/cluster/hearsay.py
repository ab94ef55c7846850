"""What other fronts last said, for as long as it can be believed."""

import time
from typing import Generic, TypeVar

_T = TypeVar("_T")

_BELIEVED_S = 5


class Hearsay(Generic[_T]):
    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, _T]] = {}  # by front: when, and what

    def hear(self, front: str, said: _T) -> None:
        self._heard[front] = time.monotonic(), said

    def recent(self) -> list[_T]:
        oldest_s = time.monotonic() - _BELIEVED_S
        self._heard = {front: each for front, each in self._heard.items() if each[0] > oldest_s}
        return [said for _, said in self._heard.values()]
