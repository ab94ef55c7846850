"""The generate stage: its context, its fingerprint, its steps and what it needs installed."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stretto.backends.registry import open_backend
from stretto.config import EngineConfig
from stretto.errors import ConfigError
from stretto.loading.model import load_model
from stretto.stages import generate
from tests.support.models import random_tokens
from tests.support.processors import Scripted
from tests.support.requests import Answers, make_request
from tests.support.stages import assert_whole, cache_of, open_stage, run


@pytest.fixture(scope="module")
def six_blocks(small_model):
    return cache_of(open_stage(small_model())).bytes_for(96)


def test_a_default_context_is_shortened_to_fit_and_can_be_filled(small_model, six_blocks, caplog):
    assert open_stage(small_model()).info.max_model_len == 512
    assert "shortened" not in caplog.text
    stage = open_stage(small_model(), cache_memory=six_blocks + 1)
    assert stage.info.max_model_len == 96
    assert "shortened from 512 to 96 tokens" in caplog.text
    requests = [
        make_request("answer", random_tokens(5), max_tokens=91),
        make_request("prompt", random_tokens(96), max_tokens=0),
    ]
    answers = run(stage, requests, depth=2).values()
    assert [(len(a.token_ids), a.finish_reason) for a in answers] == [(91, "length"), (0, "length")]


def test_a_context_or_a_cache_that_cannot_be_had_is_refused(small_model, six_blocks):
    for options, cause in [
        ({"cache_memory": six_blocks, "max_model_len": 97}, "97 tokens needs .* room for 96"),
        ({"cache_memory": 100}, "cannot hold one block"),
        ({"cache_memory": "1000TiB"}, "is free beside the weights"),
        ({"max_model_len": 513}, "at most 512"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            open_stage(small_model(), **options)


def test_the_fingerprint_changes_with_just_what_the_bits_depend_on(small_model):
    def fingerprint(family="llama", **options):
        return open_stage(small_model(family), **options).info.system_fingerprint

    same = {"threads": 2, "policy": "no-evict", "max_num_batched_tokens": 3, "cache_memory": "1MB"}
    assert fingerprint(**same, max_model_len=50, enable_prefix_caching=False) == fingerprint()
    changes = [
        {},
        {"family": "qwen2"},
        {"quantize": "q8"},
        {"quantize": "q4"},
        {"kv_cache_dtype": "f32"},
        {"device": "torch"},
        {"logits_processors": [Scripted]},
    ]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


def test_two_steps_can_be_out_and_a_cancel_waits_for_both(small_model):
    stage = open_stage(small_model())
    assert not stage.launch()
    stage.add(make_request("a", random_tokens(20)))
    assert [stage.launch() for _ in range(3)] == [True, True, False]
    stage.abort("a")
    assert stage.land().updates == []
    assert stage.stats().cache_held_bytes == cache_of(stage).bytes_for(21)
    assert (stage.land().updates, stage.launch()) == ([], False)
    assert_whole(cache_of(stage))


def test_an_id_can_be_used_again_while_its_cancelled_request_is_still_in_flight(small_model):
    stage, second = open_stage(small_model()), make_request("a", random_tokens(9, seed=1))
    expected = run(stage, [second])
    stage.add(make_request("a", random_tokens(20)))
    stage.launch()
    stage.abort("a")
    stage.add(second)
    answers = Answers()
    while stage.launch():
        answers.take(stage.land().updates)
    answers.take(stage.land().updates)
    assert answers == expected


def test_stats_count_sequences_and_unknown_ids_are_ignored(small_model):
    stage = open_stage(small_model(), max_num_seqs=2)
    stage.add(make_request("a", [1]))
    stage.add(make_request("b", [2], n=4))
    stage.launch()
    stage.land()
    stage.pause("a")
    for action in (stage.pause, stage.resume, stage.abort):
        action("unknown")
    stats = stage.stats()
    assert (stats.queued, stats.running, stats.paused, stats.steps, stats.pauses) == (3, 1, 1, 1, 1)
    assert stats.cache_held_bytes == stats.cache_idle_bytes == cache_of(stage).bytes_for(1)


@pytest.mark.parametrize(("step_s", "steps"), [(0.001, 1), (1.0, 6)])
def test_a_prompt_beside_a_stream_is_cut_by_the_clock(small_model, monkeypatch, step_s, steps):
    clock = itertools.count(step=step_s)
    time = SimpleNamespace(perf_counter=lambda: next(clock), monotonic=lambda: 0.0)
    monkeypatch.setattr(generate, "time", time)
    stage = open_stage(small_model())
    stream = make_request("stream", random_tokens(100), max_tokens=50)
    prompt = make_request("prompt", random_tokens(9 * 32, seed=1), max_tokens=1)
    stage.add(stream)
    stage.launch()
    stage.land()
    stage.add(prompt)
    updates = []
    while "prompt" not in updates:
        stage.launch()
        updates += (update.request_id for update in stage.land().updates if update.token_ids)
    assert updates.count("stream") == steps


_WITHOUT = """
import sys
from pathlib import Path

