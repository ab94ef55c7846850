"""What the `model` of a request stands for: a model, a model with an adapter, or a graph."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource
from stretto.errors import RequestError
from stretto.front.async_engine import AsyncEngine
from stretto.front.jobs import JobEngine
from stretto.front.tasks import Use
from stretto.loading.adapter import ADAPTER_FILES
from stretto.pipeline.graph import Graph
from stretto.pipeline.spec import single_stage
from stretto.server.served.abilities import Abilities
from stretto.startup import Engine, Wanted
from stretto.text.templates import DEFAULT


@dataclass(frozen=True)
class ServedGraph:
    """A pipeline, a voice or an image model."""

    name: str
    graph: Graph
    uses: tuple[Use, ...]
    is_part: bool = False  # it is here only as a stage of a pipeline
    parent: str | None = None  # set with an adapter
    adapters: tuple["ServedGraph", ...] = ()  # the same model, with each of those in `lora`

    @property
    def abilities(self) -> Abilities:
        gives = (stage.node.gives[0] for stage in self.graph.finals)
        return Abilities.of(self.uses, self.graph.takes, gives)


@dataclass(frozen=True)
class ServedModel:
    """A model of tokens."""

    name: str
    engine: AsyncEngine
    is_part: bool = False
    parent: str | None = None  # set with an adapter
    adapter: Path | None = None
    lora_dir: Path | None = None  # set if a client chose the adapter, which must stay inside it

    @property
    def uses(self) -> tuple[Use, ...]:
        return self.engine.intake.info.tasks

    @property
    def abilities(self) -> Abilities:
        info, codec = self.engine.intake.info, self.engine.intake.codec
        sees = info.takes_images and codec.vision is not None
        return Abilities.of_tokens(info.tasks, DEFAULT in codec.template.sources, sees)

    def with_adapter(self, name: str, folder: Path, lora_dir: Path | None = None) -> Self:
        return replace(self, name=name, parent=self.name, adapter=folder, lora_dir=lora_dir)

    def source(self, field: str = "model") -> AdapterSource | None:
        """Reads files, so it must not run on the event loop."""
        if self.adapter is None:
            return None
        # Checked for every request, since a link may be put in after the adapter was loaded.
        folder = self.adapter if self.lora_dir is None else _inside(self.lora_dir, self.adapter)
        if folder is None:
            raise RequestError(
                f"The adapter {self.name!r:.200} at {str(self.adapter)!r:.200} is not inside "
                "--lora-dir. Put its folder and files there, with no link that leads out.",
                field,
            )
        return self.engine.intake.adapters.check(folder, field)


Served = ServedModel | ServedGraph


def serve_engine(name: str, wanted: Wanted, engine: Engine, is_part: bool = False) -> Served:
    if isinstance(engine, JobEngine):
        return _serve_jobs(name, wanted.config, engine, is_part)
    return ServedModel(name, engine, is_part)


def _serve_jobs(name: str, config: EngineConfig, engine: JobEngine, is_part: bool) -> ServedGraph:
    def graph(lora: dict[str, str]) -> Graph:
        return Graph(single_stage(replace(config, lora=lora)), [engine])

    uses = (engine.info.task,)
    adapters = tuple(
        ServedGraph(adapter, graph({adapter: path}), uses, is_part, parent=name)
        for adapter, path in config.lora.items()
    )
    return ServedGraph(name, graph({}), uses, is_part, adapters=adapters)


def _inside(root: Path, path: Path) -> Path | None:
    """Where `path` leads from `root`, unless it or one of an adapter's files leads out."""
    try:
        root = root.resolve()
        folder = (root / path).resolve()
        places = [folder, *((folder / name).resolve() for name in ADAPTER_FILES)]
    except (OSError, ValueError, RuntimeError):  # a NUL in the path, or links that form a loop
        return None
    return folder if all(place.is_relative_to(root) for place in places) else None
