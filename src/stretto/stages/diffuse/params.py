"""What a request asks of an image model, and what that model can honour."""

import re
import secrets
from dataclasses import dataclass, replace
from typing import Literal

from stretto.errors import RequestError, refusal
from stretto.params import as_number

MAX_IMAGES = 10
MAX_PREVIEWS = 3
MAX_PROMPT_CHARS = 32_000  # OpenAI's limit

_SIZE = re.compile(r"([1-9]\d{0,5})x([1-9]\d{0,5})", re.ASCII)
# name: (type, lowest, highest, may be None)
_NUMBERS: dict[str, tuple[type, int, int, bool]] = {
    "n": (int, 1, MAX_IMAGES, False),
    "seed": (int, -(2**63), 2**64 - 1, True),
    "num_inference_steps": (int, 1, 10_000, True),
    "guidance_scale": (float, 0, 100, True),
    "partial_images": (int, 0, MAX_PREVIEWS, False),
}


@dataclass(frozen=True)
class ImageParams:
    """A field left as `None` takes the model's default. Image i is drawn from `seed + i`."""

    prompt: str = ""
    negative_prompt: str | None = None
    n: int = 1
    size: str | None = None  # "WIDTHxHEIGHT", or "auto"
    seed: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    partial_images: int = 0  # previews of each image; fewer come if there are too few steps
    output_type: Literal["image", "latents"] = "image"  # "latents" gives them beside the images

    def __post_init__(self) -> None:
        _check_text("prompt", self.prompt)
        if self.negative_prompt is not None:
            _check_text("negative_prompt", self.negative_prompt)
        for name, (kind, low, high, optional) in _NUMBERS.items():
            value = getattr(self, name)
            if value is not None or not optional:
                object.__setattr__(self, name, as_number(name, value, kind, low, high))
        size = self.size
        if size is not None and not (
            isinstance(size, str) and (size == "auto" or _SIZE.fullmatch(size))
        ):
            raise refusal("size", "be 'auto' or a width and height such as '512x512'", size)
        if not isinstance(self.output_type, str) or self.output_type not in ("image", "latents"):
            raise refusal("output_type", "be 'image' or 'latents'", self.output_type)

    @property
    def width_and_height(self) -> tuple[int, int]:
        """Of resolved parameters."""
        width, height = str(self.size).split("x")
        return int(width), int(height)


@dataclass(frozen=True, kw_only=True)
class ImageTraits:
    """A model's defaults and limits."""

    takes_prompt: bool
    width: int
    height: int
    size_multiple: int | None = None  # of each side; `None` if it makes only its own size
    least_side: int = 1
    most_pixels: int = 0
    steps: int = 50
    least_steps: int = 1
    most_steps: int = 1000
    takes_guidance: bool = False
    guidance_scale: float | None = None
    takes_negative_prompt: bool = False
    gives_previews: bool = False
    gives_latents: bool = False

    def resolve(self, params: ImageParams) -> ImageParams:
        """Fills in the defaults and a seed, and refuses what the model cannot honour."""
        own_size = f"{self.width}x{self.height}"
        guidance = params.guidance_scale
        resolved = replace(
            params,
            negative_prompt=params.negative_prompt if self.takes_negative_prompt else None,
            size=own_size if params.size in (None, "auto") else params.size,
            seed=secrets.randbits(31) if params.seed is None else params.seed,
            num_inference_steps=params.num_inference_steps or self.steps,
            guidance_scale=self.guidance_scale if guidance is None else guidance,
        )
        for name, is_asked, is_possible in (
            ("negative_prompt", params.negative_prompt, self.takes_negative_prompt),
            ("guidance_scale", guidance is not None, self.takes_guidance),
            ("partial_images", params.partial_images, self.gives_previews),
            ("output_type", params.output_type == "latents", self.gives_latents),
        ):
            if is_asked and not is_possible:
                raise RequestError(
                    f"This model cannot honour {name} ({getattr(params, name)!r:.80}): "
                    "leave it out.",
                    name,
                )
        guidance = resolved.guidance_scale
        if params.negative_prompt and guidance is not None and guidance <= 1:
            raise RequestError(
                f"negative_prompt has no effect at a guidance_scale of {guidance:g}: raise that "
                "above 1, or leave it out.",
                "negative_prompt",
            )
        steps = resolved.num_inference_steps
        if steps and not self.least_steps <= steps <= self.most_steps:
            rule = f"be between {self.least_steps} and {self.most_steps} for this model"
            raise refusal("num_inference_steps", rule, steps)
        if resolved.size != own_size:
            self._check_size(resolved, own_size)
        return resolved

    def _check_size(self, params: ImageParams, own_size: str) -> None:
        width, height = params.width_and_height
        if self.size_multiple is None:
            rule = f"be {own_size}, the only one that this model makes"
        elif width * height > self.most_pixels:
            rule = f"have at most {self.most_pixels:,} pixels for this model, such as {own_size}"
        elif any(side % self.size_multiple or side < self.least_side for side in (width, height)):
            rule = (
                f"have sides that are multiples of {self.size_multiple} and at least "
                f"{self.least_side} for this model, such as {own_size}"
            )
        else:
            return
        raise refusal("size", rule, params.size)


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise refusal(name, "be a string", text)
    if len(text) > MAX_PROMPT_CHARS:
        raise RequestError(
            f"{name} must have at most {MAX_PROMPT_CHARS:,} characters, but has {len(text):,}.",
            name,
        )
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise RequestError(
            f"{name} has a lone surrogate at character {surrogate.start()}: send valid Unicode.",
            name,
        )