folder, device, *missing = sys.argv[1:]
sys.modules.update(dict.fromkeys(missing))  # importing any of these now raises

import stretto.logits
from stretto import LLM
from stretto.config import EngineConfig
from stretto.engine.request import Request
from stretto.params import SamplingParams
from stretto.stages.generate import GenerateStage
from stretto.stages.host import Host

config = EngineConfig(folder, device=device, threads=1, cache_memory="4MiB")
stage = GenerateStage(Path(folder), config, Host(config))
stage.add(Request("a", [1, 2, 3], SamplingParams(temperature=0, max_tokens=8)))
while stage.launch():
    print(*stage.land().updates[0].token_ids)
"""
_SERVER = ["starlette", "pydantic", "uvicorn", "uvloop", "msgspec", "typer", "rich"]


@pytest.mark.parametrize(
    ("device", "missing"), [("torch", "stretto.backends.native._core"), ("cpu", "torch")]
)
def test_the_engine_runs_without_the_other_back_end_or_the_server(small_model, device, missing):
    absent = [missing, *_SERVER, "transformers", "safetensors", "gguf", "llguidance", "av"]
    command = [sys.executable, "-c", _WITHOUT, str(small_model()), device, *absent]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    expected = run(open_stage(small_model(), device=device), [make_request("a", [1, 2, 3])])
    assert list(map(int, result.stdout.split())) == expected["a", 0].token_ids


@pytest.mark.parametrize("family", ["mistral", "mamba", "mamba2"])
def test_a_long_answer_holds_no_more_memory_than_a_short_one(small_model, family):
    stage, held = open_stage(small_model(family), max_num_batched_tokens=16), []
    request = make_request("a", random_tokens(30), max_tokens=450)
    run(stage, [request], meddle=lambda turn: held.append(stage.stats().cache_held_bytes))
    assert max(held[130:]) == max(held[:130])


@pytest.mark.parametrize("family", ["gemma3", "mamba", "granite"])
def test_a_chats_next_turn_resumes_near_its_end_and_equals_a_cold_run(small_model, family):
    stage, prompt = open_stage(small_model(family)), random_tokens(150)
    answer = run(stage, [make_request("first", prompt, max_tokens=60)], depth=2)["first", 0]
    for history, least in [(prompt + answer.token_ids, 210 - 16), (prompt[:-9], 150 - 32)]:
        request = make_request("next", history + random_tokens(30, seed=1), logprobs=1)
        answers = run(stage, [request])
        assert answers == run(open_stage(small_model(family)), [request])
        assert answers["next", 0].last.cached_tokens >= least


def test_a_token_reads_only_its_own_experts_and_no_table(small_model):
    folder = small_model("qwen3_moe")
    info, config = open_stage(folder).info, EngineConfig(str(folder))
    model = load_model(folder, config, open_backend("cpu", 1)).model
    (experts,) = (cell.cell_contents for cell in model.layers[0].mlp.__closure__)
    expert_bytes = experts.experts[0].gate_up.matrix.nbytes + experts.experts[0].down.matrix.nbytes
    passed_over = len(model.layers) * (5 - 2)
    unread_bytes = passed_over * expert_bytes + model.embedding.nbytes
    assert info.token_bytes == info.weight_bytes - unread_bytes
