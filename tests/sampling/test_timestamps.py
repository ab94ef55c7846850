"""Whisper's rules against transformers' processors."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from transformers import SuppressTokensLogitsProcessor, WhisperTimeStampLogitsProcessor

from stretto.backends.registry import open_backend
from stretto.logits import ProcessorConfig
from stretto.sampling.batch import Row
from stretto.sampling.sampler import Sampler
from stretto.sampling.timestamps import TimestampRules
from tests.support.models import VOCAB_SIZE
from tests.support.requests import resolved
from tests.support.speech import RULES


def reference(output_ids, logits):
    config = SimpleNamespace(
        no_timestamps_token_id=RULES.first_id - 1,
        eos_token_id=RULES.end_id,
        bos_token_id=RULES.end_id,
        max_initial_timestamp_index=RULES.latest_start,
    )
    suppressed = [*RULES.suppressed_ids, *range(RULES.end_id + 1, RULES.first_id)]
    ids = torch.tensor([[0, *output_ids]])
    scores = SuppressTokensLogitsProcessor(suppressed)(ids, torch.tensor(logits[None]))
    return WhisperTimeStampLogitsProcessor(config, begin_index=1)(ids, scores)[0]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_they_leave_the_tokens_that_transformers_does(array):
    rng = np.random.default_rng(0)
    for _ in range(40):
        output_ids = []
        while len(output_ids) < 30 and RULES.end_id not in output_ids:
            logits = rng.standard_normal(VOCAB_SIZE, np.float32) * 4
            expected, row = reference(output_ids, logits), array(logits)
            RULES.apply(output_ids, row)
            assert row.tolist() == expected.tolist()
            output_ids.append(int(expected.argmax()))


def test_only_their_own_row_keeps_to_them_and_is_scored_by_what_they_leave():
    sampler = Sampler(open_backend("cpu", 1), ProcessorConfig(VOCAB_SIZE, 2, 64), [])
    sampler.arrange([Row(resolved(logprobs=0), 0, [1], [], [], rules) for rules in (None, RULES)])
    picks = sampler.sample(np.zeros((2, VOCAB_SIZE), np.float32))
    assert picks.token_ids == [0, RULES.first_id]
    choices = [np.exp(-picks.scores[row][0]) for row in (0, 1)]
    assert choices == pytest.approx([VOCAB_SIZE, RULES.latest_start + 1], rel=1e-4)


def test_they_cross_to_the_worker():
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(RULES), type=TimestampRules) == RULES
