"""Whatever the source imports is declared, in the core or in the extra that leads there."""

import ast
import sys
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from tests.install.declared import PROJECT, USERS, extra_of, modules, requirements


def third_party_imports(file):
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names} - {"stretto", *sys.stdlib_module_names}


def test_every_import_is_declared():
    providers = packages_distributions()
    undeclared = []
    for module, file in modules().items():
        declared = requirements() | requirements(extra_of(module))
        for name in third_party_imports(file):
            if not declared.keys() & map(canonicalize_name, providers.get(name, [name])):
                undeclared.append(f"{module} imports {name}")
    assert undeclared == []


def test_every_extra_has_users():
    assert PROJECT["optional-dependencies"].keys() == {"dev", *USERS}
    assert set(map(extra_of, modules())) == {None, *USERS}
