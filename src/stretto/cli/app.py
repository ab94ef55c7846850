"""Lists the commands."""

from collections.abc import Callable
from typing import Annotated

import typer

from stretto.cli import batch, bench, listing, pull, run, serve
from stretto.cli.command import Command
from stretto.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # the boxed layout cuts long flags short in a terminal of 80 columns
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "serve": serve.serve,
    "batch": batch.batch,
    "pull": pull.pull,
    "list": listing.list_models,
    "bench": bench.bench,
}
for name, command in _COMMANDS.items():
    summary = (command.__doc__ or "").partition("\n")[0]  # left to itself, Typer cuts it short
    app.command(name, cls=Command, short_help=summary)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stretto {__version__}")
        raise typer.Exit


@app.callback()
def stretto(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A fast, exact inference engine and OpenAI-compatible server for the machine you have."""
