"""Kills one real worker under many models at once, and gathers what each then answers."""

import asyncio
from functools import partial
from pathlib import Path

from stretto.config import EngineConfig
from stretto.stages.jobs import Piece
from stretto.startup import Fleet, Wanted
from tests.composition.brake import BRAKE
from tests.composition.calls import CALLS, OPTIONS, Bench, Work, with_extra_args
from tests.composition.families import GENERATORS, POOLERS, Model
from tests.support.workers import kill, running, until, worker_of


def _wanted(folder: Path, **options) -> Wanted:
    return Wanted(EngineConfig(str(folder), **OPTIONS | {"cache_memory": "128MiB"} | options))


async def calls_through_a_kill(benches: dict[Model, Bench], brake: Path) -> dict[Model, list[Work]]:
    """Those that generate have begun their answers. The others' inputs are with the worker."""
    models = (_wanted(bench.folder, logits_processors=[BRAKE]) for bench in benches.values())
    braked = partial(with_extra_args, extra_args={"while_exists": str(brake)})
    works, submissions = {}, []

    async def submit(fleet: Fleet, some: list[Model]) -> None:
        for (model, bench), engine in zip(benches.items(), fleet.started, strict=True):
            if model in some:
                works[model] = bench.begin(engine, CALLS[:2], braked)
                for work in works[model]:
                    submissions.append(await engine.submit_rounds("id", work.rounds))

    def have_all_begun() -> bool:
        return all(work.is_mid_answer for each in works.values() for work in each)

    brake.touch()
    with running(*models) as fleet:
        await submit(fleet, GENERATORS)
        await until(have_all_begun)
        worker_of(fleet).suspend()
        await submit(fleet, POOLERS)
        brake.unlink()
        await kill(fleet)
        assert all(work.open_ids for each in works.values() for work in each)
        assert all(w.is_mid_answer for model in GENERATORS for w in works.get(model, ()))
        await until(lambda: all(each.finished for each in submissions))
        assert fleet.restarts == 1
    return works


async def jobs_through_a_kill(folders: dict[Model, Path]) -> dict[Model, list[Piece]]:
    """Each has given a piece, and cannot end: its input is not closed, or its images not read."""
    with running(*map(_wanted, folders.values())) as fleet:
        jobs, pieces = {}, {}
        for model, engine in zip(folders, fleet.started, strict=True):
            jobs[model] = job = engine.open(model.ask.params(engine.info, 0))
            for piece in model.ask.inputs(0)[:-1]:
                job.feed(piece)
            pieces[model] = [await anext(job)]
        await kill(fleet)
        assert all(engine.open_requests() for engine in fleet.started)
        for model, job in jobs.items():
            for piece in model.ask.inputs(0)[-1:]:
                job.feed(piece)
        async with asyncio.timeout(120):
            for model, job in jobs.items():
                pieces[model] += [piece async for piece in job]
        assert fleet.restarts == 1
    return pieces
