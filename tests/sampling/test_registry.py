"""Processors are named at start-up: as classes, as strings, or by an installed package."""

import pytest

from stretto.errors import ConfigError
from stretto.logits import AdapterLogitsProcessor
from stretto.sampling.registry import load_processor_classes
from tests.support.processors import Scripted, ScriptedLate

MODULE = "tests.support.processors"


def install(folder, monkeypatch, target):
    info = folder / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[stretto.logits_processors]\nmine = {target}\n")
    monkeypatch.syspath_prepend(folder)


def test_classes_and_strings_load_in_order_and_once_each():
    named = [f"{MODULE}:ScriptedLate", Scripted, ScriptedLate]
    assert load_processor_classes(named) == [ScriptedLate, Scripted]


def test_installed_processors_come_first(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, f"{MODULE}:ScriptedLate")
    assert load_processor_classes([]) == [ScriptedLate]
    assert load_processor_classes([Scripted, ScriptedLate]) == [ScriptedLate, Scripted]


def test_an_installed_processor_that_is_broken_is_named(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "no_such_module:Gone")
    with pytest.raises(ConfigError, match="no_such_module:Gone"):
        load_processor_classes([])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (f"{MODULE}.Scripted", "as module:Class"),
        ("no_such_module:Gone", "No module named 'no_such_module'"),
        (f"{MODULE}:Gone", "no attribute 'Gone'"),
        (f"{MODULE}:ban_by_history", "not a subclass"),
        (Scripted(None, "cpu", False), "not a subclass"),
        (AdapterLogitsProcessor, "must define is_argmax_invariant, new_req_logits_processor"),
    ],
)
def test_anything_else_is_refused_with_its_cause(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        load_processor_classes([entry])
