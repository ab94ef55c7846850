"""A grammar's place in the order of sampling."""

import numpy as np

from stretto import LLM, SamplingParams
from tests.support.processors import Scripted


def test_a_grammar_masks_after_the_logprobs_are_taken_and_before_any_processor(chatter):
    llm, left = LLM(chatter, threads=1, cache_memory="16MiB", logits_processors=[Scripted]), []

    def note(output_ids, row):
        left.append(np.flatnonzero(np.isfinite(row)).tolist())
        return row

    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 5}
    asked = {"structured_outputs": {"regex": "[a-c]+"}, "extra_args": {"function": note}}
    held, free = llm.generate(["Hi"] * 2, [SamplingParams(**fields, **a) for a in (asked, {})])
    (letters,) = llm.generate("abc", SamplingParams(max_tokens=0))
    assert left == [letters.prompt_token_ids[1:]]
    assert free.outputs[0].token_ids[0] not in left[0]
    assert held.outputs[0].logprobs[0].items() >= free.outputs[0].logprobs[0].items()
