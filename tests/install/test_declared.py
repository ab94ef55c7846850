"""Whatever the source imports is declared, in the core or in the extra that leads there."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.utils import canonicalize_name

from tests.install.declared import PROJECT, USERS, extra_of, modules, requirements


@pytest.fixture(scope="module")
def imports():
    """For each third-party import: the module that has it, and the packages that provide it."""
    providers = packages_distributions()
    return [
        (module, set(map(canonicalize_name, providers.get(name, [name]))))
        for module, file in modules().items()
        for name in imported_by(file) - {"stretto", *sys.stdlib_module_names}
    ]


def imported_by(file):
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def test_every_import_is_declared(imports):
    declared = {extra: requirements() | requirements(extra) for extra in (None, *USERS)}
    for module, packages in imports:
        assert packages & declared[extra_of(module)].keys(), f"{module} imports {packages}"


def test_the_core_declares_nothing_that_it_does_not_use(imports):
    imported = {package for _, packages in imports for package in packages}
    indirect = {"python-multipart", "uvloop"}  # Starlette and uvicorn look for them
    assert requirements().keys() - imported == indirect


def test_every_extra_has_users():
    assert PROJECT["optional-dependencies"].keys() == {"dev", *USERS}
    assert set(map(extra_of, modules())) == {None, *USERS}
