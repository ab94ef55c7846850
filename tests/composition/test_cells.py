"""The cells of docs/composition.md, column by column. The oracle is each call alone and cold."""

import asyncio
import json
import shutil
from dataclasses import replace
from functools import cache
from typing import get_args

import jsonschema
import numpy as np
import pytest

from stretto import LoRARequest
from stretto.cluster.dispatch import _only_read
from stretto.config import EngineConfig
from stretto.engine.speculation import speculator
from stretto.errors import ConfigError, RequestError
from stretto.front.report import Reporter
from stretto.loading.source import open_source
from stretto.media.images.registry import FAMILIES as IMAGE_FAMILIES
from stretto.models.registry import ARCHITECTURES, find_architecture
from stretto.stages.host import Host
from stretto.stages.registry import StageKind, load_stages
from stretto.startup import Wanted, find_any_model
from tests.composition.calls import CALLS, Bench, Call, chat
from tests.composition.crash import calls_through_a_kill, jobs_through_a_kill
from tests.composition.families import (
    ENCODERS,
    GENERATORS,
    MODELS,
    OTHER_PAINTERS,
    PAINTERS,
    POOLERS,
    POOLING_DECODERS,
    VOICES,
    WHISPER,
    WITH_CLASSIFIERS,
    WITH_EXPERTS,
    WITH_JOBS,
    WITH_TOKENS,
    WRITERS,
)
from tests.composition.table import makes_no_sense, works
from tests.support import stages
from tests.support.adapters import adapters_for, merge_adapter, save_adapter
from tests.support.diffusion import save_image_adapter
from tests.support.guessers import up_to_four
from tests.support.jobs import Driver
from tests.support.models import FAMILIES
from tests.support.retrievers import RETRIEVERS
from tests.support.vision import VISION_FAMILIES
from tests.support.voices import decibels, joined, quantise_on_any_processor

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}

_BOTH_WAYS = "Every token depends on the whole text, so a prefix has no state of its own."
_NO_CACHE = "It keeps no cache of a prompt, to share or to send."
_NO_TOKENS = "It generates no tokens."
_NO_ANSWER = "The work ends with the prompt, so another engine would have nothing to go on with."
SENSELESS = [
    makes_no_sense("prefix caching", ENCODERS, _BOTH_WAYS),
    makes_no_sense("prefix caching", WITH_JOBS, _NO_CACHE),
    makes_no_sense("adapters", VOICES, "A voice is an ONNX graph, for which PEFT has no adapters."),
    makes_no_sense("structured output", POOLERS + WITH_JOBS, _NO_TOKENS),
    makes_no_sense("speculation", POOLERS + WITH_JOBS, _NO_TOKENS),
    makes_no_sense("state transfer", POOLERS, _NO_ANSWER),
    makes_no_sense("state transfer", WITH_JOBS, _NO_CACHE),
]


@pytest.fixture(scope="module")
def source_of(folder_of):
    return lambda model, **more: find_any_model(Wanted(EngineConfig(str(folder_of(model)), **more)))


@pytest.fixture(scope="module")
def stage_of(source_of):
    """A job stage. Its steps have no time limit, so that the machine's speed does not matter."""
    import torch

    @cache
    def stage(model):
        source = source_of(model, threads=2 if model in VOICES else 1, device="cpu")
        return load_stages([source], Host(source.config))[0]

    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stretto.stages.diffuse.fiber.STEP_S", 1e6)
        yield stage
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def job_alone(stage_of):
    return cache(lambda model, number: model.ask.alone(stage_of(model), number))


def test_every_family_has_a_row(folder_of, source_of):
    found = {m: find_architecture(open_source(folder_of(m)).settings()) for m in WITH_TOKENS}
    assert [name for name, each in ARCHITECTURES.items() if each not in found.values()] == []
    assert {found[m].model_type for m in WRITERS if m.ask is chat} == IMAGE_FAMILIES.keys()
    # A user's own stage is no family, and has only the features that its author gives it.
    assert {source_of(model).kind for model in MODELS} == set(get_args(StageKind)) - {"custom"}
    recipes = {*FAMILIES, *RETRIEVERS, *(f"{name} with pictures" for name in VISION_FAMILIES)}
    assert recipes <= {model.name for model in MODELS}


@works("batching", WITH_TOKENS)
def test_batching(model, bench):
    first, second, third = bench.expected
    assert first != second != third
    assert bench.together(threads=2) == bench.expected


