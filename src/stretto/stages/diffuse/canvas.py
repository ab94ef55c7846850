"""One image while it is denoised, with a scheduler and a random stream of its own."""

import copy
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.errors import ModelError
from stretto.stages.diffuse.models import DrivenModel
from stretto.stages.diffuse.params import ImageParams


def generator_for(params: ImageParams, index: int) -> torch.Generator:
    assert params.seed is not None
    return torch.Generator().manual_seed((params.seed + index) % 2**64)


@dataclass(frozen=True)
class Draft:
    """A sample that is still to be decoded."""

    index: int
    sample: Tensor
    preview: int | None  # its number, or `None` for the finished image


class Canvas:
    def __init__(
        self,
        model: DrivenModel,
        params: ImageParams,
        index: int,
        conditions: Tensor,
        adapter: str | None,
    ) -> None:
        self.conditions, self.adapter = conditions, adapter
        self._model, self._index, self._guidance = model, index, params.guidance_scale
        self._scheduler = copy.deepcopy(model.scheduler)
        self._scheduler.set_timesteps(params.num_inference_steps)
        generator = generator_for(params, index)
        is_random = "generator" in inspect.signature(self._scheduler.step).parameters
        self._step_arguments = {"generator": generator} if is_random else {}
        self._sample = model.noise(params, self._scheduler, generator)
        self._done = 0
        steps, parts = len(self._scheduler.timesteps), params.partial_images + 1
        self._previews_after = sorted({steps * part // parts for part in range(1, parts)} - {0})

    @property
    def is_finished(self) -> bool:
        return self._done == len(self._scheduler.timesteps)

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its part of the denoiser's next batch: samples, timesteps and conditions."""
        timestep, count = self._scheduler.timesteps[self._done], len(self.conditions)
        sample = self._model.scale(self._sample, self._scheduler, timestep)
        return sample.expand(count, -1, -1, -1), timestep.expand(count), self.conditions

    def advance(self, prediction: Tensor) -> Draft | None:
        """Takes the denoiser's output for its rows."""
        if len(prediction) == 2:
            unwanted, wanted = prediction.chunk(2)
            prediction = unwanted + (wanted - unwanted).mul(self._guidance or 0)
        timestep = self._scheduler.timesteps[self._done]
        wants_preview = self._done + 1 in self._previews_after
        noisy = self.rows()[0][:1] if wants_preview else None
        output = self._scheduler.step(prediction, timestep, self._sample, **self._step_arguments)
        self._sample = output.prev_sample
        self._done += 1
        if not self._sample.isfinite().all():
            raise ModelError(
                f"The image overflowed at step {self._done}: try other settings or another model."
            )
        if noisy is not None:
            clean = output.get("pred_original_sample", output.get("denoised"))
            if clean is None:
                clean = self._estimate_clean(noisy, prediction, int(timestep))
            return Draft(self._index, clean, self._previews_after.index(self._done))
        return Draft(self._index, self._sample, None) if self.is_finished else None

    def _estimate_clean(self, noisy: Tensor, prediction: Tensor, timestep: int) -> Tensor:
        """For a scheduler that keeps its own estimate to itself, as PNDM and DPM++ do."""
        alphas = getattr(self._scheduler, "alphas_cumprod", None)
        kind = self._scheduler.config.get("prediction_type")
        if alphas is None or kind not in ("epsilon", "v_prediction"):
            return self._sample
        alpha = float(alphas[min(timestep, len(alphas) - 1)])
        signal, noise = alpha**0.5, (1 - alpha) ** 0.5
        clean: Tensor = (
            (noisy - noise * prediction) / signal
            if kind == "epsilon"
            else signal * noisy - noise * prediction
        )
        return clean
