"""What an encoder is: it turns a text, a sound or a picture into something that a decoder reads."""

import hashlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Array


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """What one run of an encoder takes. A picture that is cut into tiles is one for each tile."""

    digest: str  # of all that the result depends on, and so of how it was preprocessed
    data: Any  # a numpy array: token ids, a spectrogram, or pixels as `[height, width, channels]`
    tokens: int  # the rows of the result
    # The first position of the prompt that the result stands in for. Without one, the decoder
    # reads it through its `Cross` state.
    start: int | None = None
    # For pixels, which travel as bytes: what each byte stands for, `[256, channels]` in float32.
    levels: Any = None

    @classmethod
    def of(
        cls,
        data: NDArray[Any],
        tokens: int,
        start: int | None = None,
        levels: NDArray[np.float32] | None = None,
    ) -> Self:
        data = np.ascontiguousarray(data)
        digest = hashlib.sha256(ascii((data.dtype.str, data.shape, tokens)).encode())
        digest.update(data.data)
        digest.update(b"" if levels is None else levels.tobytes())
        return cls(digest.hexdigest(), data, tokens, start, levels)

    @property
    def positions(self) -> range:
        return range(0) if self.start is None else range(self.start, self.start + self.tokens)

    def pixels(self) -> NDArray[np.float32]:
        channels = range(self.data.shape[-1])
        return np.stack([self.levels[:, c].take(self.data[..., c]) for c in channels], axis=-1)


class EncoderPass(NamedTuple):
    function: Callable[..., Any]  # of `(ops, *inputs)`
    input_widths: Sequence[int] = ()
    # Its work beside that of the others. A light pass that was charged in full would make the
    # machine seem fast, and the next step long.
    share: float = 1


class Feed(NamedTuple):
    """One input's rows for one pass. They attend to each other, and their positions start at 0."""

    inputs: Sequence[Array] = ()  # the back end's arrays, or numpy's
    token_ids: Sequence[int] = ()  # only for a pass that embeds them
    axes: NDArray[np.int32] | None = None  # as `Batch` has them


Encoding = Generator[Feed, Array, Array]


class Encoder(Protocol):
    """It cannot be cut by token, so it is cut into passes of about equal work, such as layers."""

    passes: Sequence[EncoderPass]
    # Of a result that the decoder splices in. It is 0 if the last pass fills the `Cross` state.
    result_width: int = 0
    # If a result's tokens attend to each other both ways in the decoder: the most that it has.
    atomic_tokens: int = 0

    def cost(self, source: EncoderInput) -> int:
        """About how many tokens of a prompt the decoder would read in the time that this takes."""

    def run(self, source: EncoderInput) -> Encoding:
        """Yields a feed for each pass in turn, is sent that pass's output, and returns the result.

        Between passes it may move values about, but arithmetic belongs in the passes.
        """
