"""Lists the commands."""

from typing import Annotated

import typer

from stretto.cli import bench, run, serve
from stretto.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # the boxed layout cuts long flags short in a terminal of 80 columns
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(serve.serve)
app.command()(bench.bench)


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
