"""Turns a model's pass into a native program: traced, fused, and given buffers."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stretto.backends.backend import Batch
from stretto.backends.native import _core
from stretto.backends.native.fusion import fuse
from stretto.backends.native.profile import Listing, Profiler
from stretto.backends.native.tail import split_tail
from stretto.backends.native.tracer import Columns, Instruction, Tensor, Tracer
from stretto.backends.state import StateGroup

_NO_BATCH = Batch([], [], [], [])


class NativePass:
    def __init__(
        self,
        device: _core.Device,
        function: Callable[..., Columns],
        input_widths: Sequence[int],
        stores: dict[StateGroup, _core.Store],
        profiler: Profiler,
    ) -> None:
        tracer = Tracer(list(stores))
        inputs = [Tensor(width) for width in input_widths]
        result = function(tracer, *(tensor.whole for tensor in inputs))
        if result != result.tensor.whole or result.tensor in inputs:
            raise ValueError("a pass must return the whole result of one of its ops")
        body, tail = split_tail(fuse(tracer.instructions, result.tensor), inputs)
        buffers, widths = plan_buffers(body + tail, [*inputs, result.tensor])

        self._profiler = profiler
        self._listing = Listing(getattr(function, "__name__", ""), body, tail, stores)
        self._width = result.width
        self._program = _core.Program(device, widths, len(inputs), list(stores.values()))
        self._append(body, buffers)
        self._program.begin_tail()
        self._append(tail, buffers)

    def __call__(self, batch: Batch | None, *inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        rows = len(inputs[0] if batch is None else batch.token_ids)
        output = np.empty((rows, self._width), np.float32)
        batch = batch or _NO_BATCH
        if seconds := self._program.run(output, inputs, *batch, self._profiler.enabled):
            self._profiler.record(self._listing, rows, batch, seconds)
        return output[: sum(batch.wanted)] if batch.wanted else output

    def _append(self, instructions: list[Instruction], buffers: dict[Tensor, int]) -> None:
        for instruction in instructions:
            operands = {"out": instruction.out.whole, **instruction.reads}
            views = {
                name: _core.View(buffers[columns.tensor], columns.start, columns.width)
                for name, columns in operands.items()
                if columns.width
            }
            getattr(self._program, instruction.name)(**views, **instruction.constants)


def plan_buffers(
    instructions: list[Instruction], callers: list[Tensor]
) -> tuple[dict[Tensor, int], list[int]]:
    """Returns each tensor's buffer and each buffer's width. The caller's tensors come first.

    A buffer is reused after its last reader, so all layers share a few that stay in cache.
    """
    buffers = {tensor: index for index, tensor in enumerate(callers)}
    widths = [tensor.width for tensor in callers]
    last_reader = {columns.tensor: i for i in instructions for columns in i.reads.values()}
    free: defaultdict[int, list[int]] = defaultdict(list)  # by width
    for instruction in instructions:
        out = instruction.out
        reads = dict.fromkeys(columns.tensor for columns in instruction.reads.values())
        ended = [t for t in reads if last_reader[t] is instruction and t not in callers]
        # In place, a splice has nothing to do in a step with no media.
        in_place = instruction.name == "splice" and [t.width for t in ended] == [out.width]
        if in_place and out not in buffers:
            buffers[out] = buffers[ended.pop()]
        if out.width and out not in buffers:
            if not free[out.width]:
                free[out.width].append(len(widths))
                widths.append(out.width)
            buffers[out] = free[out.width].pop()
        for tensor in ended:
            free[tensor.width].append(buffers[tensor])
    return buffers, widths
