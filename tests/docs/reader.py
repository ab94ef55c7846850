"""Follows a page as its reader would: each example in turn, in one folder and one interpreter."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pytest

from stretto.config import EngineConfig
from stretto.pipeline.file import read_file
from tests.docs.checks import recipe_of
from tests.docs.manual import Example
from tests.docs.props import provide
from tests.server.harness import Server, wait_for

_MANUALS_URL = "http://127.0.0.1:8000"
_ADDRESS = re.compile(r"\w+://[\w.:\[\]-]+|localhost|\d+\.\d+\.\d+\.\d+")
_TIMES = re.compile(r"\d\d:\d\d:\d\d|(?<=_ms=)\d+")


class Servers:
    """One server at a time, which is kept while pages ask for the same one."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._started: tuple[object, Server] | None = None

    def serve(self, arguments: list[str], folder: Path) -> Server:
        settings = arguments, {k: v for k, v in os.environ.items() if k.startswith("STRETTO_")}
        if self._started is None or self._started[0] != settings:
            self.close()
            log_path = folder / "server.log"
            command = ["stretto", "serve", *arguments, "--host", "127.0.0.1", "--port", "0"]
            with log_path.open("w") as log:
                process = self._stack.enter_context(subprocess.Popen(command, stderr=log))
            self._stack.callback(process.kill)  # the worker follows by itself
            server = Server(process, log_path)
            self._stack.enter_context(server.http)
            self._stack.enter_context(server.openai)
            self._started = settings, server
        return self._started[1]

    def close(self) -> None:
        self._started = None
        self._stack.close()


class Reader:
    def __init__(self, folder: Path, servers: Servers, patch: pytest.MonkeyPatch) -> None:
        self._folder, self._servers, self._patch = folder, servers, patch
        self.server: Server | None = None
        self._names: dict[str, object] = {"__name__": "__main__"}
        (folder / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setenv("CURL_HOME", str(folder))
        patch.setenv("no_proxy", "127.0.0.1", prepend=",")
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def follow(self, example: Example) -> None:
        provide(self._folder, example.text)
        if named := re.match(r"# (\w+\.(?:py|toml))\n", example.text):
            (self._folder / named[1]).write_text(example.text)
        match example.language:
            case "sh":
                self._run_command(example)
            case "python":
                self._run_python(example)
            case "toml":
                (file := self._folder / "pipeline.toml").write_text(example.text)
                assert read_file(file, EngineConfig("")).stages
            case "log":
                line = f"… {_TIMES.sub('…', example.text)} …"
                wait_for(lambda: shows(line, self.server.log), timeout_s=10)
            case language:
                pytest.fail(f"{example.place}: no test runs a block of {language!r}")

    def _run_command(self, example: Example) -> None:
        match example.words:
            case ["make", "run"]:
                program, *arguments = shlex.split(recipe_of("run")[-1])
                assert (Path(program).name, arguments[0]) == ("stretto", "serve")
                self._serve(arguments[1:])
            case ["stretto", "serve", *arguments]:
                assert example.text.startswith("stretto"), "set variables with export"
                self._serve(arguments)
            case ["export", assignment]:
                self._patch.setenv(*assignment.split("=", 1))
            case words:
                script = ["bash", "-eo", "pipefail", "-c", self._aimed(example)]
                done = subprocess.run(script, input="", capture_output=True, text=True, timeout=600)
                assert done.returncode == 0, f"{example.place}: {done.stderr}{done.stdout}"
                if example.output is not None:
                    assert shows(example.output, done.stdout), f"{example.place}: {done.stdout}"
                if "-o" in words:
                    assert (self._folder / words[words.index("-o") + 1]).stat().st_size

    def _serve(self, arguments: list[str]) -> None:
        self.server = self._servers.serve(arguments, self._folder)
        assert self.server.http.get("/ready").status_code == 200
        # An SDK that an example gives no address must not turn to its maker's service.
        self._patch.setenv("OPENAI_BASE_URL", f"{self.server.url}/v1")
        self._patch.setenv("ANTHROPIC_BASE_URL", self.server.url)

    def _run_python(self, example: Example) -> None:
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(self._aimed(example), example.place, "exec"), self._names)
        lines = printed.getvalue().splitlines()
        for result in re.findall(r"(?m)^ *print\(.*\)  # (.*)", example.text):
            assert any(shows(result, line) for line in lines), f"{example.place}: {lines}"

    def _aimed(self, example: Example) -> str:
        """Its text, with the page's own server as the only address in it."""
        addresses = set(_ADDRESS.findall(example.text))
        assert addresses <= {_MANUALS_URL}, f"{example.place} must use only {_MANUALS_URL}"
        if not addresses:
            return example.text
        assert self.server, f"{example.place} needs a server, and the page has started none"
        return example.text.replace(_MANUALS_URL, self.server.url)


def shows(shown: str, actual: str) -> bool:
    """Whether they agree apart from spacing, with any text for each ellipsis."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("…"))
    return bool(re.fullmatch(".*".join(parts), " ".join(actual.split())))
