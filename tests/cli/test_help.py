"""`--help` is grouped, and answers at once."""

import re
import subprocess
import sys

import pytest
from typer.core import TyperOption
from typer.main import get_command
from typer.testing import CliRunner

from stretto.cli.app import app

COMMANDS = get_command(app).commands
HEAVY = {
    "numpy",
    "tokenizers",
    "starlette",
    "huggingface_hub",
    "asyncio",
    "rich",
    "msgspec",
    "httpx",
}


def test_flags_are_listed_once_under_their_titles():
    text = CliRunner().invoke(app, ["serve", "--help"]).stdout
    sections = dict(re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", text, re.MULTILINE))
    assert "--cache-memory" in sections["Speed and memory"]
    assert "--api-key" in sections["Access"]
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", "".join(sections.values()), re.MULTILINE)
    assert sorted(listed) == sorted([*flags_of("serve"), "--help"])


def test_the_commands_are_summed_up_in_whole_sentences():
    commands = CliRunner().invoke(app, ["--help"]).stdout.partition("Commands:")[2]
    assert "or run a pipeline once." in " ".join(commands.split())
    assert "..." not in commands


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "stretto", *command, "--help"]
    trace = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY


def flags_of(command):
    options = (each for each in COMMANDS[command].params if isinstance(each, TyperOption))
    return [max(option.opts, key=len) for option in options]
