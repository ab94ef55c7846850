"""A program that was written against a release works with every later one."""

import pytest

from tests.surface import listing, record


@pytest.fixture(scope="module")
def present():
    return listing.present()


def test_nothing_public_is_removed_or_newly_demanded(present):
    assert record.breaks(record.read(), present) == []


def test_all_that_is_public_is_on_record(present):
    assert present == record.read(), "If this is meant to last, run `python -m tests.surface`."


def released(prompt, params=None, *, salt=None): ...


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda prompt, params=None, *, salt=None, more=0: 0, []),
        (lambda prompt=None, params=None, *, salt=None: 0, []),
        (lambda prompt, params=None: 0, ["f() has lost salt"]),
        (lambda prompt, *, params=None, salt=None: 0, ["f() has lost params@1"]),
        (lambda prompt, more=0, params=None, *, salt=None: 0, ["f() has lost params@1"]),
        (lambda prompt, params, *, salt=None: 0, ["f() now demands params"]),
    ],
)
def test_only_a_change_that_could_break_a_call_counts(later, expected):
    before, after = (
        {thing: set(words) for thing, words in listing.describe_function("f", each)}
        for each in (released, later)
    )
    assert record.breaks(before, after) == expected