def _run_jobs(model, stage, job_alone):
    """Returns the jobs that each step served."""
    driver, steps = Driver(stage), []
    names = [model.ask.start(stage, number) for number in range(2)]
    while stage.demand():
        steps.append(driver.step())
    for number, name in enumerate(names):
        assert model.ask.agree(driver.pieces[name], job_alone(model, number))
    assert not model.ask.agree(job_alone(model, 0)[:1], job_alone(model, 1)[:1])
    return steps


@works("batching", WITH_JOBS)
def test_batching_jobs(model, stage_of, job_alone):
    assert {"0", "1"} in map(set, _run_jobs(model, stage_of(model), job_alone))


@works(
    "batching",
    OTHER_PAINTERS,
    but="Requests take turns if their denoiser's arguments cannot be stacked, or if the pipeline "
    "swaps its attention, as PAG does.",
)
def test_images_of_different_sizes_take_turns(model, stage_of):
    driver = Driver(stage := stage_of(model))
    for number, size in enumerate(["32x32", "32x16"]):
        model.ask.start(stage, number, size=size, n=1)
    assert [driver.step() for _ in range(9)] == [["0"], ["1"]] * 4 + [[]]


def _was_spared_its_prefix(work) -> bool:
    """Whether it was given all that an encoder had made, and of a decoder's prompt two blocks."""
    request = (first := work.records[0]).request
    pictures = sum(each.tokens for each in request.media)
    return first.metrics().cached_tokens >= (request.cross_tokens or pictures + 32)


@works("prefix caching", GENERATORS + POOLING_DECODERS)
def test_prefix_caching(model, bench):
    """State that cannot be cut is kept where two prompts have parted, and so serves the third."""
    engine, calls = bench.engine(), [replace(call, salt="shared") for call in (*CALLS, CALLS[0])]
    cold, *warm = (bench.run(engine, [call])[0] for call in calls)
    assert [cold, *warm] == [*bench.expected, bench.expected[0]]
    assert cold.records[0].metrics().cached_tokens == 0
    is_read_whole = bool(cold.records[0].request.cross_tokens)  # so only the same input is found
    assert all(map(_was_spared_its_prefix, warm[2:] if is_read_whole else warm[1:]))


@works("pausing", WITH_TOKENS)
def test_pausing(model, bench):
    engine = bench.engine(max_num_batched_tokens=40)
    stage, begun, mid_answer = engine.stage, bench.begin(engine), []
    for step, _ in enumerate(engine.follow([work.rounds for work in begun])):
        if step % 7 == 1 and step < 60 and (names := [n for w in begun for n in w.open_ids]):
            for name in names:
                stage.pause(name)
            assert not stage.launch()
            assert (stage.stats().paused, stage.stats().cache_held_bytes) == (len(names), 0)
            mid_answer.append(any(work.is_mid_answer for work in begun))
            for name in names:
                stage.resume(name)
    assert begun == bench.expected
    assert any(mid_answer) if model in GENERATORS else mid_answer
    assert model in ENCODERS or sum(work.total("pauses") for work in begun) > 0


@works("pausing", WITH_JOBS)
def test_pausing_jobs(model, stage_of, job_alone):
    driver = Driver(stage := stage_of(model))
    name = model.ask.start(stage, 0)
    while not driver.pieces[name]:
        driver.step()
    pauses = 0
    while name not in driver.ends:
        stage.pause(name)
        assert (driver.step(), stage.stats().paused) == ([], 1)
        stage.resume(name)
        pauses += bool(driver.step())
    assert pauses
    assert model.ask.agree(driver.pieces[name], job_alone(model, 0))


@works("adapters", WITH_TOKENS)
def test_adapters(model, bench):
    calls = [Call(1, adapter) for adapter in (*adapters_for(bench.folder), None)]
    first, second, plain = alone = bench.alone(calls)
    assert plain == bench.expected[1]
    assert plain != first != second != plain
    assert bench.together(calls) == alone


def _vectors(work) -> np.ndarray:
    return np.array([record.multimodal_output["pooled"] for record in work.records])


@works("adapters", POOLERS)
def test_an_adapter_pools_as_the_merged_model_does(model, bench, tmp_path):
    adapter = adapters_for(bench.folder)[1]
    merged = shutil.copytree(bench.folder, tmp_path / bench.folder.name)
    merge_adapter(merged, adapter)
    (adapted,) = bench.alone([Call(0, adapter)], kv_cache_dtype="f32")
    (expected,) = Bench(merged, model.ask).alone([Call(0)], kv_cache_dtype="f32")
    np.testing.assert_allclose(_vectors(adapted), _vectors(expected), rtol=0, atol=1e-4)
    assert np.abs(_vectors(adapted) - _vectors(bench.expected[0])).max() > 1e-2


