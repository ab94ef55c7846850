"""What can be checked of an example without running it."""

import ast
import os
import re
import subprocess
import tomllib

from typer.main import get_command

from stretto.cli.app import app
from tests.docs.manual import ROOT, Example

COMMANDS = get_command(app).commands
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def check(example: Example) -> None:
    match example.language:
        case "python":
            ast.parse(example.text, example.place)
        case "toml":
            tomllib.loads(example.text)
        case "sh":
            subprocess.run(["bash", "-n"], input=example.text, text=True, check=True)
            check_command(example.words)
        case language:
            assert language == "log", f"{example.place}: no test reads a block of {language!r}"


def check_command(words: list[str]) -> None:
    match words:
        case ["stretto", name, *arguments] if not name.startswith("-"):
            ends = [index for index, word in enumerate(arguments) if word in (">", "|", "&&")]
            COMMANDS[name].make_context(name, arguments[: min(ends, default=None)])
        case ["make", *arguments]:
            assert recipe_of(*arguments)
    for word in words:
        if extras := re.fullmatch(r"\S*\[([a-z,]+)\]", word):
            assert set(extras[1].split(",")) <= PROJECT["optional-dependencies"].keys()
        if word.startswith(("examples/", "tests/")):
            assert (ROOT / word).exists(), f"{word} does not exist"


def recipe_of(*arguments: str) -> list[str]:
    """The commands that `make` would run. A `make` that runs the tests passes it no variable."""
    command = ["make", "--dry-run", "--no-print-directory", *arguments]
    environment = {"PATH": os.environ["PATH"]}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
