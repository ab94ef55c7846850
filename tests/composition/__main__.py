"""Rewrites docs/composition.md from the tests."""

from tests.composition import test_cells
from tests.composition.table import PAGE, entries_of, write_page

PAGE.write_text(write_page(entries_of(test_cells)), encoding="utf-8")
