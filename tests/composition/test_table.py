"""The page says what the tests do, and no cell can be left empty or claimed twice."""

import pytest

from tests.composition import test_cells
from tests.composition.families import WHISPER
from tests.composition.table import PAGE, entries_of, makes_no_sense, write_page


def test_the_page_is_up_to_date():
    page = write_page(entries_of(test_cells))
    assert PAGE.read_text(encoding="utf-8") == page, "run python -m tests.composition"


def test_a_cell_with_no_test_or_with_two_marks_is_refused():
    entries = entries_of(test_cells)
    with pytest.raises(AssertionError, match="Llama needs one test or reason for pausing"):
        write_page([entry for entry in entries if entry.feature != "pausing"])
    with pytest.raises(AssertionError, match="Whisper needs one test or reason for batching"):
        write_page([*entries, makes_no_sense("batching", WHISPER, "It is alone.")])
