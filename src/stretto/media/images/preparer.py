"""Decodes and resizes pictures, a few at a time, and remembers the latest.

A chat sends its pictures again with every turn, and decoding a photograph takes far longer than
answering from the prefix cache.
"""

import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

import numpy as np

from stretto.media.images.family import Family
from stretto.models.encoder import EncoderInput

if TYPE_CHECKING:
    from stretto.media.images.picture import Picture

_KEPT_BYTES = 128 * 2**20
_AT_ONCE = 2  # a photograph takes hundreds of megabytes at its full size


class Preparer:
    """Any thread may call it."""

    def __init__(self, family: Family, kept_bytes: int = _KEPT_BYTES) -> None:
        self._family = family
        self._levels = family.look.levels()
        self._decoders = threading.Semaphore(_AT_ONCE)
        self._lock = threading.Lock()
        self._recent: OrderedDict[object, list[EncoderInput]] = OrderedDict()
        self._free_bytes = kept_bytes

    def inputs(self, picture: "Picture", cache_salt: str | None) -> list[EncoderInput]:
        """They have no `start` yet."""
        key = (picture.digest(), picture.part.detail, cache_salt)
        if inputs := self._recall(key):
            return inputs
        with self._decoders:
            if not (inputs := self._recall(key)):  # another request may have made them meanwhile
                self._keep(key, inputs := self._make(picture))
        return inputs

    def _make(self, picture: "Picture") -> list[EncoderInput]:
        layout = self._family.layout(*picture.size, picture.part.detail)
        return [
            EncoderInput.of(np.asarray(piece), layout.tokens, levels=self._levels)
            for piece in layout.cut(picture.decode())
        ]

    def _recall(self, key: object) -> list[EncoderInput] | None:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
            return self._recent.get(key)

    def _keep(self, key: object, inputs: list[EncoderInput]) -> None:
        with self._lock:
            if self._recent.setdefault(key, inputs) is inputs:
                self._free_bytes -= _nbytes(inputs)
            while self._free_bytes < 0:
                self._free_bytes += _nbytes(self._recent.popitem(last=False)[1])


def _nbytes(inputs: list[EncoderInput]) -> int:
    return sum(source.data.nbytes for source in inputs)
