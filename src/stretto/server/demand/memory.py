"""Decides whether one more model fits in memory, and which others must go for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from stretto.config import EngineConfig, format_bytes
from stretto.machine import available_memory_bytes
from stretto.server.sending.errors import HTTPError, LastingError
from stretto.startup import Fleet

_WORKING_BYTES = 256 * 2**20  # for a step's buffers, tokenizers, and the tensor being converted


class Tenant(Protocol):
    name: str
    nbytes: int
    users: int
    used_at_s: float


_T = TypeVar("_T", bound=Tenant)


@dataclass(frozen=True)
class Room:
    free_bytes: int
    kept_bytes: int  # the part of that which the cache and the steps may yet take


async def measure_room(fleet: Fleet, config: EngineConfig) -> Room:
    """The cache takes its memory only as it fills, so the system still counts the rest as free."""
    stats = await fleet.stats()
    total = stats.cache_total_bytes or config.cache_bytes or 0
    unfilled = total - stats.cache_held_bytes - stats.cache_idle_bytes
    free = available_memory_bytes() if stats.device_free_bytes is None else stats.device_free_bytes
    return Room(free, unfilled + _WORKING_BYTES)


def choose_victims(newcomer: Tenant, loaded: Sequence[_T], room: Room) -> list[_T]:
    """The least recently used go first. None goes for a model that would not fit even so."""
    free = room.free_bytes - room.kept_bytes
    victims = []
    for tenant in sorted(loaded, key=lambda each: each.used_at_s):
        if free < newcomer.nbytes and not tenant.users:
            victims.append(tenant)
            free += tenant.nbytes
    if free >= newcomer.nbytes:
        return victims
    busy = [tenant for tenant in loaded if tenant.users]
    if may_fit_later := free + sum(tenant.nbytes for tenant in busy) >= newcomer.nbytes:
        cure = f"Try again when these are no longer in use: {', '.join(t.name for t in busy)}."
    else:
        cure = "Use a smaller model, or start the server with --quantize or less --cache-memory."
    raise (HTTPError if may_fit_later else LastingError)(
        503,
        f"{newcomer.name} needs about {format_bytes(newcomer.nbytes)} of memory, but only "
        f"{format_bytes(max(free, 0))} can be had beside the {format_bytes(room.kept_bytes)} that "
        f"is kept for requests. {cure}",
        "model",
        "insufficient_memory",
    )
