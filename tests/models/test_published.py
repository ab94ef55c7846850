"""Models with the published settings and tensor names, and random weights, against transformers."""

import json
import math
import shutil

import numpy as np
import pytest

from stretto.errors import ModelError
from stretto.models.phi3 import read_phi3
from stretto.models.qwen3_5 import read_qwen3_5
from stretto.models.settings import Settings
from tests.support.isas import keep_inputs_in_float32
from tests.support.models import random_tokens, reference_logits, stretto_logits
from tests.support.published import PUBLISHED
from tests.support.vision import (
    Picture,
    reference_vision_logits,
    stretto_vision_logits,
    vision_prompt,
)

TOKENS = random_tokens(140)  # more than gpt-oss's window
PARTS = [random_tokens(20), Picture(1, (3, 4)), random_tokens(40, 1)]
MEANS = {"bias": 0, "_min": -2, "_max": 2}  # of vectors, by their names' ends, or else 1
NOISE_LENGTH = 1_000_003  # a prime, so that no two rows are alike


def shapes_of(folder):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if config.model_type == "qwen3_moe":  # it has a module for each expert
        for name in [name for name in shapes if name.endswith("experts.down_proj")]:
            parent, (count, width, inner) = name.removesuffix(".down_proj"), shapes.pop(name)
            del shapes[f"{parent}.gate_up_proj"]
            parts = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
            for index in range(count):
                shapes |= {f"{parent}.{index}.{x}_proj.weight": s for x, s in parts.items()}
    return shapes


def write(folder, published):
    """In bfloat16. Tensors repeat one run of noise, since drawing so many would take minutes."""
    import torch
    from safetensors.torch import save_file

    (folder / "config.json").write_text(json.dumps(published.config))
    shapes = shapes_of(folder) | dict.fromkeys(published.unused, (8, 8))
    assert set(published.landmarks) <= set(shapes)
    rng, tensors = np.random.default_rng(0), {}
    noise = torch.from_numpy(rng.standard_normal(NOISE_LENGTH, np.float32))
    for name, shape in shapes.items():
        size = math.prod(shape)
        run = noise.roll(int(rng.integers(NOISE_LENGTH)))[:size]
        if len(shape) > 1:
            run = run * 1.5 / (shape[-1] if len(shape) < 4 else size / shape[0]) ** 0.5
        else:
            run = run * 0.3 + next((m for end, m in MEANS.items() if name.endswith(end)), 1)
        run *= next((gain for end, gain in published.gains.items() if name.endswith(end)), 1)
        tensors[name] = run.bfloat16().repeat(-(-size // len(run)))[:size].reshape(shape)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_configuration_agrees_with_transformers(tmp_path, monkeypatch, request, name):
    keep_inputs_in_float32(monkeypatch)
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # together they take gigabytes
    write(tmp_path, PUBLISHED[name])
    if "vision_config" in PUBLISHED[name].config:
        prompt = vision_prompt(tmp_path, PARTS)
        expected = reference_vision_logits(tmp_path, prompt)
        logits = stretto_vision_logits(tmp_path, prompt, cache_memory="256MiB")
    else:
        expected = reference_logits(tmp_path, TOKENS)
        logits = stretto_logits(tmp_path, TOKENS, cache_memory="256MiB")
    assert expected.std() >= 1
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "window"), [("Phi-3-mini-4k", 2047), ("Phi-4-mini", None)])
def test_phi3_has_a_window_only_if_its_context_could_pass_it(name, window):
    assert read_phi3(Settings(PUBLISHED[name].config), None).windows == (window,)


def test_qwen3_5_refuses_another_gate_for_its_delta_rule():
    config = PUBLISHED["Qwen3.8-27B"].config
    text = config["text_config"] | {"output_gate_type": "sigmoid"}
    with pytest.raises(ModelError, match="'sigmoid' is not implemented"):
        read_qwen3_5(Settings(config | {"text_config": text}), None)
