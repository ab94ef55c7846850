"""Every member of `OmniRequestOutput`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from stretto import (
    CompletionOutput,
    Logprob,
    OmniRequestOutput,
    RequestMetrics,
    RequestOutput,
    RequestStatus,
)

INNER = RequestOutput(
    request_id="inner",
    prompt="Hi",
    prompt_token_ids=[1, 2],
    prompt_logprobs=[None, {2: Logprob(-1.0, 1, "i")}],
    outputs=[
        CompletionOutput(index=0, text="a", token_ids=[3]),
        CompletionOutput(index=1, text="b", token_ids=[4]),
    ],
    finished=False,
    status=RequestStatus.DECODE,
    metrics=RequestMetrics(e2e_ms=1.0, input_tokens=2, prefill_tokens=2, output_tokens=2),
    num_cached_tokens=16,
    seed=0,
    encoder_prompt_token_ids=[7],
    kv_transfer_params={"to": "there"},
)
FORWARDED = (
    *("prompt_token_ids", "encoder_prompt_token_ids", "prompt_logprobs"),
    *("num_cached_tokens", "kv_transfer_params"),
)
IMAGES = [Image.new("RGB", (2, 2)), Image.new("RGB", (2, 2), "red")]


def test_the_defaults():
    output = OmniRequestOutput()
    assert (output.request_id, output.finished, output.stage_id) == ("", True, None)
    assert (output.final_output_type, output.request_output) == ("text", None)
    assert (output.images, output.prompt, output.latents, output.metrics) == ([], None, None, {})
    assert (output.multimodal_output, output.outputs, output.num_images) == ({}, [], 0)
    assert [getattr(output, name) for name in FORWARDED] == [None] * 5
    assert not output.is_diffusion_output and not output.is_pipeline_output
    assert output.to_dict() == {"request_id": "", "finished": True, "final_output_type": "text"}
    assert output.images is not OmniRequestOutput().images


def test_from_pipeline_takes_the_inner_id_and_is_finished():
    output = OmniRequestOutput.from_pipeline(0, "audio", INNER)
    assert (output.request_id, output.finished, output.stage_id) == ("inner", True, 0)
    assert (output.final_output_type, output.request_output) == ("audio", INNER)
    assert output.outputs == INNER.outputs
    assert [getattr(output, name) for name in FORWARDED] == [getattr(INNER, n) for n in FORWARDED]
    assert output.is_pipeline_output and not output.is_diffusion_output
    assert output.to_dict() == {
        "request_id": "inner",
        "finished": True,
        "final_output_type": "audio",
        "stage_id": 0,
    }


def test_a_list_of_inner_outputs_gives_all_completions_and_the_first_ones_fields():
    second = replace(INNER, request_id="other", prompt_token_ids=[9], multimodal_output={"a": 1})
    output = OmniRequestOutput.from_pipeline("mind", "text", [INNER, second])
    assert (output.request_id, output.prompt_token_ids) == ("inner", [1, 2])
    assert (len(output.outputs), output.multimodal_output) == (4, {"a": 1})
    assert OmniRequestOutput.from_pipeline("mind", "text", []).outputs == []


def test_from_diffusion_keeps_all_that_it_is_given():
    latents = np.zeros((2, 4, 1, 1))
    output = OmniRequestOutput.from_diffusion("id", IMAGES, "cat", {"seed": 3}, latents, {"k": 1})
    assert (output.request_id, output.finished, output.final_output_type) == ("id", True, "image")
    assert (output.images, output.num_images, output.prompt) == (IMAGES, 2, "cat")
    assert output.latents is latents and output.multimodal_output == {"k": 1}
    assert output.is_diffusion_output and not output.is_pipeline_output
    assert json.loads(json.dumps(output.to_dict())) == {
        "request_id": "id",
        "finished": True,
        "final_output_type": "image",
        "num_images": 2,
        "prompt": "cat",
        "metrics": {"seed": 3},
    }
    bare = OmniRequestOutput.from_diffusion("id", [], final_output_type="latents")
    assert (bare.final_output_type, bare.metrics, bare.multimodal_output) == ("latents", {}, {})


@pytest.mark.parametrize(
    ("members", "is_diffusion", "is_pipeline"),
    [
        ({"final_output_type": "image"}, True, False),
        ({"final_output_type": "latents"}, False, False),
        ({"images": IMAGES, "final_output_type": "latents"}, True, False),
        ({"stage_id": 1}, False, False),
        ({"request_output": INNER}, False, False),
        ({"stage_id": 0, "request_output": INNER, "images": IMAGES}, True, True),
    ],
)
def test_which_kind_it_is(members, is_diffusion, is_pipeline):
    output = OmniRequestOutput(**members)
    assert (output.is_diffusion_output, output.is_pipeline_output) == (is_diffusion, is_pipeline)
    described = output.to_dict()
    assert ("num_images" in described, "stage_id" in described) == (is_diffusion, is_pipeline)


def test_multimodal_output_is_a_completions_then_the_inner_outputs_then_its_own():
    own = OmniRequestOutput.from_diffusion("id", [], multimodal_output={"from": "own"})
    inner = replace(INNER, multimodal_output={"from": "inner"})
    first, second = INNER.outputs
    deepest = replace(inner, outputs=[first, replace(second, multimodal_output={"from": "choice"})])
    found = [replace(own, request_output=o).multimodal_output for o in (deepest, inner, INNER)]
    assert found == [{"from": "choice"}, {"from": "inner"}, {"from": "own"}]


def test_its_repr_counts_images_and_does_not_print_them():
    text = repr(OmniRequestOutput.from_diffusion("id", IMAGES, latents=np.ones((2, 3))))
    assert "2 images" in text and "latents=(2, 3)" in text and "'id'" in text
    assert "PIL" not in text
