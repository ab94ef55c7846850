"""The manual's tables have all the flags, routes and fields that exist, and no others."""

import dataclasses
import re
from pathlib import Path

import pytest
from typer.core import TyperOption

import stretto
from stretto.server.app import route_families
from stretto.server.options import ServerOptions
from tests.docs.checks import COMMANDS
from tests.docs.manual import PAGES, first_cells, prose_of, section_of, text_of

# Flags of other programs. The pages on moving have many more, in their tables' first columns.
FOREIGN = {
    "clients": {"--add-host"},
    "from-ollama": {"--modelfile"},
    "from-vllm": {"--trust-remote-code"},
    "gpu": {"--only", "--seconds", "--shapes"},
}
FOR_CONTRIBUTORS = {"development", "performance"}  # these describe the benchmarks' flags


def flags_in(text):
    return {flag.replace("--no-", "--") for flag in re.findall(r"(?<![\w-])--\w[\w-]*", text)}


def flags_of(command):
    options = (each for each in COMMANDS[command].params if isinstance(each, TyperOption))
    return {max(option.opts, key=len) for option in options}


def names_in(cells):
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def fields_of(kind):
    return {field.name for field in dataclasses.fields(kind)}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_section_has_its_flags_and_no_others(command):
    text = section_of("cli", f"`stretto {command}`")
    documented = flags_in(prose_of(text)) | {"--verbose"}
    if f"`{command}`" in section_of("cli", "Engine flags").partition("take these")[0]:
        documented |= flags_in(" ".join(first_cells(section_of("cli", "Engine flags"))))
    assert documented == flags_of(command)


def test_the_defaults_in_the_tables_of_flags_are_the_real_ones():
    rows = re.findall(r"(?m)^\| `--([\w-]+) [^`]*` \| `?([\d.]+|[\w-]+(?=`))`? \|", text_of("cli"))
    defaults = {each.name: each.default for each in COMMANDS["serve"].params}
    checked = {name: shown for name, shown in rows if defaults[name.replace("-", "_")] is not None}
    assert len(checked) > 10
    for name, shown in checked.items():
        assert str(defaults[name.replace("-", "_")]).removesuffix(".0") == shown, name


@pytest.mark.parametrize("page", [page for page in PAGES if page not in FOR_CONTRIBUTORS])
def test_every_flag_that_a_page_mentions_exists(page):
    text = prose_of(text_of(page))
    if page.startswith("from-"):
        text = re.sub(r"(?m)^\| .*? \|", "", text)
    known = {"--help", "--version"}.union(*map(flags_of, COMMANDS))
    assert flags_in(text) - known == FOREIGN.get(page, set())


def test_the_table_of_routes_has_every_route_and_no_others():
    documented = set()
    for cell in first_cells(section_of("server", "Routes"))[1:]:
        method = cell.strip("`").split()[0]
        documented |= {(method, re.sub(r"[A-Z]+", "*", p)) for p in re.findall(r"/[^`]*", cell)}
    routes = {
        (method, re.sub(r"\{.*?\}", "*", route.path))
        for family in route_families(ServerOptions(lora_dir=Path()))
        for route in family.router.routes
        for method in route.methods - {"HEAD"}
    }
    assert documented == routes - {("GET", "/playground/*")}  # the page's own files


@pytest.mark.parametrize("name", ["SamplingParams", "RequestOutput"])
def test_the_table_of_a_class_has_its_fields_and_no_others(name):
    cells = first_cells(section_of("python", f"`{name}`"))
    kind = getattr(stretto, name)
    assert fields_of(kind) <= names_in(cells) <= fields_of(kind) | set(dir(kind))


@pytest.mark.parametrize("name", ["CompletionOutput", "RequestMetrics", "Logprob"])
def test_the_parts_of_an_output_are_documented(name):
    text = section_of("python", "`RequestOutput`")
    assert fields_of(getattr(stretto, name)) <= names_in([text])
