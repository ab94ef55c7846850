"""The stage that makes images with a diffusers pipeline."""

import logging
from dataclasses import asdict
from pathlib import Path

from stretto.config import EngineConfig
from stretto.engine.request import Bookmark
from stretto.extras import require_extra
from stretto.stages.diffuse.libraries import prepare_libraries
from stretto.stages.diffuse.order import Loop, Order
from stretto.stages.diffuse.params import ImageParams
from stretto.stages.host import Host
from stretto.stages.jobs import Job, JobInfo, JobStage, Work

logger = logging.getLogger("stretto")


class DiffuseStage(JobStage[Order]):
    """A job's params are a resolved `ImageParams` and an `adapter`'s name, and it is never fed.

    Its pieces hold `images`, uint8 [k, height, width, 3], and their `indices` among the job's `n`.
    A preview also has its number in `preview`. Finished images come in order, with `latents` if
    those were asked for.
    """

    def __init__(self, path: Path, config: EngineConfig, host: Host) -> None:
        require_extra("diffusion", config.model)
        prepare_libraries(host.threads)
        # These import torch, which reads its settings as it loads.
        from stretto.stages.diffuse.adapters import attach_adapters
        from stretto.stages.diffuse.driven import DrivenLoop
        from stretto.stages.diffuse.load import load_pipeline
        from stretto.stages.diffuse.models import driven_model
        from stretto.stages.diffuse.own_loop import OwnLoop
        from stretto.stages.diffuse.traits import read_traits

        if config.quantize == "q4":
            logger.info("%s is held in q8, since four bits would spoil its images.", config.model)
        pipeline = load_pipeline(path, host.backend, is_quantised=config.quantize is not None)
        attach_adapters(pipeline, config.lora)
        model = driven_model(pipeline)
        traits = read_traits(pipeline, is_driven=model is not None)
        self.info = JobInfo("diffuse", asdict(traits))
        self._loop: Loop = DrivenLoop(model) if model else OwnLoop(pipeline)
        super().__init__(self._loop.most_running, host.trace)
        logger.info(
            "%s: %s, %dx%d, %s.",
            config.model,
            type(pipeline).__name__,
            traits.width,
            traits.height,
            "in Stretto's loop" if model else "in its own loop",
        )

    def open(self, job: Job) -> Order:
        """A replayed job begins its first unsent image again, from that image's own seed."""
        sent = job.bookmark.place or []
        fields, finished = dict(job.params), sum(preview is None for _, preview in sent)
        adapter = fields.pop("adapter", None)
        return Order(ImageParams(**fields), sent, finished, adapter)

    def step(self, ready: list[Work[Order]]) -> list[Work[Order]]:
        served = self._loop.step(ready)
        for work in served:
            if work.output is not None:
                if (
                    key := [*work.output["indices"], work.output.get("preview")]
                ) in work.state.sent:
                    work.output = None  # a preview from before the replay
                else:
                    work.state.sent.append(key)
        return served

    def bookmark(self, work: Work[Order]) -> Bookmark:
        return Bookmark(list(work.state.sent))

    def close(self, state: Order) -> None:
        if state.call is not None and state.call.stack is not None:
            state.call.stack.leave(state.call)
        if state.fiber is not None:
            state.fiber.cancel()
