"""Holds Ctrl-C back while a stage works: one cut off midway could not be used again."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self


class Interrupts:
    """Its handler is set once for many steps, since setting one takes 2% of a small model's step.

    Outside `defer`, it passes each signal straight to the handler that was there before.
    """

    def __init__(self) -> None:
        self._previous: Callable[[int, FrameType | None], object] | None = None
        self._deferring = self._pending = False

    def __enter__(self) -> Self:
        if _is_main_thread() and callable(handler := signal.getsignal(signal.SIGINT)):
            self._previous = handler
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        # The caller may have set a handler of its own between two steps.
        if _is_main_thread() and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._previous)

    def defer(self, action: Callable[[], None]) -> None:
        """Delivers a Ctrl-C after the action. A second one gets out of an action that hangs."""
        self._deferring, self._pending = True, False
        try:
            action()
        finally:
            self._deferring = False
        if self._pending:
            self._handle(signal.SIGINT, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._deferring and not self._pending:
            self._pending = True
        elif self._previous is not None:
            self._previous(number, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
