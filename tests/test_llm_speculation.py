"""`speculate` as users meet it. The oracle is the same request without it."""

import json
import shutil

import pytest

from benchmarks.decoding import copying
from stretto import LLM, ConfigError, ModelError, SamplingParams
from stretto.engine.speculation import speculator
from tests.support.guessers import ALL_RIGHT, ScriptedGuesser, up_to_four
from tests.support.models import random_tokens
from tests.support.processors import Scripted
from tests.support.requests import make_request
from tests.support.stages import cache_of, open_stage, run

OPTIONS = {"quantize": "q8", "threads": 2, "cache_memory": "128MiB"}
PARAMS = [
    SamplingParams(temperature=0, max_tokens=40, logprobs=2),
    SamplingParams(temperature=0.5, seed=1, max_tokens=40, logprobs=2, frequency_penalty=0.1),
    SamplingParams(temperature=0, max_tokens=40, stop=[" the "]),
]


def answers(llm):
    outputs = llm.generate([copying(0)[0].prompt] * len(PARAMS), PARAMS)
    return [output.outputs for output in outputs], outputs[0].metrics


@pytest.fixture(scope="module")
def plain(smollm):
    return answers(LLM(smollm, **OPTIONS))


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_it_changes_no_answer_and_reports_what_was_accepted(smollm, plain, drafter, monkeypatch):
    monkeypatch.setattr(speculator, "choose_lengths", up_to_four)
    llm = LLM(smollm, speculate=smollm if drafter == "model" else drafter, **OPTIONS)
    completions, metrics = answers(llm)
    assert completions == plain[0]
    assert 20 <= metrics.accepted_tokens <= metrics.draft_tokens
    assert plain[1].draft_tokens == 0


def test_a_draft_model_of_another_vocabulary_is_refused(smollm, tmp_path):
    other = shutil.copytree(smollm, tmp_path / "other", copy_function=shutil.copyfile)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= {token: 50_000 - each for token, each in ids.items() if 1000 <= each <= 49_000}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match="whose vocabulary is not that of"):
        LLM(smollm, speculate=other, **OPTIONS)


def test_a_misspelt_drafter_is_refused_with_the_choices(smollm, tmp_path):
    with pytest.raises(ModelError, match="speculate must be ngram or a model"):
        LLM(smollm, speculate=tmp_path / "ngrams", **OPTIONS)


def test_a_draft_model_of_another_kind_is_refused(small_model):
    with pytest.raises(ConfigError, match=r"encoder-decoder model, but .* is a decoder-only"):
        open_stage(small_model("llama"), speculate=str(small_model("t5")))


@pytest.mark.parametrize(("family", "drafter"), [("llama", "mamba2"), ("granite", "gemma3")])
def test_a_draft_model_gives_its_memory_to_requests(small_model, family, drafter, monkeypatch):
    monkeypatch.setattr(speculator, "choose_lengths", up_to_four)
    folder, options = small_model(family), {"max_model_len": 128}
    requests = [make_request(str(n), random_tokens(40, n), max_tokens=80) for n in range(6)]
    plain = open_stage(folder, **options)
    options["cache_memory"] = 3 * cache_of(plain).bytes_for(128)
    stage = open_stage(folder, speculate=str(small_model(drafter)), **options)
    asked = []
    cache_of(stage).ledger.borrowers.append(lambda: asked.append(True))
    assert run(stage, requests, stagger=15) == run(plain, requests)
    assert asked
    assert stage.stats().draft_tokens > 0


def test_a_processor_that_raises_among_drafts_fails_its_request_at_the_same_token(small_model):
    def fails_late(output_ids, row):
        if len(output_ids) == 7:
            raise RuntimeError("seven")
        return row

    good = make_request("good", random_tokens(20), max_tokens=30, logprobs=1)
    bad = make_request("bad", random_tokens(20), max_tokens=30, extra_args={"function": fails_late})
    stage = open_stage(small_model(), logits_processors=[Scripted])
    right = run(stage, [bad, good])
    stage._scheduler.drafts.guesser = ScriptedGuesser(
        lambda _: right["good", 0].token_ids, ALL_RIGHT
    )
    assert run(stage, [bad, good]) == right
    assert (len(right["bad", 0].token_ids), right["good", 0].error) == (7, None)
    assert "seven" in right["bad", 0].error
