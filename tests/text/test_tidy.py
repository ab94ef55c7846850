"""Spaces are cleaned up as transformers does it, however the text is divided."""

from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerBase

from stretto.text.tidy import Tidier
from tests.text.vocabularies import seeded

PIECES = [" ", " ", " '", "'", ".", ",", "?", "!", "n", "'t", "m", "s", "v", "r", "e", " a ."]


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=30))
def test_pieces_join_to_the_whole_text_cleaned_up(pieces):
    tidier = Tidier()
    text = "".join(map(tidier.push, pieces)) + tidier.push("", is_last=True)
    assert text == PreTrainedTokenizerBase.clean_up_tokenization(None, "".join(pieces))
