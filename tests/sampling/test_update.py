"""`BatchUpdate` and its builder, rule by rule."""

import dataclasses

import pytest

from stretto.logits import BatchUpdate, BatchUpdateBuilder, MoveDirectionality

ADDED = (0, None, [1], [])
MOVED = (3, 2, MoveDirectionality.UNIDIRECTIONAL)


def test_an_update_is_frozen_and_has_four_fields():
    update = BatchUpdate(1, [], [], [])
    assert list(dataclasses.asdict(update)) == ["batch_size", "removed", "added", "moved"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        update.batch_size = 2


def test_removals_read_in_descending_order_and_pop_from_the_lowest():
    builder = BatchUpdateBuilder(removed=[4, 1])
    assert not builder.batch_changed
    builder.removed_append(7)
    assert builder.batch_changed
    assert builder.removed == [7, 4, 1]
    assert [builder.peek_removed(), builder.peek_removed()] == [1, 1]
    assert [builder.pop_removed() for _ in range(4)] == [1, 4, 7, None]
    assert (builder.peek_removed(), builder.has_removed()) == (None, False)


@pytest.mark.parametrize(
    ("removed", "read"),
    [
        ([1], lambda builder: builder.removed),
        ([], lambda builder: builder.removed),
        ([1], BatchUpdateBuilder.peek_removed),
        ([1], BatchUpdateBuilder.pop_removed),
    ],
)
@pytest.mark.parametrize("next_step", [BatchUpdateBuilder.reset, lambda b: b.get_and_reset(1)])
def test_a_read_forbids_removals_for_the_rest_of_the_step(removed, read, next_step):
    builder = BatchUpdateBuilder(removed=removed)
    read(builder)
    with pytest.raises(RuntimeError):
        builder.removed_append(2)
    next_step(builder)
    builder.removed_append(2)
    assert builder.removed == [2]


def test_looking_at_an_empty_list_and_has_removed_are_not_reads():
    builder = BatchUpdateBuilder()
    assert (builder.peek_removed(), builder.pop_removed()) == (None, None)
    builder.removed_append(1)
    assert builder.has_removed()
    builder.removed_append(2)
    assert builder.removed == [2, 1]


def test_get_and_reset_hands_over_the_lists_and_starts_afresh():
    builder = BatchUpdateBuilder(moved=[MOVED])
    builder.added.append(ADDED)
    builder.removed_append(5)
    builder.removed_append(6)
    update = builder.get_and_reset(3)
    assert (builder.batch_changed, builder.get_and_reset(3)) == (False, None)
    builder.added.append(ADDED)
    assert update == BatchUpdate(3, [6, 5], [ADDED], [MOVED])


@pytest.mark.parametrize("change", [{"removed": [1]}, {"added": [ADDED]}, {"moved": [MOVED]}])
def test_any_one_change_makes_an_update_and_is_dropped_by_reset(change):
    empty = {"removed": [], "added": [], "moved": []}
    assert BatchUpdateBuilder(**change).get_and_reset(1) == BatchUpdate(1, **empty | change)
    builder = BatchUpdateBuilder(**change)
    assert [builder.reset(), builder.reset(), builder.get_and_reset(1)] == [True, False, None]


def test_a_removal_that_was_popped_is_a_change_but_no_update():
    builders = BatchUpdateBuilder(), BatchUpdateBuilder()
    for builder in builders:
        builder.removed_append(0)
        builder.pop_removed()
    assert (builders[0].reset(), builders[1].get_and_reset(0)) == (True, None)
