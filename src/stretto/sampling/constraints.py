"""Tokens that a row may not take, whatever their logits: `allowed_token_ids` and `bad_words`."""

import math

from stretto.backends.arrays import indices
from stretto.backends.backend import Array
from stretto.sampling.batch import Row


def is_constrained(row: Row) -> bool:
    return bool(row.params.allowed_token_ids or row.bad_word_ids)


def constrain(row: Row, logits: Array) -> None:
    """Changes one row of logits in place."""
    if row.params.allowed_token_ids:
        ids = indices(row.params.allowed_token_ids, logits)
        allowed = logits[ids]
        logits[:] = -math.inf
        logits[ids] = allowed
    for *start, last in row.bad_word_ids:
        if not start or row.output_token_ids[-len(start) :] == start:
            logits[last : last + 1] = -math.inf  # empty for an id that only the tokenizer has
