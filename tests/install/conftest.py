"""What is built once for all of these tests: a repository, its sdist, and the wheel from that.

`PYTHON` names another Python to install into, and `WHEEL` a wheel that is built already.
"""

import os
import shutil
from pathlib import Path

import pytest

from tests.install.environments import ROOT, Environment, call

_LITTER = (
    "answer.wav",
    "model-Q4_K_M.gguf",
    ".env",
    ".mypy_cache/cache.json",
    ".venv/pyvenv.cfg",
    "build/CMakeCache.txt",
    "src/stretto/__pycache__/version.cpython-311.pyc",
    "src/stretto/backends/native/_core.stale.so",
)


@pytest.fixture(scope="session")
def tracked():
    """The paths that a clone would have, if the work tree were committed."""
    names = call("git", "ls-files", "-z", cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


@pytest.fixture(scope="session")
def repository(tracked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in tracked:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in ("init", "add --all", "commit --no-gpg-sign --no-verify --message=All"):
        call(*git, *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("tools"))
    environment.install("abi3audit", "auditwheel", "build", "cibuildwheel", "twine")
    return environment


@pytest.fixture(scope="session")
def sdist(repository, tools, tmp_path_factory):
    """From a tree that has no git, and is littered as a used clone is."""
    tree = tmp_path_factory.mktemp("sdist") / "tree"
    shutil.copytree(repository, tree, ignore=shutil.ignore_patterns(".git"))
    for name in _LITTER:
        (tree / name).parent.mkdir(exist_ok=True)
        (tree / name).touch()
    tools.call("python", "-m", "build", "--sdist", "--outdir", tree.parent, tree)
    (file,) = tree.parent.glob("*.tar.gz")
    return file


@pytest.fixture(scope="session")
def wheel(sdist, tools):
    if given := os.environ.get("WHEEL"):
        return Path(given).resolve()
    tools.call("pip", "wheel", "--no-deps", "--no-cache-dir", sdist)
    (file,) = tools.folder.glob("*.whl")
    return file


@pytest.fixture(scope="session")
def core(wheel, tmp_path_factory):
    """The wheel, with no extra."""
    environment = Environment(tmp_path_factory.mktemp("core"))
    environment.install(wheel)
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture
def empty(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("empty"))
    yield environment
    shutil.rmtree(environment.folder)  # with torch, it can be gigabytes
