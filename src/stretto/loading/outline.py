"""Learns what a model of tokens can do from its headers, without loading it."""

from dataclasses import dataclass
from pathlib import Path

from stretto.loading.model import read_blueprint, takes_quantize
from stretto.loading.pooling import load_pooling
from stretto.loading.rehearsal import Nowhere
from stretto.loading.source import ModelSource
from stretto.models.model import Task


@dataclass(frozen=True)
class Outline:
    tasks: tuple[Task, ...]
    takes_images: bool
    takes_quantize: bool


def read_outline(path: Path, source: ModelSource) -> Outline:
    """Refuses what `load_model` would refuse before it reads a weight."""
    settings, checkpoint, _, model, is_headless = read_blueprint(source)
    loaded = load_pooling(path, settings, model, checkpoint, Nowhere())
    tasks = (None if is_headless else model.task, loaded.pooling.task if loaded else None)
    return Outline(
        tuple(filter(None, tasks)),
        bool(model.encoder and model.encoder.result_width),
        takes_quantize(checkpoint),
    )
