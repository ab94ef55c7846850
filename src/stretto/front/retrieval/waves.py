"""Runs a call's inputs on a shared engine a few at a time, so that other calls get their turns.

Unlike the rounds of a `Series`, waves overlap, so the worker never waits for the front.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from stretto.front.async_engine import AsyncEngine
from stretto.front.open_request import OpenRequest
from stretto.front.retrieval.inputs import Input
from stretto.front.retrieval.jobs import Vector
from stretto.front.retrieval.requests import Opener, vector_of
from stretto.front.submission import Follow, Submission, unfollowed

_WAVE_TOKENS = 512  # a step's, by default
# One is running, one fills the next step, and one takes the place of the last that came back.
_WAVES_OUT = 3


async def pool_in_waves(
    engine: AsyncEngine,
    client_id: str,
    prepare: Callable[[], tuple[Opener, list[Input]]],
    follow: Follow = unfollowed,
    *,
    is_quick: bool = False,
) -> list[Vector]:
    """`prepare` is run as `AsyncEngine.submit` runs it. Cancelling the task cancels the work."""
    left: deque[Callable[[], list[OpenRequest]]] = deque()

    def begin() -> list[OpenRequest]:
        opener, inputs = prepare()
        left.extend(partial(_open, opener, client_id, wave) for wave in _waves(inputs))
        return left.popleft()()

    vectors: list[Vector] = []
    out = deque([await engine.submit(client_id, begin, follow, is_quick=is_quick)])
    try:
        while out or left:
            is_held = any(each.paused or each.cancelled for each in out)
            if left and len(out) < _WAVES_OUT and not is_held:
                out.append(await engine.submit(client_id, left.popleft(), follow))
            else:
                vectors += await _take_first(out)
    finally:
        for submission in out:
            submission.cancel()
    return vectors


def _waves(inputs: list[Input]) -> Iterator[list[Input]]:
    start = tokens = 0
    for end, each in enumerate(inputs, 1):
        tokens += len(each.token_ids)
        if tokens >= _WAVE_TOKENS or end == len(inputs):
            yield inputs[start:end]
            start, tokens = end, 0


def _open(opener: Opener, client_id: str, wave: list[Input]) -> list[OpenRequest]:
    return [opener.open(client_id, each) for each in wave]


async def _take_first(out: deque[Submission]) -> list[Vector]:
    with out.popleft() as submission:
        while not submission.finished:
            await submission.changed()
        return list(map(vector_of, submission.requests))
