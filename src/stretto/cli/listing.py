"""`stretto list`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from stretto.cli.flags import Verbose, log_to_stderr
from stretto.cli.terminal import note
from stretto.config import format_bytes
from stretto.errors import ConfigError


def list_models(
    model_dir: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Look in this folder too. Repeat it for more."),
    ] = None,
    verbose: Verbose = False,
) -> None:
    """List the models on disk that `stretto serve` can offer."""
    from stretto.server.demand.shelf import NOTHING_ON_DISK, Shelf

    log_to_stderr(logging.DEBUG if verbose else logging.WARNING)
    stock = Shelf([_folder(given) for given in model_dir or ()], with_hub_cache=True).scan()
    rows = [(o.name, o.kind, format_bytes(o.file_bytes)) for o in stock.offers.values()]
    if rows:
        _print_table([("NAME", "KIND", "SIZE"), *rows])
    else:
        note(NOTHING_ON_DISK)
    if verbose:
        for name, reason in stock.refused.items():
            note(f"{name} cannot be served. {reason}")
    elif stock.refused:
        count = len(stock.refused)
        note(f"Left out: {count} that cannot be served. --verbose says why.")


def _folder(given: str) -> Path:
    if not (given and (folder := Path(given).expanduser()).is_dir()):
        raise ConfigError(f"--model-dir {given!r} is not a folder. Check the path.")
    return folder


def _print_table(rows: list[tuple[str, str, str]]) -> None:
    names, kinds, sizes = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, kind, size in rows:
        print(f"{name:<{names}}  {kind:<{kinds}}  {size:>{sizes}}")
