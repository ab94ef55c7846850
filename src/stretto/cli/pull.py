"""`stretto pull`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from stretto.cli.flags import Projector, Revision, Verbose, log_to_stderr
from stretto.config import EngineConfig


def pull(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="A hub id, REPO:Q4_K_M, a voice as REPO:NAME, or a pipeline's .toml file.",
        ),
    ],
    revision: Revision = None,
    mmproj: Projector = None,
    verbose: Verbose = False,
) -> None:
    """Download the files that models need, and load nothing.

    --revision and --mmproj are for the first model.
    """
    from stretto.loading.source import open_source
    from stretto.server.lineup import Lineup
    from stretto.startup import find_any_model

    log_to_stderr(logging.DEBUG if verbose else logging.WARNING)
    config = EngineConfig(models[0], revision=revision, mmproj=mmproj)
    for wanted in Lineup.of(config, list(dict.fromkeys(models))).wanted:
        source = find_any_model(wanted)
        if source.kind == "tokens" and wanted.config.mmproj is not None:
            open_source(Path(source.path), wanted.config.mmproj).settings()
        if source.kind != "custom":
            print(f"{wanted.config.model} is in {source.path}")
