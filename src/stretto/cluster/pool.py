"""One deployment as a front sees it: a link to each replica, and how busy each is."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Collection
from typing import NamedTuple, Protocol

from stretto.cluster.hearsay import Hearsay
from stretto.cluster.link import Link
from stretto.cluster.routing import Router, Trail
from stretto.cluster.wire import Directory, Reports
from stretto.stages.jobs import JobInfo
from stretto.stages.stage import StageInfo, StageStats

logger = logging.getLogger("stretto")

_RELINK_S = 1
_COUNT_S = 1.5
_MOST_UNTOLD = 4096


class News(NamedTuple):
    """What one front tells the others, so that they route as if they were one."""

    routed: list[tuple[str, list[bytes]]]  # replicas, and the marks of what was sent there
    loads: dict[str, int]


class User(Protocol):
    def on_linked(self) -> None: ...

    def on_reports(self, link: Link, reports: Reports) -> None: ...

    def on_lost(self, link: Link) -> None:
        """Its requests must go elsewhere."""


class Pool:
    def __init__(self, directory: Directory, info: StageInfo | JobInfo, user: User) -> None:
        """`info` is what the front has promised its clients."""
        self.name = directory.name
        self.usable: dict[str, Link] = {}  # by replica
        self.counts: dict[str, tuple[StageStats, int]] = {}  # what each said last
        self._directory = directory
        self._info = info
        self._user = user
        self._router = Router()
        self._members: set[str] = set()
        self._links: dict[str, Link] = {}
        self._untold: deque[tuple[str, list[bytes]]] = deque(maxlen=_MOST_UNTOLD)
        self._loads_elsewhere = Hearsay[dict[str, int]]()
        self._mending: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @property
    def is_replaced(self) -> bool:
        """Whether it has replicas, and none of them can keep the front's promises."""
        links = self._links.values()
        return bool(links) and all(k.info and _mismatch(k.info, self._info) for k in links)

    def attach(self) -> None:
        self._directory.watch(self._on_members)

    def choose(self, trail: Trail, fingerprint: str = "") -> Link | None:
        """If any replica has this fingerprint, it is one of those."""
        alike = [link for link in self.usable.values() if link.fingerprint == fingerprint]
        others = self._others_loads()
        links = alike or self.usable.values()
        loads = {link.replica: len(link.requests) + others[link.replica] for link in links}
        return self.usable[self._router.choose(trail, loads)] if loads else None

    def unread_tokens(self, link: Link, trail: Trail) -> int:
        return trail.tokens - self._router.held_tokens(trail).get(link.replica, 0)

    def record(self, link: Link, trail: Trail) -> None:
        self._router.record(link.replica, marks := trail.marks)
        self._untold.append((link.replica, marks))

    def tell(self) -> News:
        routed = list(self._untold)
        self._untold.clear()
        loads = {name: len(link.requests) for name, link in self.usable.items() if link.requests}
        return News(routed, loads)

    def hear(self, front: str, news: News) -> None:
        self._loads_elsewhere.hear(front, news.loads)
        for replica, marks in news.routed:
            if replica in self._members:
                self._router.record(replica, marks)

    async def count(self) -> None:
        """One that is slow to answer keeps its last figures."""

        async def ask(link: Link) -> None:
            counted = await asyncio.wait_for(link.call("count"), _COUNT_S)
            if self.usable.get(link.replica) is link:
                self.counts[link.replica] = counted

        await asyncio.gather(*map(ask, list(self.usable.values())), return_exceptions=True)

    def close(self) -> list[Link]:
        self._is_closed, links = True, list(self._links.values())
        for link in links:
            self._drop(link)
        return links

    def on_linked(self, link: Link) -> None:
        if problem := _mismatch(link.info, self._info):
            logger.error("%s %s is not used: %s.", self.name, link.replica, problem)
            return
        if isinstance(self._info, StageInfo) and link.fingerprint != self._info.system_fingerprint:
            logger.warning(
                "%s %s has other hardware than the first replica, so its answers may differ in "
                "their last bits.",
                *(self.name, link.replica),
            )
        self.usable[link.replica] = link
        self._user.on_linked()

    def on_reports(self, link: Link, reports: Reports) -> None:
        self._user.on_reports(link, reports)

    def on_broken(self, link: Link, error: Exception) -> None:
        logger.debug("The link to %s %s broke.", self.name, link.replica, exc_info=error)
        self._lose([link], f"does not answer ({type(error).__name__})")
        task = asyncio.create_task(self._mend(link))
        self._mending.add(task)
        task.add_done_callback(self._mending.discard)

    def _on_members(self, replicas: Collection[str]) -> None:
        new, gone = set(replicas) - self._members, self._members - set(replicas)
        self._members = set(replicas)
        self._router.forget(gone)
        self._lose([self._links[name] for name in gone & self._links.keys()], "has left")
        for replica in sorted(new):
            self._link(replica)

    async def _mend(self, broken: Link) -> None:
        await asyncio.gather(broken.say_farewell(), asyncio.sleep(_RELINK_S))
        self._link(broken.replica)

    def _link(self, replica: str) -> None:
        if replica in self._members and replica not in self._links and not self._is_closed:
            self._links[replica] = Link(self._directory, replica, self)

    def _lose(self, links: list[Link], what: str) -> None:
        """All go before any request moves, so that none moves to another of them."""
        for link in links:
            self._drop(link)
        for link in links:
            moving = len(link.requests)
            logger.warning("%s %s %s. Requests to move: %d.", self.name, link.replica, what, moving)
            self._user.on_lost(link)

    def _drop(self, link: Link) -> None:
        link.close()
        for table in (self._links, self.usable, self.counts):
            table.pop(link.replica, None)

    def _others_loads(self) -> Counter[str]:
        total = Counter[str]()
        for loads in self._loads_elsewhere.recent():
            total.update(loads)
        return total


def _mismatch(info: StageInfo | JobInfo | None, promised: StageInfo | JobInfo) -> str | None:
    other = "it has another model, precision or version of Stretto than this front"
    if not (isinstance(info, StageInfo) and isinstance(promised, StageInfo)):
        return None if info == promised else other
    if info.model_fingerprint != promised.model_fingerprint:
        return other
    if info.max_model_len < promised.max_model_len:
        return (
            f"its cache holds a context of {info.max_model_len} tokens, and the others' "
            f"{promised.max_model_len}. Set max_model_len and cache_memory"
        )
    return None
