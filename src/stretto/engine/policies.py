"""The capacity policies: how far ahead a sequence reserves memory, and who gives way."""

from typing import Protocol

from stretto.config import PolicyName
from stretto.engine.sequence import Sequence


class Policy(Protocol):
    def horizon(self, sequence: Sequence) -> int:
        """The tokens that a sequence must have room for, if it is to run."""

    def victim(self, running: list[Sequence]) -> Sequence | None:
        """Who is paused first when room runs out. `running` is in the order of starting."""


class MaxUtilization:
    """Reserves nothing for tokens that do not exist yet, and pauses when that proves too hopeful.

    A prompt's room is reserved whole, or two long prompts would keep pausing each other.
    """

    def horizon(self, sequence: Sequence) -> int:
        return min(sequence.known, sequence.final_length)

    def victim(self, running: list[Sequence]) -> Sequence | None:
        return max(reversed(running), key=lambda s: s.request.priority, default=None)


class NoEvict:
    """Admits only what fits to its very end, so that nobody is ever paused for room."""

    def horizon(self, sequence: Sequence) -> int:
        return sequence.final_length

    def victim(self, running: list[Sequence]) -> Sequence | None:
        return None


POLICIES: dict[PolicyName, Policy] = {"max-utilization": MaxUtilization(), "no-evict": NoEvict()}
