"""Weights in 8 bits take less room, and stay within half a step of the floats."""

import logging

import pytest
import torch

from stretto.config import EngineConfig
from stretto.stages.diffuse.layers import layers_of
from stretto.stages.diffuse.load import load_pipeline
from stretto.stages.host import Host
from tests.support.diffusion import build_unconditional, build_xl
from tests.support.easel import Easel


@pytest.fixture(scope="module")
def pipelines(built):
    folder = built(build_xl)
    backend = Host(EngineConfig(str(folder), threads=1, device="cpu")).backend
    return [load_pipeline(folder, backend, is_quantised) for is_quantised in (False, True)]


@pytest.mark.parametrize("component", ["unet", "text_encoder", "text_encoder_2"])
def test_the_weights_shrink_and_stay_near(pipelines, component):
    floats, held = (layers_of(getattr(pipeline, component)) for pipeline in pipelines)
    before, after = (
        sum(tensor.nbytes for layer in each.values() for tensor in layer.state_dict().values())
        for each in (floats, held)
    )
    assert after < before / 2
    for name, layer in floats.items():
        error = (held[name].weight - layer.weight).abs().flatten(1).amax(1)
        assert (error <= layer.weight.abs().flatten(1).amax(1) / 253).all()


def test_the_sensitive_layers_and_the_vae_are_left_alone(pipelines):
    for path in ("unet.conv_in", "unet.conv_out", "unet.time_embedding", "vae"):
        component, _, name = path.partition(".")
        floats, held = (getattr(p, component).get_submodule(name).state_dict() for p in pipelines)
        torch.testing.assert_close(held, floats, rtol=0, atol=0)


def test_four_bits_become_eight_and_the_log_says_so(built, caplog):
    images = {}
    for quantize in ("q4", "q8"):
        with caplog.at_level(logging.INFO, "stretto"):
            easel = Easel(built(build_unconditional), quantize=quantize)
        easel.add("a", seed=1, num_inference_steps=2)
        easel.run()
        images[quantize] = easel.finished("a")
    assert caplog.text.count("is held in q8") == 1
    assert (images["q4"] == images["q8"]).all()
