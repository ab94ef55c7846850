"""One run of phonemes on its way through the network, as tasks that threads can share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stretto.stages.speak.layers import Signal
from stretto.stages.speak.network import Delivery, Network

_LONGEST_TILE = 1.25  # a short remainder would cost more on its own


@dataclass(frozen=True)
class Task:
    """Only `run` may be called on another thread. Its result goes to `land`."""

    run: Callable[[], Signal]
    land: Callable[[Signal], None]
    is_encoding: bool = False


@dataclass
class _Stream:
    """The output of the encoder or of a section. Tiles may land out of order."""

    signal: Signal | None = None
    whole: int = 0  # there is no gap before this position
    taken: int = 0  # how far its reader has come
    early: dict[int, int] = field(default_factory=dict)  # the ends of later tiles, by their starts

    def land(self, length: int, start: int, tile: Signal) -> None:
        if self.signal is None:
            self.signal = np.empty((length, tile.shape[1]), np.float32)
        self.signal[start : start + len(tile)] = tile
        self.early[start] = start + len(tile)
        while self.whole in self.early:
            self.whole = self.early.pop(self.whole)


class Utterance:
    def __init__(
        self, network: Network, ids: list[int], delivery: Delivery, text: str, pause: int
    ) -> None:
        """`pause` is the samples of silence before it."""
        self._network = network
        self._encode: Callable[[], Signal] | None = partial(network.encode, ids, delivery)
        self._streams = [_Stream() for _ in range(len(network.sections) + 1)]
        self._text = text
        self._pause = pause

    @property
    def is_made(self) -> bool:
        sound = self._streams[-1]
        return sound.signal is not None and sound.whole == len(sound.signal)

    @property
    def has_sound(self) -> bool:
        return self._streams[-1].whole > self._streams[-1].taken

    def start_encoding(self) -> Task | None:
        if (encode := self._encode) is None:
            return None
        self._encode = None
        return Task(encode, lambda signal: self._streams[0].land(len(signal), 0, signal), True)

    def start_tile(self) -> Task | None:
        """The tile nearest to sound, of those whose inputs are there."""
        for level, section in reversed(list(enumerate(self._network.sections))):
            source, target = self._streams[level : level + 2]
            if source.signal is None or not (left := len(source.signal) - source.taken):
                continue
            start = source.taken
            stop = start + (section.tile if left > _LONGEST_TILE * section.tile else left)
            if source.whole >= min(stop + section.reach, len(source.signal)):
                source.taken = stop
                return Task(
                    partial(section.run, source.signal, start, stop),
                    partial(
                        target.land, len(source.signal) * section.factor, start * section.factor
                    ),
                )
        return None

    def take(self) -> tuple[Signal, str]:
        """The samples that are new. The text and the pause go with the first of them."""
        sound = self._streams[-1]
        assert sound.signal is not None
        samples = sound.signal[sound.taken : sound.whole, 0]
        taken = np.concatenate([np.zeros(self._pause, np.float32), samples]), self._text
        sound.taken, self._pause, self._text = sound.whole, 0, ""
        return taken
