"""What a processor is shown while drafts are checked, against what it is shown without them."""

import numpy as np
import pytest

from stretto.backends.registry import open_backend
from stretto.logits import ProcessorConfig
from stretto.sampling.batch import Row
from stretto.sampling.sampler import Sampler
from stretto.sampling.verify import sample_runs
from tests.support.processors import Scripted
from tests.support.requests import resolved

PICKS = [3, 1, 2, 0]  # the likeliest token at each position


@pytest.mark.parametrize(
    ("drafts", "kept"), [([], 1), ([3, 1, 2], 4), ([3, 0, 2], 2), ([0, 1, 2], 1)]
)
def test_apply_is_called_for_each_position_with_the_accepted_tokens_appended(drafts, kept):
    seen = []

    def note(output_ids, logits):
        seen.append((output_ids.copy(), int(logits.argmax())))
        return logits

    row = Row(resolved(extra_args={"function": note}), 0, [1], [2], [])
    sampler = Sampler(open_backend("cpu", 1), ProcessorConfig(4, 1, 64), [Scripted])
    logits = np.eye(4, dtype=np.float32)[PICKS[: len(drafts) + 1]]
    (run,) = sample_runs(sampler, sampler.arrange([row]), logits, [drafts]).read(1)
    assert run.token_ids == PICKS[:kept]
    assert seen == [([2, *PICKS[:at]], PICKS[at]) for at in range(kept)]
