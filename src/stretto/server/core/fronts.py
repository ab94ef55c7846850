"""The front processes that serve one address. Here there is one, and a cluster may have more."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar

if TYPE_CHECKING:
    from stretto.server.core.service import Service

P = ParamSpec("P")
T = TypeVar("T")

# A function at the top of its module. What it takes and gives is plain data.
Question: TypeAlias = Callable[Concatenate["Service", P], Awaitable[T]]


class Fronts:
    name = ""  # of this one, if there can be others

    @property
    def open_elsewhere(self) -> int:
        """The others' open requests, as of a moment ago."""
        return 0

    async def ask_others(
        self, question: Question[..., T], *arguments: Any, needs_all: bool = False
    ) -> list[T]:
        """One that does not answer is left out, or with `needs_all` is an `EngineError`."""
        return []
