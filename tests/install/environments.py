"""New virtual environments outside the checkout, used as a user would use them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.install.smoke import fetch, serving

ROOT = Path(__file__).parents[2]
SMOKE = Path(__file__).with_name("smoke.py")
PYTHON = os.environ.get("PYTHON", sys.executable)
# Every instruction set takes minutes to compile, so only the wheel has them all.
QUICK_BUILD = {"CMAKE_ARGS": "-DSTRETTO_ONLY=portable"}
QUESTION = "Name the capital of France."

_OURS = re.compile(r"PYTHONPATH|VIRTUAL_ENV|TRITON_INTERPRET|MAKE\w+|MFLAGS|ARGS|MODEL|STRETTO_\w+")
_HUNG_S = 1800


def variables(**more):
    """This process's, without those that would lead back to the checkout or its settings."""
    return {name: value for name, value in os.environ.items() if not _OURS.fullmatch(name)} | more


def attempt(*command, cwd, **more):
    return subprocess.run(
        command, cwd=cwd, env=variables(**more), capture_output=True, text=True, timeout=_HUNG_S
    )


def call(*command, cwd, **more):
    done = attempt(*command, cwd=cwd, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def chat(url):
    messages = [{"role": "user", "content": QUESTION}]
    reply = fetch(f"{url}/v1/chat/completions", messages=messages, temperature=0, max_tokens=12)
    return json.loads(reply)["choices"][0]["message"]["content"]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv" / "bin"
        call(PYTHON, "-m", "venv", "venv", cwd=folder)

    def attempt(self, program, *arguments, **more):
        return attempt(self.bin / program, *arguments, cwd=self.folder, **more)

    def call(self, program, *arguments, **more):
        return call(self.bin / program, *arguments, cwd=self.folder, **more)

    def install(self, *arguments, **more):
        self.call("pip", "install", "--no-compile", *arguments, **more)

    def packages(self):
        listed = json.loads(self.call("pip", "list", "--format=json"))
        return {package["name"].lower() for package in listed}

    def answer(self, model, *flags):
        greedy = ("--temperature", "0", "--max-tokens", "12")
        return self.call("stretto", "run", model, QUESTION, *greedy, *flags)

    def serving(self, *arguments, **more):
        command = (self.bin / "stretto", "serve", *arguments, "--port", "0")
        return serving(*command, cwd=self.folder, env=variables(**more))
