"""The container of processors, and the adapter for one-request functions."""

from functools import partial

import numpy as np
import pytest

from stretto.logits import BatchUpdate, LogitsProcessors, MoveDirectionality, ProcessorConfig
from tests.support.processors import Scripted, ScriptedLate
from tests.support.requests import resolved

ARGUMENTS = (ProcessorConfig(vocab_size=2, max_num_seqs=4, max_model_len=16), "cpu", False)


def added(index, function, prompt_ids=(), output_ids=()):
    return index, resolved(extra_args={"function": function}), prompt_ids, output_ids


def adding(amount):
    return lambda output_ids, row: row + amount


def effect(processor, rows):
    return processor.apply(np.zeros((rows, 2), np.float32))[:, 0].tolist()


def test_processors_keep_their_order_and_the_invariant_ones_come_first():
    a, b, c, d = (cls(*ARGUMENTS) for cls in (Scripted, ScriptedLate, Scripted, ScriptedLate))
    processors = LogitsProcessors(iter([a, b, c, d]))
    assert (processors.argmax_invariant, processors.non_argmax_invariant) == ([b, d], [a, c])
    assert list(processors.all) == [b, d, a, c]
    assert list(LogitsProcessors().all) == []


def in_place(output_ids, row, unused=None):
    row += sum(output_ids)
    return row


class Stateful:
    def __call__(self, prompt_ids, output_ids, row):
        return row + sum(prompt_ids) + sum(output_ids)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (None, 0),
        (in_place, 3),
        (lambda prompt_ids, output_ids, row: row + sum(prompt_ids) - sum(output_ids), 7),
        (Stateful(), 13),
        (partial(lambda scale, output_ids, row: row + scale * sum(output_ids), 2), 6),
    ],
)
def test_a_function_gets_the_prompt_if_it_asks_and_the_live_output(function, expected):
    processor, output_ids = Scripted(*ARGUMENTS), [1]
    processor.update_state(BatchUpdate(1, [], [added(0, function, [10], output_ids)], []))
    output_ids.append(2)
    processor.update_state(None)
    assert effect(processor, 1) == [expected]


@pytest.mark.parametrize(
    ("removed", "adds", "moved", "expected"),
    [
        ([1], [], [], [1, 0, 0]),
        ([], [added(0, None)], [], [0, 2, 0]),
        ([], [], [(0, 1, MoveDirectionality.SWAP)], [2, 1, 0]),
        ([], [], [(0, 2, MoveDirectionality.SWAP)], [0, 2, 1]),
        ([], [], [(0, 1, MoveDirectionality.UNIDIRECTIONAL)], [0, 1, 0]),
        ([], [], [(2, 1, MoveDirectionality.UNIDIRECTIONAL)], [1, 0, 0]),
        (
            [0],
            [added(2, adding(3))],
            [(2, 0, MoveDirectionality.UNIDIRECTIONAL), (0, 1, MoveDirectionality.SWAP)],
            [2, 3, 0],
        ),
    ],
)
def test_functions_follow_their_rows(removed, adds, moved, expected):
    processor = Scripted(*ARGUMENTS)
    first = [added(0, adding(1)), added(1, adding(2)), added(2, None)]
    processor.update_state(BatchUpdate(3, [], first, []))
    processor.update_state(BatchUpdate(3, removed, adds, moved))
    assert effect(processor, 3) == expected
