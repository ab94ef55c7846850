"""Runs any other pipeline's own loop, an image at a time, and stops it at each denoiser call."""

import time
from collections import OrderedDict
from copy import deepcopy
from functools import partial, wraps
from typing import Any

import diffusers
import numpy as np
import torch

from stretto.errors import RequestError
from stretto.stages.diffuse import fiber
from stretto.stages.diffuse.adapters import adapted
from stretto.stages.diffuse.canvas import generator_for
from stretto.stages.diffuse.fiber import Fiber, give_way, make_interruptible
from stretto.stages.diffuse.load import Pipeline, call_defaults
from stretto.stages.diffuse.models import Pixels
from stretto.stages.diffuse.order import Order
from stretto.stages.diffuse.stacking import Call, Stack, by_name
from stretto.stages.diffuse.traits import find_denoiser
from stretto.stages.jobs import Work


class OwnLoop:
    """Jobs of one priority wait for each other at the denoiser, where calls that fit are stacked.

    So only one of them at a time is anywhere else, and holds a decoder's large activations.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._accepted = call_defaults(pipeline).keys()
        self._denoiser = find_denoiser(pipeline)
        self.most_running = 4 if self._denoiser else 2  # with nowhere to wait, they only take turns
        for component in pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                make_interruptible(component)

    def step(self, ready: list[Work[Order]]) -> list[Work[Order]]:
        deadline_s = time.monotonic() + fiber.STEP_S
        peers = [work for work in ready if work.job.priority == ready[0].job.priority]
        first = min(peers, key=_precedence) if self._denoiser else ready[0]
        served = [first]
        if (call := first.state.call) and not call.is_taken:
            others = (work.state.call for work in peers if work is not first)
            if fitting := [other for other in others if other and call.fits(other)]:
                Stack([call, *fitting])
        if call and (stack := call.stack):
            served = [work for work in peers if work.state.call and work.state.call.stack is stack]
            if not stack.advance():
                return served
        for work in served:
            with work.guard():
                self._advance(work)
            if time.monotonic() >= deadline_s:
                break
        return served

    def _advance(self, work: Work[Order]) -> None:
        order = work.state
        if order.fiber is None:
            order.fiber = Fiber(partial(adapted, [order.adapter], self._draw, order, order.started))
            order.started += 1
        if order.fiber.advance():
            work.output = {"images": order.fiber.result, "indices": [order.started - 1]}
            order.fiber = None
            if order.started == order.params.n:
                work.finish()

    def _stop_at(self, denoiser: Any, order: Order) -> None:
        forward, usual = denoiser.forward, _attention_of(self._denoiser)

        @wraps(forward)
        def wait(*args: Any, **kwargs: Any) -> Any:
            # Attention that a pipeline swaps in, as PAG does, gives each row of a batch a role.
            may_stack = order.may_stack and _attention_of(denoiser) == usual
            arguments = by_name(forward, args, kwargs) if may_stack else None
            order.call = call = Call(forward, arguments, order.adapter)
            give_way()
            order.call = None
            if call.result is not None:
                return call.result
            order.may_stack &= not call.is_taken
            return forward(*args, **kwargs)

        denoiser.forward = wait

    def _draw(self, order: Order, index: int) -> Pixels:
        pipeline, params = _replicate(self._pipeline, {}), order.params
        if self._denoiser:
            self._stop_at(find_denoiser(pipeline), order)
        width, height = params.width_and_height
        offered: dict[str, Any] = {
            "prompt": params.prompt,
            "negative_prompt": params.negative_prompt,
            "width": width,
            "height": height,
            "num_inference_steps": params.num_inference_steps,
            "guidance_scale": params.guidance_scale,
            "generator": generator_for(params, index),
            "output_type": "pil",
        }
        arguments = {k: v for k, v in offered.items() if k in self._accepted and v is not None}
        image = pipeline(**arguments)[0][0]
        if image.size != (width, height):
            raise RequestError(
                f"This model cannot make the size {params.size}: ask for one that it can, such "
                f"as {image.width}x{image.height}.",
                "size",
            )
        return np.array(image.convert("RGB"))[None]


def _precedence(work: Work[Order]) -> int:
    """Whatever is under way goes on to its next denoiser call before anything else begins."""
    if call := work.state.call:
        return 1 if call.is_taken else 2
    return 0 if work.state.fiber else 2


def _attention_of(denoiser: torch.nn.Module) -> list[type]:
    return [type(each.processor) for each in denoiser.modules() if hasattr(each, "processor")]


def _replicate(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of a pipeline that shares its tensors and tokenizers.

    A call leaves state on the pipeline and its scheduler, and some swap their model's attention
    while they run. So calls that take turns, or are cancelled midway, cannot share those.
    """
    if type(value) in (dict, OrderedDict):
        return type(value)({k: _replicate(v, copies) for k, v in value.items()} if value else ())
    if type(value) in (list, set):
        return value.copy()
    if id(value) not in copies:
        if isinstance(value, diffusers.SchedulerMixin):
            copies[id(value)] = deepcopy(value)
        elif isinstance(value, torch.nn.Module | diffusers.DiffusionPipeline):
            twin = copies[id(value)] = object.__new__(type(value))
            vars(twin).update(_replicate(vars(value), copies))
    return copies.get(id(value), value)
