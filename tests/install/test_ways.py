"""Each way to install gives a Stretto that runs and serves a real model, with no torch."""

import pytest

from stretto.backends.native import _core
from tests.install.environments import PYTHON, QUICK_BUILD, ROOT, SMOKE, call, chat, variables
from tests.install.smoke import fetch, serving

pytestmark = pytest.mark.slow


def check_runs_and_serves(environment, model):
    assert environment.packages() & {"stretto", "torch", "transformers"} == {"stretto"}
    assert "Paris" in environment.answer(model)
    with environment.serving(model) as url:
        assert "Paris" in chat(url)
        assert fetch(f"{url}/") == (ROOT / "src/stretto/server/playground/index.html").read_bytes()


def test_from_the_wheel(core, smollm):
    check_runs_and_serves(core, smollm)


def test_the_wheel_passes_cibuildwheels_test_on_every_instruction_set(core):
    expected = [f"run counts on {isa}" for isa in _core.instruction_sets()]
    assert core.call("python", SMOKE).splitlines() == [*expected, "serve counts"]


# With its cache, pip would keep the quick builds for later installs.
def test_from_the_sdist(empty, sdist, smollm):
    empty.install("--no-cache-dir", sdist, **QUICK_BUILD)
    check_runs_and_serves(empty, smollm)


def test_from_a_git_url(empty, repository, smollm):
    empty.install("--no-cache-dir", f"git+{repository.as_uri()}", **QUICK_BUILD)
    check_runs_and_serves(empty, smollm)


def test_make_run_in_a_new_clone(repository, tmp_path):
    call("git", "clone", repository, "clone", cwd=tmp_path)
    clone = tmp_path / "clone"
    command = ("make", "run", "ARGS=--port 0", f"PYTHON={PYTHON}")
    with serving(*command, cwd=clone, env=variables(**QUICK_BUILD)) as url:
        assert "Paris" in chat(url)
    assert "torch" not in call(clone / ".venv/bin/pip", "list", cwd=clone)
    assert call("git", "status", "--porcelain", cwd=clone) == ""
    assert "pip install" not in call(*command, "--dry-run", cwd=clone)
