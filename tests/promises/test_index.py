"""The TOML files here list what Stretto promises, and each promise names the tests that hold it."""

import ast
import tomllib
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@cache
def ids_in(path):
    """As pytest would collect them, less their parameters. Importing them would take far longer."""

    def walk(body, prefix):
        for node in body:
            if isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
                yield from walk(node.body, f"{prefix}::{node.name}")
            elif isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
                yield f"{prefix}::{node.name}"

    file = ROOT / path
    return set(walk(ast.parse(file.read_bytes()).body, path)) if file.is_file() else set()


@pytest.mark.parametrize("topic", sorted(HERE.glob("*.toml")), ids=lambda path: path.stem)
def test_every_promise_names_tests_that_exist(topic):
    promises = tomllib.loads(topic.read_text("utf-8"))["promise"]
    faults = []
    for promise in promises:
        says, tests = promise["says"], promise.get("tests")
        if not tests:
            faults.append(f"No test holds: {says}")
        lost = (test for test in tests or () if test not in ids_in(test.partition("::")[0]))
        faults += (f"{test} does not exist. Name the test that now holds: {says}" for test in lost)
    assert not faults, "\n".join(faults)
