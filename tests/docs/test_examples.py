"""Every example in the manual and in `examples` is run, or a table here says why it is not."""

import configparser
import re
import subprocess
import sys

import pytest
import yaml

from stretto.cluster.arguments import read_arguments
from stretto.config import EngineConfig
from stretto.pipeline.file import read_file
from tests.docs.checks import COMMANDS, check, check_command
from tests.docs.manual import (
    PAGES,
    ROOT,
    Example,
    commands_in,
    examples_of,
    first_cells,
    section_of,
    text_of,
)
from tests.docs.reader import Reader, Servers, shows
from tests.server.harness import CHAT

# An example that matches is only checked: see `checks.py`.
NOT_RUN = {
    r"pip install": "it would change the environment that the tests run in",
    r"^python -m build": "it compiles the core, which `make test-install` does",
    r"^cibuildwheel": "it needs Docker and a registry",
    r"^make test": "it is this suite",
    r"^make bench": "it needs an idle machine, and builds other engines",
    r"^make gpu-check|--device cuda": "it needs a GPU",
    r"--replicas|^serve deploy": "it starts Ray, which only `make test-ray` may do",
    r"^stretto serve MODEL": "MODEL stands for the reader's own",
    r"\bclaude$|open-webui serve|\[model_providers": "it is for another program",
    r"^plan = scheduler": "it is an outline of the worker's loop",
}
# These pages' examples are parts of one program, so a test that knows the parts runs them.
RUN_ELSEWHERE = {
    "extending": "tests/models/test_families.py",
    "logits-processors": "tests/test_logits.py",
}
# The others are slow. Pages that start the same server are neighbours, and so share it.
QUICK = ["responses-and-messages", "structured-output", "tools", "server", "python", "embeddings"]
SLOW = [page for page in PAGES if page not in [*QUICK, *RUN_ELSEWHERE]]

# What is done with each file in `examples`.
FILES = {
    "batch.py": "run below",
    "stream.py": "run below",
    "describe.toml": "read below, and run by tests/pipeline/test_examples.py",
    "voice.toml": "read below, and run by tests/pipeline/test_examples.py",
    "cluster.yaml": "read below, and deployed by tests/cluster/on_ray/test_cluster.py",
    "grafana.json": "it needs Grafana, so tests/server/test_watch.py checks its metrics",
    "stretto.service": "it needs systemd and root, so its command and variables are checked below",
    "Dockerfile": "it needs Docker and a registry, so its variables are checked below",
}


def runnable(examples: list[Example]) -> list[Example]:
    return [each for each in examples if not any(re.search(rule, each.text) for rule in NOT_RUN)]


@pytest.fixture(scope="module")
def servers():
    servers = Servers()
    yield servers
    servers.close()


@pytest.fixture
def reader(tmp_path, servers, monkeypatch):
    return Reader(tmp_path, servers, monkeypatch)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in RUN_ELSEWHERE])
def test_every_example_is_well_formed(page):
    for example in examples_of(page):
        check(example)


def test_the_tables_of_exceptions_are_current():
    texts = [example.text for page in PAGES for example in examples_of(page)]
    assert [rule for rule in NOT_RUN if not any(re.search(rule, text) for text in texts)] == []
    for page, test in RUN_ELSEWHERE.items():
        assert f'"{page}.md"' in (ROOT / test).read_text()
    assert {path.name for path in ROOT.glob("examples/*") if path.is_file()} == FILES.keys()


def test_the_readmes_first_screen_gets_an_answer(reader):
    serve, ask = runnable(examples_of("README", before="## What it does"))
    reader.follow(serve)
    reader.follow(Example(ask.place, "sh", ask.text, '{…"role":"assistant","content":"…}'))


def test_the_fields_that_the_pages_on_moving_call_refused_are_refused(reader):
    reader.follow(examples_of("from-vllm")[0])
    lists = [
        re.search(r"(?s)are a 400:(.*?)\.\s", text_of("from-vllm"))[1],
        " ".join(first_cells(section_of("from-llama-cpp", "Requests"))),
        re.search(r"- (.*) are a 400", text_of("from-ollama"))[1],
    ]
    for listed in lists:
        names = re.findall(r"`(\w+)`", listed)
        assert [reader.server.refusal(CHAT, **{name: 2})["param"] for name in names] == names != []
    assert reader.server.answer(CHAT, max_tokens=-1, stop=" ")["choices"][0]["stop_reason"] == " "


@pytest.mark.parametrize(
    "page",
    QUICK + [pytest.param(p, marks=pytest.mark.slow) for p in SLOW if runnable(examples_of(p))],
)
def test_a_page_works_as_written(page, reader):
    examples = runnable(examples_of(page))
    assert examples
    for example in examples:
        reader.follow(example)


@pytest.mark.parametrize(
    ("language", "text", "output"),
    [
        ("sh", "false | true\n", None),
        ("sh", "echo Rome\n", "Paris"),
        ("sh", "echo http://localhost:8000\n", None),
        ("sh", "echo http://127.0.0.1:8000\n", None),  # the page has started no server
        ("python", 'print("Rome")  # Paris\n', None),
    ],
)
def test_a_wrong_example_fails(reader, language, text, output):
    with pytest.raises(AssertionError, match=r"page\.md:1"):
        reader.follow(Example("page.md:1", language, text, output))


@pytest.mark.parametrize(
    ("script", "output"),
    [("batch.py", "What is the capital of France?…Paris…"), ("stream.py", "… tokens in … ms")],
)
def test_the_scripts_run(script, output):
    assert shows(
        output, subprocess.check_output([sys.executable, ROOT / "examples" / script], text=True)
    )


@pytest.mark.parametrize("name", ["describe.toml", "voice.toml"])
def test_the_pipeline_files_are_read_and_their_commands_parse(name, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = ROOT / "examples" / name
    assert len(read_file(file, EngineConfig("")).stages) > 1
    commands = list(commands_in("".join(re.findall(r"(?m)^#   (.*\n)", file.read_text()))))
    assert commands
    for command in commands:
        check(Example(name, "sh", command))


def test_the_cluster_config_has_arguments_that_the_application_takes():
    (application,) = yaml.safe_load((ROOT / "examples/cluster.yaml").read_text())["applications"]
    assert read_arguments(application["args"]).fronts == application["args"]["fronts"]


def test_the_units_command_parses():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "examples/stretto.service")
    check_command(unit["Service"]["ExecStart"].rpartition("/")[2].split())


@pytest.mark.parametrize("name", ["stretto.service", "Dockerfile"])
def test_the_variables_of_a_deployment_are_flags_of_serve(name):
    variables = re.findall(r"STRETTO_(\w+)", (ROOT / "examples" / name).read_text())
    assert variables
    assert set(map(str.lower, variables)) <= {each.name for each in COMMANDS["serve"].params}
