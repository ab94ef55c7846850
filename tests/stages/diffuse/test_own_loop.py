"""A pipeline that runs its own loop shares its denoiser's calls, and nothing else."""

import threading

import diffusers
import pytest

from stretto.errors import RequestError
from tests.support.diffusion import (
    build_flux,
    build_unconditional,
    build_xl,
    largest_difference,
    reference_images,
    save_image_adapter,
)
from tests.support.easel import Easel

CAT = {"seed": 1, "prompt": "a cat", "num_inference_steps": 4}
FOX = {"seed": 3, "prompt": "a fox", "num_inference_steps": 3, "guidance_scale": 3}
DOG = {"seed": 2, "prompt": "a dog", "num_inference_steps": 3, "guidance_scale": 1, "size": "48x24"}


def assert_own(easel, request_id, folder, fields):
    assert largest_difference(easel.finished(request_id), reference_images(folder, **fields)) <= 2


@pytest.mark.parametrize("seconds", [1e6, 0], ids=["by step", "by layer"])
@pytest.mark.parametrize(
    "kind",
    ["StableDiffusionXLPipeline", "StableDiffusionXLPAGPipeline"],  # which swaps its attention
)
def test_calls_that_take_turns_give_their_own_images(built, step_s, kind, seconds):
    step_s(seconds)
    folder, cats = built(build_xl, kind), CAT | {"n": 2, "negative_prompt": "fur"}
    easel = Easel(folder)
    easel.add("cats", **cats)
    easel.add("dog", **DOG)
    assert max(map(len, easel.steps(4))) == 1
    easel.run()
    assert_own(easel, "cats", folder, cats)
    assert_own(easel, "dog", folder, DOG)


def test_paused_calls_block_no_other_and_cancelled_ones_leave_nothing(built):
    folder = built(build_xl, "StableDiffusionXLPAGPipeline")
    easel, threads = Easel(folder), set(threading.enumerate())
    for request_id in ("paused", "gone"):
        easel.add(request_id, **CAT)
        easel.steps(2)
        easel.stage.pause(request_id)
    easel.add("dog", **DOG)
    easel.run()
    assert easel.ends.keys() == {"dog"}
    easel.stage.abort("gone")
    easel.stage.resume("paused")
    easel.run()
    assert_own(easel, "paused", folder, CAT)
    assert_own(easel, "dog", folder, DOG)
    assert set(threading.enumerate()) <= threads


@pytest.fixture
def batches(monkeypatch):
    """The timesteps of each call of the UNet."""
    seen, embed = [], diffusers.UNet2DConditionModel.get_time_embed

    def spy(self, sample, timestep):
        seen.append(timestep.expand(len(sample)).tolist())
        return embed(self, sample, timestep)

    monkeypatch.setattr(diffusers.UNet2DConditionModel, "get_time_embed", spy)
    return seen


@pytest.mark.parametrize("seconds", [1e6, 0], ids=["by step", "by layer"])
def test_a_late_call_joins_another_s_denoiser(built, step_s, batches, seconds):
    step_s(seconds)
    easel = Easel(folder := built(build_xl))
    easel.add("cat", **CAT)
    while not batches:
        easel.step()
    easel.add("fox", **FOX)
    easel.run()
    assert any(len(rows) == 4 and rows[0] != rows[2] for rows in batches)
    assert sum(map(len, batches)) == 2 * (4 + 3)
    assert_own(easel, "cat", folder, CAT)
    assert_own(easel, "fox", folder, FOX)


def test_calls_that_swap_their_attention_are_never_stacked(built):
    easel = Easel(folder := built(build_xl, "StableDiffusionXLPAGPipeline"))
    easel.add("cat", **CAT)
    easel.add("fox", **FOX)
    assert easel.steps(6) == [["cat"], ["fox"]] * 3
    easel.run()
    assert_own(easel, "fox", folder, FOX)


def test_a_stack_outlasts_a_pause_and_a_cancel_and_leaves_nothing(built, step_s, batches):
    step_s(0)
    easel, threads = Easel(folder := built(build_xl)), set(threading.enumerate())
    for request_id, fields in {"gone": CAT, "paused": FOX, "cat": CAT}.items():
        easel.add(request_id, **fields)
    while not batches:
        easel.step()
    assert len(batches[0]) == 6
    easel.stage.abort("gone")
    easel.stage.pause("paused")
    step_s(1e6)
    easel.run()
    assert easel.ends.keys() == {"cat"}
    easel.stage.resume("paused")
    easel.run()
    step_s(0)
    for request_id in "ab":
        easel.add(request_id, **CAT)
    while len(easel.step()) < 2:
        pass
    easel.stage.unload()
    assert set(threading.enumerate()) <= threads
    assert_own(easel, "cat", folder, CAT)
    assert_own(easel, "paused", folder, FOX)


def test_a_failure_in_a_stack_is_one_job_s_alone(built, monkeypatch):
    embed = diffusers.UNet2DConditionModel.get_time_embed

    def choke(self, sample, timestep):
        if ((timestep > 970) & (timestep < 990)).any():  # the second of 50 steps
            raise MemoryError
        return embed(self, sample, timestep)

    monkeypatch.setattr(diffusers.UNet2DConditionModel, "get_time_embed", choke)
    easel = Easel(folder := built(build_xl))
    easel.add("good", **CAT)
    easel.add("bad", num_inference_steps=50)
    assert easel.steps(3)[2] == ["good", "bad"]
    easel.run()
    monkeypatch.undo()
    assert "MemoryError" in easel.ends["bad"].error
    assert_own(easel, "good", folder, CAT)


def test_a_transformer_s_positions_are_given_once_and_its_rows_keep_their_adapters(built):
    adapter = built(save_image_adapter, folder := built(build_flux))
    easel = Easel(folder, lora={"style": str(adapter)})
    cat, fox = (fields | {"size": "32x32"} for fields in (CAT, FOX))
    easel.add("cat", "style", **cat)
    easel.add("fox", **fox)
    assert easel.steps(5)[2:] == [["cat", "fox"]] * 3
    easel.run()
    assert_own(easel, "cat", folder, cat | {"lora": adapter})
    assert_own(easel, "fox", folder, fox)


def test_an_unconditional_pipeline_is_stacked_too(built):
    folder, fields = built(build_unconditional, "PNDMPipeline"), {"num_inference_steps": 5}
    easel = Easel(folder)
    for seed, request_id in enumerate("ab"):
        easel.add(request_id, seed=seed, prompt="ignored", **fields)
    assert easel.steps(6) == [["a"], ["b"], *[["a", "b"]] * 4]
    easel.run()
    for seed, request_id in enumerate("ab"):
        assert_own(easel, request_id, folder, fields | {"seed": seed})


def test_a_failure_is_one_job_s_alone(built, monkeypatch):
    def check_inputs(self, prompt, *_):
        if prompt == "bad":
            raise ValueError("refused")

    monkeypatch.setattr(diffusers.StableDiffusionXLPipeline, "check_inputs", check_inputs)
    easel = Easel(built(build_xl))
    easel.add("good", **CAT)
    easel.add("bad", prompt="bad")
    easel.run()
    assert "refused" in easel.ends["bad"].error
    assert_own(easel, "good", built(build_xl), CAT)


def test_previews_and_latents_are_refused_early(built):
    easel = Easel(built(build_xl))
    for name, value in (("partial_images", 1), ("output_type", "latents")):
        with pytest.raises(RequestError, match=name):
            easel.add("a", **{name: value})
