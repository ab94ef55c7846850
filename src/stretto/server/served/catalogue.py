"""Gives each model its name, and finds the one that a request means."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from itertools import islice

from stretto.front.tasks import Use, wrong_use
from stretto.pipeline.graph import Graph
from stretto.server.demand.offer import Offer
from stretto.server.demand.residents import Residents
from stretto.server.demand.shelf import NOTHING_ON_DISK, Shelf
from stretto.server.lineup import Lineup
from stretto.server.options import ServerOptions
from stretto.server.sending.errors import HTTPError
from stretto.server.served.choice import Entry, best_suited, fit, is_stand_in, only_one
from stretto.server.served.model import Served, ServedGraph, ServedModel, serve_engine
from stretto.startup import Engine, Fleet

logger = logging.getLogger("stretto")


class Catalogue:
    """The models that were named at start-up, and behind them those that are offered from disk."""

    def __init__(self, lineup: Lineup, fleet: Fleet, options: ServerOptions) -> None:
        """The fleet was started with `lineup.wanted`."""
        self.fleet = fleet
        self.config = lineup.config
        self._named = _name_models(lineup, fleet.started)
        self.first_name = next(iter(self._named), None)
        self._residents = Residents(fleet, lineup.config, options.idle_timeout)
        self._bases: dict[str, ExitStack] = {}  # by adapter, the hold on its model
        self._shelf = Shelf(options.model_dirs, with_hub_cache=not self._named)
        self._has_shelf = bool(options.model_dirs) or not self._named
        self._stock = self._shelf.scan()
        self._scanning = asyncio.Lock()
        self._scanned_at_ns = 0
        if not self.entries:
            logger.warning("%s It is then served without a restart.", NOTHING_ON_DISK)

    @property
    def models(self) -> dict[str, Served]:
        """Those that are loaded."""
        return self._residents.models | self._named

    @property
    def entries(self) -> dict[str, Entry]:
        """Loaded or not, as of the last `refresh`."""
        return {**self._named, **self._stock.offers, **self.models}

    def describe(self) -> str:
        """For the log."""
        offered = [name for name in self._stock.offers if name not in self._named]
        on_demand = f"{len(offered)} on demand" + (f" ({', '.join(offered)})" if offered else "")
        return ", ".join([*self._named, *([on_demand] if self._has_shelf else [])])

    async def refresh(self) -> None:
        """Looks at the disk again. All who wait for one look share the next."""
        if not self._has_shelf:
            return
        asked_at_ns = time.perf_counter_ns()
        async with self._scanning:
            if self._scanned_at_ns <= asked_at_ns:
                started_at_ns = time.perf_counter_ns()
                self._stock = await asyncio.to_thread(self._shelf.scan)
                self._scanned_at_ns = started_at_ns

    async def named(self, name: str, field: str = "model") -> Entry:
        """A name is only ever looked up, and never read as a path or sent to the hub."""
        if model := self._loaded(name):
            return model
        await self.refresh()
        if entry := self._loaded(name) or self._stock.named(name):
            return entry
        raise HTTPError(404, self._why_unknown(name), field, "model_not_found")

    def is_unnamed(self, name: str | None, use: Use) -> bool:
        return not name or (is_stand_in(name, use) and name not in self.entries)

    async def find(self, name: str | None, use: Use) -> Served:
        """A request that names no model gets the only one of its kind, with no adapter."""
        if name and not self.is_unnamed(name, use):
            if fit(entry := await self.named(name), use) is None:
                raise wrong_use(entry.uses, use)
        else:
            candidates = await self.candidates(use)  # which may find a model of that very name
            entry = only_one([each for each in candidates if each.name == name] or candidates, use)
        return await self.load(entry)

    async def load(self, entry: Entry) -> Served:
        """Call `hold` before the next `await`."""
        if isinstance(entry, Offer):
            return await self._residents.load(entry)
        if isinstance(entry, ServedGraph):
            return entry
        if entry.parent and entry.parent not in self._named and entry.engine.failure:
            return await self._move_adapter(entry, entry.parent)
        return entry

    def hold(self, model: Served) -> AbstractContextManager[None]:
        """Open while a request uses the model."""
        return self._residents.hold(model.parent or model.name)

    async def candidates(self, use: Use) -> list[Entry]:
        """At least one. Being loaded makes no model a better one."""
        if not self._has_named_for(use):
            await self.refresh()
        if not (entries := self.entries):
            raise HTTPError(404, NOTHING_ON_DISK, "model", "model_not_found")
        named = [model for model in self._named.values() if not model.parent]
        others = [entry for name, entry in entries.items() if name not in self._named]
        wholes, parts = ([m for m in named if m.is_part == is_part] for is_part in (False, True))
        return best_suited([wholes, parts, others], use)

    def add_adapter(self, model: ServedModel) -> None:
        """Its base stays loaded for as long as it has the name."""
        held = ExitStack()
        held.enter_context(self.hold(model))
        self.remove_adapter(model.name)
        self._named[model.name], self._bases[model.name] = model, held

    def remove_adapter(self, name: str) -> None:
        self._named.pop(name, None)
        self._bases.pop(name, ExitStack()).close()

    async def _move_adapter(self, adapter: ServedModel, base_name: str) -> ServedModel:
        """A new worker could not load its model as it was, so that is loaded afresh."""
        if not isinstance(base := await self.load(await self.named(base_name)), ServedModel):
            raise wrong_use(base.uses, adapter.uses[0])
        moved = replace(adapter, engine=base.engine)
        if self._named.get(adapter.name) is adapter:  # else it was unloaded or replaced meanwhile
            self.add_adapter(moved)
        return moved

    def _loaded(self, name: str) -> Served | None:
        if name not in (models := self.models) and (offer := self._stock.named(name)):
            name = offer.name
        return models.get(name)

    def _has_named_for(self, use: Use) -> bool:
        """Whether nothing on disk could suit better."""
        return any(fit(model, use) == 0 for model in self._named.values() if not model.parent)

    def _why_unknown(self, name: str) -> str:
        if name in self._stock.refused:
            return f"The model {name!r:.200} cannot be served. {self._stock.refused[name]}"
        known = f"Known models: {', '.join(self.entries)}." if self.entries else NOTHING_ON_DISK
        can_pull = self._shelf.with_hub_cache and self.entries
        hint = " `stretto pull` adds more." if can_pull else ""
        return f"The model {name!r:.200} is not served here. {known}{hint}"


def _name_models(lineup: Lineup, engines: Sequence[Engine]) -> dict[str, Served]:
    """A pipeline's models can be asked by their own names too, unless those are taken."""
    models: dict[str, Served] = {}

    def add(model: Served) -> None:
        models[model.name] = model
        if isinstance(model, ServedModel):
            for adapter, folder in model.engine.intake.adapters.named.items():
                models.setdefault(adapter, model.with_adapter(adapter, folder))
        else:
            for adapted in model.adapters:
                models.setdefault(adapted.name, adapted)

    left = iter(engines)
    for name, wanted in lineup.models.items():
        add(serve_engine(name, wanted, next(left)))
    for pipeline in lineup.pipelines:
        graph = Graph(pipeline, list(islice(left, len(pipeline.stages))))
        add(ServedGraph(pipeline.name, graph, ("chat",)))
    stages = (stage for pipeline in lineup.pipelines for stage in pipeline.stages)
    for stage, engine in zip(stages, engines[len(lineup.models) :], strict=True):
        if stage.model.options is None and stage.title not in models:
            add(serve_engine(stage.title, stage.model, engine, is_part=True))
    return models
