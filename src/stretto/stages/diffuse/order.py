"""A job's state, and the interface of the two loops that advance it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from stretto.stages.diffuse.params import ImageParams
from stretto.stages.jobs import Work

if TYPE_CHECKING:
    from torch import Tensor

    from stretto.stages.diffuse.canvas import Canvas, Draft
    from stretto.stages.diffuse.fiber import Fiber
    from stretto.stages.diffuse.stacking import Call


@dataclass
class Order:
    params: ImageParams
    sent: list[list[int | None]] = field(default_factory=list)  # each piece's index and preview
    started: int = 0  # how many of its images have been begun
    adapter: str | None = None  # its name in `lora`
    fiber: Fiber[Any] | None = None  # a call that gave way
    # Only in a pipeline's own loop:
    call: Call | None = None  # where its fiber waits
    may_stack: bool = True  # until a stack that it was in has failed
    # Only in a driven loop:
    conditions: Tensor | None = None  # once its prompts are encoded
    canvases: list[Canvas] = field(
        default_factory=list
    )  # by index; none is ahead of an earlier one
    drafts: deque[Draft] = field(default_factory=deque)


class Loop(Protocol):
    most_running: int  # jobs

    def step(self, ready: list[Work[Order]]) -> list[Work[Order]]: ...