def _assert_refused(bench, folder, words):
    with pytest.raises(RequestError, match=f"{words}.*merge_and_unload"):
        bench.engine().intake.adapters.find(LoRARequest("name", 1, folder))


@works(
    "adapters",
    WITH_EXPERTS,
    but="Not on the experts or their router: such an adapter is refused, and must be merged.",
)
def test_an_adapter_on_the_experts_is_refused(model, bench, tmp_path):
    stacked = "input_linear.weight" if model.name == "granite" else "experts.gate_up_proj"
    save_adapter(tmp_path, bench.folder, r=2, target_modules=[], target_parameters=[stacked])
    _assert_refused(bench, tmp_path, "target_parameters")


@works(
    "adapters",
    WITH_CLASSIFIERS,
    but="Not on the classifier: an adapter that replaces it, as PEFT's `SEQ_CLS` does, is refused, "
    "and must be merged.",
)
def test_an_adapter_with_a_classifier_of_its_own_is_refused(model, bench, tmp_path):
    save_adapter(tmp_path, bench.folder, r=2, target_modules="all-linear", task_type="SEQ_CLS")
    _assert_refused(bench, tmp_path, "modules_to_save")


def _painter(source):
    return load_stages([source], Host(source.config))[0]


@works("adapters", PAINTERS)
@pytest.mark.usefixtures("stage_of")
def test_adapters_of_images(model, folder_of, source_of, job_alone, tmp_path):
    lora = {
        name: str(save_image_adapter(tmp_path / name, folder_of(model), seed))
        for seed, name in enumerate("ab")
    }
    driver = Driver(stage := _painter(source_of(model, lora=lora, threads=1, device="cpu")))
    adapters = {"a": "a", "b": "b", "plain": None}
    first, second, plain = alone = [
        model.ask.alone(stage, 2, adapter=each) for each in adapters.values()
    ]
    assert model.ask.agree(plain, job_alone(model, 2))
    assert not any(map(model.ask.agree, alone, [second, plain, first]))
    names = [model.ask.start(stage, 2, name, adapter=each) for name, each in adapters.items()]
    assert set(names) in [set(served) for served in iter(driver.step, [])]
    assert all(map(model.ask.agree, map(driver.pieces.get, names), alone))


def _distances(first, second):
    """Between vectors, or between the logprobs of the likeliest tokens until two answers part."""
    for one, other in zip(first.records, second.records, strict=False):
        if one.request.pools:
            yield np.linalg.norm(
                one.multimodal_output["pooled"] - other.multimodal_output["pooled"]
            )
        for a, b in zip(one.choices[0].scores, other.choices[0].scores, strict=False):
            ours, theirs = (
                {s.token_id: s.logprob, **dict(zip(s.top_ids, s.top_logprobs, strict=True))}
                for s in (a, b)
            )
            yield from (abs(ours[key] - theirs[key]) for key in ours.keys() & theirs.keys())
            if a.token_id != b.token_id:
                break


@works("quantising", WITH_TOKENS)
def test_quantising(model, bench):
    """By the median, since a token may change experts. Unrelated results would be over 1 apart."""
    floats, quantised = (bench.engine(quantize=each).stage.info for each in (None, "q8"))
    linear_weights = sum(outputs * inputs for outputs, inputs in floats.adaptable.values())
    assert floats.weight_bytes - quantised.weight_bytes > 2 * linear_weights  # of four bytes each
    alone = bench.alone(CALLS, quantize="q8")
    distances = [d for pair in zip(alone, bench.expected, strict=True) for d in _distances(*pair)]
    assert len(distances) >= 9
    assert 0 < np.median(distances) < (0.1 if model in POOLERS else 0.2)
    assert bench.together(quantize="q8") == alone


@works(
    "quantising",
    VOICES,
    but="Only [the decoder's wide convolutions](text-to-speech.md#quantising), to `q8`, and on a "
    "processor with VNNI.",
)
def test_quantising_voices(model, source_of, job_alone, monkeypatch):
    quantise_on_any_processor(monkeypatch)
    source = source_of(model, quantize="q8", threads=2)
    (stage,) = load_stages([source], Host(source.config))
    alone = cache(lambda model, number: model.ask.alone(stage, number))
    ours, floats = (joined(each(model, 0))[0] for each in (alone, job_alone))
    assert -60 < decibels(ours - floats, floats) < -25
    assert {"0", "1"} in map(set, _run_jobs(model, stage, alone))


