"""Follows an answer as a row of blocks, each of thinking, text or one call."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from stretto.front.submission import Submission
from stretto.server.sending.events import event

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "function", "custom"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # of the tool that it calls
    pieces: list[str] = field(default_factory=list)
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A dialect says which events open, extend and close a block. One block is open at a time."""

    def __init__(self, submission: Submission) -> None:
        (self.request,) = submission.requests
        self.id = submission.client_id
        self.record = self.request.record
        self.blocks: list[Block] = []
        self._has_begun = False

    @abstractmethod
    def first_events(self) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def extended(self, block: Block, new: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    @abstractmethod
    def body(self) -> Json:
        """The answer, from `blocks`."""

    def whole(self) -> Json:
        self._advance()
        return self.body()

    def events(self) -> bytes:
        return self.write(self._advance())

    def ending(self) -> bytes:
        return self.write(self.closed(self.blocks[-1]) + self.last_events())

    def write(self, events: list[Json]) -> bytes:
        """Whatever is sent first, be it a heartbeat or a failure, follows the `first_events`."""
        if not self._has_begun:
            self._has_begun = True
            events = self.first_events() + events
        return b"".join(map(self.encode, events))

    def encode(self, body: Json) -> bytes:
        return event(body, body["type"])

    def _advance(self) -> list[Json]:
        events = []
        for piece in self.request.take():
            if piece.reasoning:
                events += self._add(piece.reasoning, "reasoning")
            if piece.text:
                events += self._add(piece.text, "text")
            for call in piece.tool_calls:
                events += self._add(call.arguments, call.type, call.id, call.name)
        if self.record.finished and not self.blocks:  # clients read the first without looking
            events += self._add("", "text")
        return events

    def _add(self, new: str, kind: Kind, call_id: str = "", name: str = "") -> list[Json]:
        block = self.blocks[-1] if self.blocks else None
        events = []
        if block is None or (block.kind, block.call_id) != (kind, call_id):
            previous, block = block, Block(len(self.blocks), kind, call_id, name)
            self.blocks.append(block)
            events = (self.closed(previous) if previous else []) + self.opened(block)
        if new:
            block.pieces.append(new)
            events += self.extended(block, new)
        return events
