"""Updates become the same outputs however they are grouped and whenever they come."""

import msgspec
import pytest

from stretto import RequestOutputKind, SamplingParams
from stretto.engine.request import StepResult, TokenScore, Update
from stretto.front.open_request import OpenRequest
from stretto.front.prompts import RawPrompt
from stretto.front.record import RequestRecord
from stretto.front.report import Reporter

SENTENCE = " the quick brown 🦩 jumps over"


class Feeder:
    """Hands a request the updates that an engine would, and notes what it aborts."""

    def __init__(self, intake, **params):
        self.request = intake.open("id", RawPrompt("Look,"), SamplingParams(**params))
        self.reporter = Reporter(self.request)
        self.aborted = []

    def feed(self, token_ids, at_s=0.0, **fields):
        start_s = self.request.record.arrived_at_s
        scores = [TokenScore(token_id, -0.5, 2, [7], [-0.25]) for token_id in token_ids]
        update = Update("key", 0, token_ids, scores, None, None, None, start_s + 1, 0, 0, 0)
        result = StepResult([update._replace(**fields)], start_s + at_s)
        self.request.apply(result.updates[0], result, lambda _, choice: self.aborted.append(choice))


@pytest.fixture
def token_ids(codec):
    return codec.tokenizer.encode(SENTENCE)


@pytest.mark.parametrize("group", [1, 2, 100])
def test_tokens_past_a_stop_string_are_dropped_and_the_choice_aborted(intake, token_ids, group):
    feeder = Feeder(intake, stop="ck br", logprobs=1)
    for start in range(0, len(token_ids), group):
        feeder.feed(token_ids[start : start + group])
    (choice,) = feeder.reporter.output().outputs
    assert (choice.text, choice.token_ids) == (" the qui", token_ids[:3])
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "ck br")
    assert (len(choice.logprobs), choice.cumulative_logprob) == (3, -1.5)
    assert feeder.aborted == [0]


@pytest.mark.parametrize("reason", ["length", "stop"])
def test_a_stop_string_prevails_over_the_engines_later_reason(intake, token_ids, reason):
    feeder = Feeder(intake, stop="quick")
    feeder.feed(token_ids[:3], finish_reason=reason)
    (choice,) = feeder.reporter.output().outputs
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "quick")


def test_an_update_with_no_tokens_only_marks_the_start_of_the_prefill(intake, token_ids):
    feeder = Feeder(intake, logprobs=1)
    assert feeder.reporter.output().status == "queued"
    feeder.feed([], at_s=2, scores=None)
    output = feeder.reporter.output()
    assert (output.status, output.outputs[0].token_ids) == ("prefill", [])
    assert (output.metrics.queue_ms, output.metrics.ttft_ms) == (pytest.approx(1000), None)
    feeder.feed(token_ids[:1], at_s=3)
    output = feeder.reporter.output()
    assert (output.status, output.metrics.ttft_ms) == ("decode", pytest.approx(3000))


def test_a_stop_token_is_counted_and_named_but_not_written(intake, token_ids):
    for last, stop_reason in ((token_ids[1], token_ids[1]), (2, None)):
        feeder = Feeder(intake, skip_special_tokens=False)
        feeder.feed([token_ids[0], last], finish_reason="stop")
        (choice,) = feeder.reporter.output().outputs
        assert (choice.text, choice.token_ids[1], choice.stop_reason) == (" the", last, stop_reason)


def test_deltas_add_up_to_cumulative_outputs_that_never_change(intake, token_ids):
    deltas, wholes = [], []
    kinds = {RequestOutputKind.DELTA: deltas, RequestOutputKind.CUMULATIVE: wholes}
    for kind, outputs in kinds.items():
        feeder = Feeder(intake, output_kind=kind, logprobs=1)
        for token_id in token_ids:
            feeder.feed([token_id])
            outputs.append(feeder.reporter.output().outputs[0])
    assert wholes[-1].text == SENTENCE
    for count, whole in enumerate(wholes, 1):
        assert "".join(delta.text for delta in deltas[:count]) == whole.text
        assert [t for delta in deltas[:count] for t in delta.token_ids] == whole.token_ids
        assert [p for delta in deltas[:count] for p in delta.logprobs] == whole.logprobs


def test_one_choices_failure_fails_the_request(intake, token_ids):
    feeder = Feeder(intake, n=2)
    feeder.feed(token_ids[:1])
    feeder.feed([], choice=1, finish_reason="error", error="It broke.")
    output = feeder.reporter.output()
    assert (output.status, output.error, output.finished) == ("failed", "It broke.", True)
    assert [choice.finish_reason for choice in output.outputs] == ["error", "error"]
    assert feeder.aborted == [None]


def test_metrics_follow_the_updates(intake):
    feeder = Feeder(intake, n=2)
    queued = feeder.reporter.output()
    assert queued.status == "queued"
    assert queued.metrics.queue_ms is queued.metrics.ttft_ms is None

    for at_s in (3, 4, 5):
        feeder.feed([5], at_s, prefill_tokens=2, cached_tokens=16, pauses=1)
    for at_s in (4, 8):
        feeder.feed([5], at_s, choice=1, prefill_tokens=3, cached_tokens=32, pauses=2)
    output = feeder.reporter.output()
    m = output.metrics
    assert output.status == "decode"
    times_ms = (m.queue_ms, m.prefill_ms, m.ttft_ms, m.decode_ms, m.itl_avg_ms)
    assert times_ms == pytest.approx((1000, 2000, 3000, 5000, 2000))
    assert (m.input_tokens, m.prefill_tokens, m.output_tokens, m.pauses) == (2, 5, 5, 3)
    assert m.cached_tokens == output.num_cached_tokens == 16


def test_a_request_goes_on_from_a_copy_of_its_record(intake, codec, token_ids):
    for cut in range(len(token_ids)):
        feeder = Feeder(intake, stop="brown fox")
        feeder.feed(token_ids[:cut])
        (before,) = feeder.request.take()
        stored = msgspec.json.encode(feeder.request.record)
        feeder.request = OpenRequest(msgspec.json.decode(stored, type=RequestRecord), codec)
        feeder.feed(token_ids[cut:], finish_reason="length")
        (after,) = feeder.request.take()
        assert before.text + after.text == SENTENCE
