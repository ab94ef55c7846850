"""Tokens that are read again after a pause are still output to everything that the front counts."""

from stretto import LLM, SamplingParams
from tests.support.stages import cache_of, open_stage
from tests.worker.puppet import Puppet

STOP = "a stop string so long that every pause falls inside it, " * 2


def test_a_stop_string_and_the_counts_reach_across_a_pause(chatter):
    room = cache_of(open_stage(chatter)).bytes_for(160)
    llm = LLM(chatter, threads=1, cache_memory=room, logits_processors=[Puppet])
    (script,) = llm.generate(f"ok {STOP} and on", SamplingParams(max_tokens=0))
    params = SamplingParams(stop=STOP, extra_args={"say": script.prompt_token_ids[1:]})
    outputs = llm.generate(list("abcdef"), params)
    assert sum(output.metrics.pauses > 0 for output in outputs) >= 3
    for output in outputs:
        (answer,) = output.outputs
        assert (answer.text, answer.stop_reason) == ("ok ", STOP)
        # A token is a byte here, and the prompt has its BOS.
        assert (output.metrics.input_tokens, output.metrics.output_tokens) == (2, len(f"ok {STOP}"))
