"""Drives the stage that makes images."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from stretto.config import EngineConfig
from stretto.stages.diffuse.params import ImageParams, ImageTraits
from stretto.stages.diffuse.stage import DiffuseStage
from stretto.stages.host import Host
from stretto.stages.jobs import Job
from tests.support.jobs import Driver


class Easel(Driver):
    def __init__(self, folder: Path, **settings) -> None:
        config = EngineConfig(model=str(folder), threads=1, **settings)
        super().__init__(DiffuseStage(folder, config, Host(config)))
        self.traits = ImageTraits(**self.stage.info.traits)

    def add(self, request_id: str, adapter: str | None = None, **fields) -> None:
        params = asdict(self.traits.resolve(ImageParams(**fields)))
        self.stage.add(Job(request_id, params | {"adapter": adapter}))

    def steps(self, count: int) -> list[list[str]]:
        return [self.step() for _ in range(count)]

    def finished(self, request_id: str, key: str = "images") -> np.ndarray:
        end = self.ends[request_id]
        assert (end.finish_reason, end.error) == ("stop", None)
        pieces = [piece for piece in self.pieces[request_id] if "preview" not in piece]
        values = np.concatenate([piece[key] for piece in pieces])
        assert [i for piece in pieces for i in piece["indices"]] == list(range(len(values)))
        return values

    def previews(self, request_id: str) -> dict[tuple[int, int], np.ndarray]:
        """By index and number."""
        return {
            (index, piece["preview"]): image
            for piece in self.pieces[request_id]
            if "preview" in piece
            for index, image in zip(piece["indices"], piece["images"], strict=True)
        }
