"""What a user asks of the models that have no tokens: voices, and those that make images."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

from stretto.stages.diffuse.params import ImageParams, ImageTraits
from stretto.stages.jobs import Job, JobInfo, JobStage, Piece
from tests.support.diffusion import largest_difference
from tests.support.jobs import Driver
from tests.support.voices import STEADY, joined

_TEXTS = [["One, two. ", "Go on. "], ["Good morning. ", "Come in."], ["Is it far? ", "No."]]


@dataclass(frozen=True)
class Errands:
    """Jobs of different numbers differ. Each gives several pieces."""

    params: Callable[[JobInfo, int], dict]
    inputs: Callable[[int], list[Piece | None]]
    agree: Callable[[list[Piece], list[Piece]], bool]

    def start(self, stage: JobStage, number: int, name: str = "", **more) -> str:
        name = name or str(number)
        stage.add(Job(name, self.params(stage.info, number) | more))
        for piece in self.inputs(number):
            stage.feed(name, piece)
        return name

    def alone(self, stage: JobStage, number: int, **more) -> list[Piece]:
        driver, name = Driver(stage), self.start(stage, number, **more)
        driver.run()
        assert driver.ends[name].finish_reason == "stop"
        return driver.pieces[name]


def _same_speech(ours: list[Piece], theirs: list[Piece]) -> bool:
    return all(map(np.array_equal, joined(ours), joined(theirs)))


def _image_params(info: JobInfo, number: int) -> dict:
    params = ImageParams(f"cat {number}", n=4 - number, seed=10 * number, num_inference_steps=3)
    return asdict(ImageTraits(**info.traits).resolve(params))


def _same_images(ours: list[Piece], theirs: list[Piece]) -> bool:
    """torch's sums depend on the batch, so a pixel is promised only to within 2 of 255."""
    images = (np.concatenate([piece["images"] for piece in pieces]) for pieces in (ours, theirs))
    return largest_difference(*images) <= 2


SPEECH = Errands(
    lambda info, number: STEADY | {"speed": 1 + number / 2},
    lambda number: [*({"text": text} for text in _TEXTS[number]), None],
    _same_speech,
)
IMAGES = Errands(_image_params, lambda number: [], _same_images)
