"""Runs the denoiser calls of several pipelines' own loops as one."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.stages.diffuse.adapters import adapted
from stretto.stages.diffuse.fiber import Fiber


@dataclass(eq=False)
class Call:
    """A call of a denoiser, at which an image's fiber has stopped."""

    forward: Callable[..., Any]
    arguments: dict[str, Any] | None  # `None` if it must be made alone
    adapter: str | None
    stack: "Stack | None" = None  # while that runs
    is_taken: bool = False  # by a stack, which left it no `result` if it failed
    result: Any = None

    @property
    def rows(self) -> int:
        return _rows(self.arguments or {})

    def fits(self, other: "Call") -> bool:
        if self.arguments is None or other.arguments is None or other.is_taken:
            return False
        return _are_alike(self.arguments, other.arguments, self.rows)


class Stack:
    """It has a fiber of its own, so it goes on if one of its jobs is paused or cancelled."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self._fiber = Fiber(partial(_run, tuple(calls)))
        for call in calls:
            call.stack, call.is_taken = self, True

    def advance(self) -> bool:
        """Returns whether it has ended."""
        results = {}
        with suppress(Exception):  # each job then tries alone, which shows whose fault it was
            if not self._fiber.advance():
                return False
            results = self._fiber.result
        for call in self._calls:
            call.stack, call.result = None, results.get(call)
        return True

    def leave(self, call: Call) -> None:
        self._calls.remove(call)
        if not self._calls:
            self._fiber.cancel()


def by_name(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """A call's arguments, with a timestep for each row, or `None` if it has no batch."""
    names = list(inspect.signature(forward).parameters)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    arguments = {name: arguments[name] for name in names if name in arguments} | arguments
    if not (rows := _rows(arguments)):
        return None
    if isinstance(timestep := arguments.get("timestep"), Tensor) and timestep.numel() == 1:
        device = next(iter(arguments.values())).device
        arguments["timestep"] = timestep.to(device).reshape(1).expand(rows)
    return arguments


def _rows(arguments: dict[str, Any]) -> int:
    """The samples come first."""
    samples = next(iter(arguments.values()), None)
    return len(samples) if isinstance(samples, Tensor) and samples.ndim else 0


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)


def _are_alike(one: Any, other: Any, rows: int) -> bool:
    """What has no rows, such as a table of positions, is given once, and so must be equal."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        is_same_kind = (one.shape, one.dtype) == (other.shape, other.dtype)
        return is_same_kind and (_has_rows(one, rows) or torch.equal(one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_are_alike(one[k], other[k], rows) for k in one)
    if isinstance(one, tuple):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_are_alike(*pair, rows) for pair in pairs)
    # A list may have an item for each row, or for each layer, and nothing says which.
    return isinstance(one, str | int | float | None) and one == other


def _join(values: Sequence[Any], rows: int) -> Any:
    first = values[0]
    if isinstance(first, dict):
        return {key: _join([value[key] for value in values], rows) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(column, rows) for column in zip(*values, strict=True))
    return torch.cat(list(values)) if _has_rows(first, rows) else first


def _part(output: Any, index: int, count: int, rows: int) -> Any:
    if isinstance(output, dict):  # as diffusers' classes of outputs are
        return type(output)(**{k: _part(v, index, count, rows) for k, v in output.items()})
    if isinstance(output, tuple):
        return tuple(_part(each, index, count, rows) for each in output)
    return output.unflatten(0, (count, rows))[index]


def _run(calls: Sequence[Call]) -> dict[Call, Any]:
    rows = calls[0].rows
    arguments = _join([call.arguments for call in calls], rows)
    output = adapted([call.adapter for call in calls], partial(calls[0].forward, **arguments))
    return {call: _part(output, index, len(calls), rows) for index, call in enumerate(calls)}
