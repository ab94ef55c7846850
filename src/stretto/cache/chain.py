"""The names of a sequence's blocks, and the places in it that others are likely to resume from."""

import hashlib
from array import array
from collections.abc import Sequence

from stretto.backends.state import BLOCK_TOKENS
from stretto.models.encoder import EncoderInput


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def link(parent: bytes, token_ids: Sequence[int], extra: str = "") -> bytes:
    return hashlib.sha256(parent + array("I", token_ids).tobytes() + extra.encode()).digest()


class Chain:
    """Each name is a hash of everything that the state at the end of its block depends on."""

    def __init__(
        self, root: bytes, token_ids: list[int], spliced: Sequence[EncoderInput] = ()
    ) -> None:
        self.root = root
        self.token_ids = token_ids  # the sequence's live list
        self._names: list[bytes] = []
        self._media: dict[int, str] = {}  # by block: what begins in it, since its tokens do not say
        for source in spliced:
            block, offset = divmod(source.positions.start, BLOCK_TOKENS)
            self._media[block] = self._media.get(block, "") + f"{offset}:{source.digest},"
        # Positions worth a checkpoint, for state that is not kept everywhere. The prompt's end has
        # two, because a chat template may rewrite its last few tokens on the next turn.
        last = (len(token_ids) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        self.marks = {last, last - BLOCK_TOKENS}

    def name_at(self, end: int) -> bytes:
        """Of the block that ends at this position."""
        for index in range(len(self._names), end // BLOCK_TOKENS):
            block = self.token_ids[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]
            parent = self._names[-1] if self._names else self.root
            self._names.append(link(parent, block, self._media.get(index, "")))
        return self._names[end // BLOCK_TOKENS - 1]

    def shared_tokens(self, other: "Chain", start: int, limit: int) -> int:
        """Where the two part, in whole blocks, or `start` if that is no later."""
        limit = min(limit, len(self.token_ids), len(other.token_ids))
        while (end := start + BLOCK_TOKENS) <= limit and self.name_at(end) == other.name_at(end):
            start = end
        return start


def block_ends(start: int, end: int) -> range:
    """The ends of the blocks that become full between these two positions."""
    return range((start // BLOCK_TOKENS + 1) * BLOCK_TOKENS, end + 1, BLOCK_TOKENS)
