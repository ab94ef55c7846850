"""The denoising loop that Stretto drives, in which images of one size share a batch."""

import time
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stretto.stages.diffuse import fiber
from stretto.stages.diffuse.adapters import adapted
from stretto.stages.diffuse.canvas import Canvas
from stretto.stages.diffuse.fiber import Fiber
from stretto.stages.diffuse.models import DrivenModel
from stretto.stages.diffuse.order import Order
from stretto.stages.jobs import Work

_MOST_ROWS = 32

_Batch = list[tuple[Work[Order], list[Canvas]]]


class DrivenLoop:
    """A step encodes one job's prompts, denoises a batch, or decodes one image or a part of it."""

    most_running = 8

    def __init__(self, model: DrivenModel) -> None:
        self._model = model
        self._room: dict[str | None, int] = {}  # by size, how many rows fit in a step

    def step(self, ready: list[Work[Order]]) -> list[Work[Order]]:
        work = ready[0]
        if _can_denoise(work.state):
            with torch.no_grad():
                return self._denoise(ready)
        if work.state.drafts:
            # A decoder's activations are large, so one that is under way ends before the next.
            work = next((w for w in ready if w.state.drafts and w.state.fiber), work)
        with work.guard():
            (self._decode if work.state.drafts else self._encode)(work)
        return [work]

    def _encode(self, work: Work[Order]) -> None:
        order = work.state
        encode = partial(adapted, [order.adapter], self._model.encode, order.params)
        order.fiber = order.fiber or Fiber(encode)
        if order.fiber.advance():
            order.conditions, order.fiber = order.fiber.result, None

    def _decode(self, work: Work[Order]) -> None:
        order = work.state
        draft, params = order.drafts[0], order.params
        order.fiber = order.fiber or Fiber(partial(self._model.decode, draft.sample))
        if not order.fiber.advance():
            return
        images, latents, order.fiber = order.fiber.result, draft.sample.numpy(), None
        order.drafts.popleft()
        if images is None:  # black, as in diffusers, and not to be had from its latents either
            width, height = params.width_and_height
            images, latents = np.zeros((1, height, width, 3), np.uint8), np.zeros_like(latents)
        work.output = {"images": images, "indices": [draft.index]}
        if draft.preview is not None:
            work.output["preview"] = draft.preview
            return
        if params.output_type == "latents":
            work.output["latents"] = np.ascontiguousarray(latents, np.float32)
        if draft.index == params.n - 1:
            work.finish()

    def _denoise(self, ready: list[Work[Order]]) -> list[Work[Order]]:
        batch = self._gather(ready)
        everyone = [canvas for _, canvases in batch for canvas in canvases]
        shared: dict[Canvas, Tensor] = {}
        start_s = time.monotonic()
        if len(batch) > 1:
            with suppress(Exception):  # each job then tries alone, which shows whose fault it was
                shared = self._predict(everyone)
        for work, canvases in batch:
            with work.guard():
                predictions = shared or self._predict(canvases)
                drafts = [canvas.advance(predictions[canvas]) for canvas in canvases]
                work.state.drafts.extend(filter(None, drafts))
                work.state.canvases = [c for c in work.state.canvases if not c.is_finished]
        if everyone and not any(work.error for work, _ in batch):
            self._measure(ready[0].state.params.size, everyone, time.monotonic() - start_s)
        return [work for work, _ in batch]

    def _gather(self, ready: list[Work[Order]]) -> _Batch:
        """An image is begun only when a batch has room for it. The first job always gets one."""
        size = ready[0].state.params.size
        room = self._room.get(size, 0)
        batch: _Batch = []
        for work in ready:
            order = work.state
            if order.params.size != size or not _can_denoise(order):
                continue
            assert order.conditions is not None
            count = max(room // len(order.conditions), 0 if batch else 1)
            if count == 0:
                continue
            with work.guard():
                while len(order.canvases) < count and order.started < order.params.n:
                    canvas = Canvas(
                        self._model, order.params, order.started, order.conditions, order.adapter
                    )
                    order.canvases.append(canvas)
                    order.started += 1
            if work.error:
                return [(work, [])]
            batch.append((work, order.canvases[:count]))
            room -= len(batch[-1][1]) * len(order.conditions)
        return batch

    def _predict(self, canvases: list[Canvas]) -> dict[Canvas, Tensor]:
        if not canvases:
            return {}
        columns = zip(*(canvas.rows() for canvas in canvases), strict=True)
        adapters = [canvas.adapter for canvas in canvases for _ in canvas.conditions]
        output = adapted(adapters, self._model.predict, *map(torch.cat, columns))
        parts = output.split_with_sizes([len(canvas.conditions) for canvas in canvases])
        return dict(zip(canvases, parts, strict=True))

    def _measure(self, size: str | None, canvases: list[Canvas], taken_s: float) -> None:
        rows = sum(len(canvas.conditions) for canvas in canvases)
        room = int(min(rows * fiber.STEP_S / taken_s, _MOST_ROWS))
        if taken_s < 0.8 * fiber.STEP_S:
            # Much of a small batch's time is fixed, so proportion alone would never try a larger.
            room = max(room, rows + rows // len(canvases), self._room.get(size, 0))
        self._room[size] = min(room, _MOST_ROWS)


def _can_denoise(order: Order) -> bool:
    return order.conditions is not None and not order.drafts
