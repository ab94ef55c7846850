"""How the persistent batch tells logits processors what changed between two steps."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stretto.params import SamplingParams


class MoveDirectionality(enum.Enum):
    UNIDIRECTIONAL = enum.auto()  # empties the source, and discards what the destination held
    SWAP = enum.auto()


RemovedRequest: TypeAlias = int
# (index, params, prompt_token_ids, output_token_ids); the last is the request's live list.
AddedRequest: TypeAlias = tuple[int, SamplingParams, list[int], list[int]]
# (source, destination, directionality)
MovedRequest: TypeAlias = tuple[int, int, MoveDirectionality]


@dataclass(frozen=True)
class BatchUpdate:
    """Apply `removed`, then `added`, then `moved`, each in order. An add replaces its row."""

    batch_size: int
    removed: Sequence[RemovedRequest]
    added: Sequence[AddedRequest]
    moved: Sequence[MovedRequest]


class BatchUpdateBuilder:
    """Collects one step's changes. Every removal must be registered before any is looked at."""

    def __init__(
        self,
        removed: list[RemovedRequest] | None = None,
        added: list[AddedRequest] | None = None,
        moved: list[MovedRequest] | None = None,
    ) -> None:
        self._removed = list(removed or ())
        self.added = list(added or ())
        self.moved = list(moved or ())
        self.batch_changed = False
        self._sealed = False

    @property
    def removed(self) -> list[RemovedRequest]:
        """In descending order."""
        if not self._sealed:
            self._removed.sort(reverse=True)
            self._sealed = True
        return self._removed

    def removed_append(self, index: int) -> None:
        if self._sealed:
            raise RuntimeError(
                f"Row {index} cannot be removed: this step's removals have already been read."
            )
        self._removed.append(index)
        self.batch_changed = True

    def has_removed(self) -> bool:
        return bool(self._removed)

    def peek_removed(self) -> int | None:
        """The lowest removed index."""
        return self.removed[-1] if self._removed else None

    def pop_removed(self) -> int | None:
        return self.removed.pop() if self._removed else None

    def get_and_reset(self, batch_size: int) -> BatchUpdate | None:
        update = BatchUpdate(batch_size, self.removed, self.added, self.moved)
        self.reset()
        return update if update.removed or update.added or update.moved else None

    def reset(self) -> bool:
        """Drops everything, and returns whether the batch had changed."""
        changed = self.batch_changed or bool(self._removed or self.added or self.moved)
        self._removed, self.added, self.moved = [], [], []
        self.batch_changed = self._sealed = False
        return changed
