"""A processor that raises is built anew, and fails only the requests that make it raise."""

from dataclasses import replace

import pytest

from stretto.errors import ConfigError
from tests.support.models import random_tokens
from tests.support.processors import Scripted, ScriptedLate
from tests.support.requests import make_request
from tests.support.stages import open_stage, run


def halve(output_ids, row):
    """In place, so that a row which is processed twice gives other tokens."""
    row *= 0.5
    return row


def raising(output_ids, row):
    if len(output_ids) == 3:
        raise KeyError("the fourth")
    return halve(output_ids, row)


def request(name, seed, **extra_args):
    prompt = random_tokens(9, seed)
    return make_request(name, prompt, temperature=1, max_tokens=12, extra_args=extra_args)


def assert_only_bad_fails(stage, bad, key="function", depth=1):
    good = [request(name, seed, **{key: halve}) for seed, name in enumerate(["before", "after"])]
    alone = {**run(stage, good[:1]), **run(stage, good[1:])}
    answers = run(stage, [good[0], bad, good[1]], depth=depth)
    failed = answers.pop(("bad", 0))
    assert answers == alone
    assert failed.finish_reason == "error"
    return failed


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("key", ["function", "late"])
@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_a_raise_in_apply(small_model, device, key, depth):
    stage = open_stage(small_model(), device=device, logits_processors=[Scripted, ScriptedLate])
    failed = assert_only_bad_fails(stage, request("bad", 5, **{key: raising}), key, depth)
    assert len(failed.token_ids) == 3
    assert "Scripted" in failed.error
    assert "KeyError: 'the fourth'" in failed.error


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("not a function", "not a callable"),  # which trips `update_state`
        (lambda output_ids, row: None, "must return its row"),
        (lambda output_ids, row: row[:5], "ValueError"),
    ],
)
def test_a_function_that_is_unfit(small_model, function, cause):
    stage = open_stage(small_model(), logits_processors=[Scripted])
    failed = assert_only_bad_fails(stage, request("bad", 5, function=function))
    assert cause in failed.error


@pytest.mark.parametrize("method", ["update_state", "apply"])
def test_nobody_fails_if_no_row_raises_again_alone(small_model, method):
    instances, asked = [], []

    class Flaky(Scripted):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            instances.append(self)
            self.calls = 0

        def is_argmax_invariant(self):
            asked.append(self)
            return False

    def flaky(self, argument):
        result = getattr(Scripted, method)(self, argument)
        self.calls += 1
        if self is instances[0] and self.calls == 4:
            raise RuntimeError("once")
        return result

    setattr(Flaky, method, flaky)
    requests = [request(str(seed), seed, function=halve) for seed in range(3)]
    expected = run(open_stage(small_model(), logits_processors=[Scripted]), requests)
    assert run(open_stage(small_model(), logits_processors=[Flaky]), requests) == expected
    assert asked == instances[:1]
    assert instances[-1].calls == 8  # one instance serves the whole batch again


@pytest.mark.parametrize("result", [lambda logits: None, lambda logits: logits[0]])
def test_apply_must_return_the_whole_batch(small_model, result):
    class Careless(Scripted):
        def apply(self, logits):
            return result(logits)

    stage = open_stage(small_model(), logits_processors=[Careless])
    first = request("a", 0)
    answers = run(stage, [first, replace(first, request_id="b")])
    assert ["must return logits of shape" in a.error for a in answers.values()] == [True, True]


def test_a_processor_that_cannot_be_built_stops_the_start(small_model):
    class Fussy(Scripted):
        def __init__(self):
            pass

    with pytest.raises(ConfigError, match=r"Fussy cannot be built as cls\(config, device, is_pin"):
        open_stage(small_model(), logits_processors=[Fussy])
