"""`stretto batch`."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stretto.cli.flags import MODEL_HELP, RayAddress, Replicas, engine_command
from stretto.cli.terminal import note
from stretto.config import EngineConfig

if TYPE_CHECKING:
    from stretto.batch.job import Job
    from stretto.batch.ledger import Ledger

_INTERRUPTED = 130
_REDRAW_S = 0.2
_LOG_S = 30


@engine_command(log_level=logging.WARNING)
def batch(
    config: EngineConfig,
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="A request on each line, in OpenAI's batch format.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Add the results to this file.")
    ],
    served_model_name: Annotated[
        str | None,
        typer.Option(
            help="What the requests call the model. By default, MODEL.",
            metavar="NAME",
            rich_help_panel="Models",
        ),
    ] = None,
    replicas: Replicas = None,
    ray_address: RayAddress = None,
) -> None:
    """Answer a file of requests for chat, completions and embeddings.

    Stop it at any moment. The same command goes on where it was.
    """
    from stretto.batch.job import open_job
    from stretto.cluster.recipe import Recipe

    recipe = Recipe(config, [model], [served_model_name] if served_model_name else [])
    with open_job(recipe.lineup(), source, output) as job:
        ledger = job.ledger
        if 0 < ledger.done < ledger.total:
            note(f"Going on from {_tally(ledger)}.")
        try:
            if ledger.done < ledger.total and (replicas or ray_address is not None):
                from stretto.cluster.on_ray.batch import run_job_on_ray

                with _progress(ledger) as report:
                    run_job_on_ray(job, recipe, replicas or 1, ray_address, report)
            elif ledger.done < ledger.total:
                _answer(job)
        except KeyboardInterrupt:
            note(f"Stopped at {_tally(ledger)}. Run the command again to go on.")
            raise typer.Exit(_INTERRUPTED) from None
    note(f"Done: {_tally(ledger)}. The results are in {output}.")


def _answer(job: "Job") -> None:
    from stretto.batch.runner import run_job
    from stretto.startup import start_fleet

    fleet = start_fleet(job.lineup.wanted)
    try:
        with _progress(job.ledger) as report:
            run_job(job, fleet, report)
    finally:
        fleet.shutdown()


def _progress(ledger: "Ledger") -> AbstractContextManager[Callable[[], None]]:
    return (_bar if sys.stderr.isatty() else _log)(ledger)


@contextmanager
def _bar(ledger: "Ledger") -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    bar = Progress(
        *(BarColumn(), "{task.description}", TimeRemainingColumn()),
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would take from the model's cores
        transient=True,
        speed_estimate_period=600,  # answers end in bursts, which may be minutes apart
    )
    task = bar.add_task(_tally(ledger), total=ledger.total, completed=ledger.done)

    def draw() -> None:
        bar.update(task, completed=ledger.done, description=_tally(ledger), refresh=True)

    with bar:
        yield _at_most_every(_REDRAW_S, draw, -math.inf)


@contextmanager
def _log(ledger: "Ledger") -> Iterator[Callable[[], None]]:
    yield _at_most_every(_LOG_S, lambda: note(f"{_tally(ledger)}."), time.monotonic())


def _at_most_every(gap_s: float, act: Callable[[], None], last_s: float) -> Callable[[], None]:
    def maybe() -> None:
        nonlocal last_s
        if (now_s := time.monotonic()) - last_s >= gap_s:
            last_s = now_s
            act()

    return maybe


def _tally(ledger: "Ledger") -> str:
    failed = f", {ledger.failed:,} with an error" if ledger.failed else ""
    return f"{ledger.done:,} of {ledger.total:,} lines{failed}"
