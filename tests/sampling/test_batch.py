"""How rows are given out, and that a reader of the updates ends up with the same batch."""

import random

from stretto.logits import BatchUpdate, MoveDirectionality
from stretto.sampling.batch import PersistentBatch, Row
from tests.support.requests import resolved

ONE_WAY = MoveDirectionality.UNIDIRECTIONAL


def new_rows(count):
    return [Row(resolved(), 0, [index], [], []) for index in range(count)]


def batch_of(rows):
    batch = PersistentBatch()
    batch.arrange(rows)
    return batch


def test_a_newcomer_takes_the_lowest_hole_and_the_highest_row_fills_the_next():
    a, b, c, d, e = new_rows(5)
    batch = batch_of([a, b, c, d])
    update = batch.arrange([b, d, e])
    assert update == BatchUpdate(3, [], [(0, e.params, [4], [])], [(3, 2, ONE_WAY)])
    assert update.added[0][3] is e.output_token_ids
    assert batch.rows == [e, b, d]


def test_only_holes_that_stay_empty_are_removed():
    rows = new_rows(7)
    update = batch_of(rows).arrange([rows[2], rows[3], rows[5]])
    assert update == BatchUpdate(3, [6, 4], [], [(5, 0, ONE_WAY), (3, 1, ONE_WAY)])


def test_rows_stay_put_whatever_order_the_step_has_them_in():
    rows = new_rows(3)
    batch = batch_of(rows)
    assert (batch.arrange(rows[::-1]), batch.rows) == (None, rows)


def test_a_reader_of_the_updates_always_has_the_batch():
    rng, rows, batch, seen = random.Random(0), new_rows(9), PersistentBatch(), {}
    for _ in range(500):
        members, before = rng.sample(rows, rng.randint(0, 9)), list(batch.rows)
        update = batch.arrange(members) or BatchUpdate(len(members), [], [], [])
        assert not set(update.removed) & {index for index, *_ in update.added}
        for index in update.removed:
            del seen[index]
        for index, _, prompt_ids, _ in update.added:
            seen[index] = rows[prompt_ids[0]]
        for source, destination, _ in update.moved:
            assert source >= update.batch_size > destination
            seen[destination] = seen.pop(source)
        assert seen == dict(enumerate(batch.rows))
        assert (set(batch.rows), update.batch_size) == (set(members), len(members))
        assert len(update.added) == len(set(members) - set(before))