@works("quantising", PAINTERS, but="`q4` is held as `q8`, since four bits spoil an image.")
def test_quantising_images(model, source_of, job_alone):
    """Unrelated images would be over 30 apart. That the weights shrink is in `tests/stages`."""
    stage = _painter(source_of(model, quantize="q8", threads=1, device="cpu"))
    alone = cache(lambda model, number: model.ask.alone(stage, number))
    ours, floats = (each(model, 0)[0]["images"].astype(int) for each in (alone, job_alone))
    assert 0 < np.abs(ours - floats).mean() < 3
    assert {"0", "1"} in map(set, _run_jobs(model, stage, alone))


@works("structured output", WRITERS)
def test_structured_output(model, bench):
    fields = {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False, "max_tokens": 300}
    calls = [replace(call, fields=fields) for call in CALLS[:2]]
    *held, free = bench.together([*calls, CALLS[2]])
    assert (held, free) == (bench.alone(calls), bench.expected[2])
    for work in held:
        jsonschema.validate(json.loads(work.records[0].choices[0].text), SCHEMA)


@works("structured output", WHISPER, but="For a recording of up to 30 s.")
def test_structured_transcripts(model, bench):
    calls = [replace(call, fields={"structured_outputs": {"json": SCHEMA}}) for call in CALLS[:2]]
    *held, free = bench.together([*calls, CALLS[2]])
    assert (held, free) == (bench.alone(calls), bench.expected[2])
    for work in held:
        jsonschema.validate(json.loads(work.result.text), SCHEMA)


@works("speculation", GENERATORS)
@pytest.mark.parametrize("drafter", ["itself", "ngram"])
def test_speculation(model, bench, drafter, monkeypatch):
    """A random model repeats itself, as n-grams need, only if it has few tokens to choose from."""
    monkeypatch.setattr(speculator, "choose_lengths", up_to_four)
    calls, expected = CALLS, bench.expected
    if drafter == "ngram" and model in WRITERS:
        calls = [replace(call, fields={"allowed_token_ids": [70, 71, 72]}) for call in CALLS]
        expected = bench.alone(calls)
    drafted = bench.together(calls, speculate="ngram" if drafter == "ngram" else str(bench.folder))
    assert drafted == expected
    assert sum(work.total("accepted_tokens") for work in drafted) > 0


@pytest.mark.parametrize("setting", [{"speculate": "ngram"}, {"lora": {"a": "folder"}}])
def test_a_voice_refuses_what_makes_no_sense_for_it(source_of, setting):
    with pytest.raises(ConfigError, match=f"{next(iter(setting))} is for models of tokens"):
        source_of(VOICES[0], **setting)


@pytest.fixture(scope="module")
def recovered_calls(bench_of, tmp_path_factory):
    benches = {model: bench_of(model) for model in WITH_TOKENS}
    return asyncio.run(calls_through_a_kill(benches, tmp_path_factory.mktemp("brake") / "on"))


@works("crash recovery", WITH_TOKENS)
def test_crash_recovery(model, bench, recovered_calls):
    assert recovered_calls[model] == bench.expected[:2]


@pytest.fixture(scope="module")
def recovered_jobs(folder_of):
    return asyncio.run(jobs_through_a_kill({model: folder_of(model) for model in WITH_JOBS}))


@pytest.mark.slow
@works("crash recovery", WITH_JOBS)
def test_crash_recovery_of_jobs(model, job_alone, recovered_jobs):
    assert model.ask.agree(recovered_jobs[model], job_alone(model, 0))


@works("state transfer", GENERATORS)
def test_state_transfer_as_in_a_cluster(model, bench):
    reader = bench.engine().stage

    def read_elsewhere(request):
        state = stages.run(reader, [_only_read(request)]).state[request.request_id]
        return replace(request, imports=state)

    answered = bench.run(bench.engine(enable_prefix_caching=False), change=read_elsewhere)
    assert answered == bench.expected
    assert all(map(_was_spared_its_prefix, answered))


@works("state transfer", WRITERS)
def test_state_transfer_by_a_caller(model, bench):
    def with_transfer(params, **fields):
        return replace(CALLS[1], fields={"extra_args": {"kv_transfer_params": params}, **fields})

    reader = bench.engine()
    (read,) = bench.run(reader, [with_transfer({"do_remote_decode": True}, max_tokens=1)])
    state = Reporter(read.requests[0]).output().kv_transfer_params
    (answered,) = bench.run(bench.engine(), [with_transfer(state)])
    assert answered == bench.expected[1]
    assert _was_spared_its_prefix(answered)
