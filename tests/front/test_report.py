"""What a step's result and a cancel become in a request's output."""

import numpy as np

from stretto import SamplingParams
from stretto.engine.request import StepResult, Update
from stretto.front.prompts import RawPrompt
from stretto.front.report import Reporter


def land(request, token_id, finish_reason=None, **arrays):
    update = Update("key", 0, [token_id], None, None, finish_reason, None, 0.0, 0, 0, 0)
    result = StepResult([update], 0.0, multimodal_outputs={"key": arrays, "other": {"no": 0}})
    request.apply(update, result, lambda *_: None)


def test_a_steps_arrays_reach_the_output_and_its_completion(intake):
    request = intake.open("id", RawPrompt("Look,"), SamplingParams())
    states = np.arange(6, dtype=np.float32).reshape(2, 3)
    land(request, 200, hidden_states=states[:1])
    land(request, 201, "length", hidden_states=states[1:], pooled=states[0])
    output = Reporter(request).output()
    assert {name: each.tolist() for name, each in output.multimodal_output.items()} == {
        "pooled": states[0].tolist()
    }
    assert np.array_equal(output.outputs[0].multimodal_output["hidden_states"], states)


def test_a_cancel_keeps_what_was_emitted_and_prevails_over_a_limit_that_comes_later(intake):
    def ending(is_cancelled):
        request = intake.open("id", RawPrompt("Look,"), SamplingParams(max_tokens=2))
        land(request, 200)
        if is_cancelled:
            request.end()
        land(request, 201, "length")
        output = Reporter(request).output()
        return output.status, output.outputs[0].token_ids, output.outputs[0].finish_reason

    assert ending(False) == ("completed", [200, 201], "length")
    assert ending(True) == ("cancelled", [200], "abort")
