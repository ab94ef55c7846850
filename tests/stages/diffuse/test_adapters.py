"""An image model's adapters give what diffusers and PEFT give, from every kind of file."""

import asyncio
import base64
import io
import json
import re
from dataclasses import asdict

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from stretto import Pipeline
from stretto.config import EngineConfig
from stretto.errors import ModelError
from stretto.server.lineup import Lineup
from stretto.stages.diffuse.params import ImageParams, ImageTraits
from stretto.startup import Wanted
from tests.server.harness import serving_on_a_thread
from tests.support.diffusion import (
    build_stable_diffusion,
    build_unconditional,
    build_xl,
    largest_difference,
    reference_images,
    save_image_adapter,
)
from tests.support.easel import Easel
from tests.support.workers import kill, running

CAT = {"seed": 1, "prompt": "a cat", "num_inference_steps": 2}
TO_Q = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
# The names that SDXL's first implementation has for the blocks of this small UNet.
SGM = {
    "down_blocks.1.attentions.0": "input_blocks.3.1",
    "mid_block.attentions.0": "middle_block.1",
    "up_blocks.0.attentions.1": "output_blocks.1.1",
}


def tensors_of(adapter):
    """By diffusers' names. It adapts no projection at a text encoder's end."""
    return {
        key.replace("base_model.model", part.name): tensor
        for part in adapter.iterdir()
        for key, tensor in load_file(part / "adapter_model.safetensors").items()
        if "text_projection" not in key
    }


def as_diffusers(adapter, folder, **metadata):
    tensors = tensors_of(adapter)
    layers = {
        f"{part.name}_lora_layers": {
            key.partition(".")[2]: tensor
            for key, tensor in tensors.items()
            if key.startswith(f"{part.name}.")
        }
        for part in adapter.iterdir()
    }
    diffusers.StableDiffusionXLPipeline.save_lora_weights(folder, **layers, **metadata)
    return folder / "pytorch_lora_weights.safetensors"


def with_settings(adapter, folder):
    metadata = {}
    for part in adapter.iterdir():
        config = json.loads((part / "adapter_config.json").read_text())
        targets = [name for name in config["target_modules"] if name != "text_projection"]
        metadata[f"{part.name}_lora_adapter_metadata"] = config | {"target_modules": targets}
    return as_diffusers(adapter, folder, **metadata)


def as_kohya(adapter, folder, blocks=None):
    prefixes = {
        "unet": "unet",
        "text_encoder": "te1_text_model",
        "text_encoder_2": "te2_text_model",
    }
    tensors = {}
    for key, tensor in tensors_of(adapter).items():
        component, module, side = re.fullmatch(r"(\w+)\.(.+)\.lora_(.)\.weight", key).groups()
        block = next((block for block in SGM if module.startswith(block)), None)
        if block or component != "unet":
            module = module.replace(block, blocks[block]) if block and blocks else module
            name = f"lora_{prefixes[component]}_{module.removeprefix('text_model.')}"
            name = name.replace(".", "_")
            tensors[f"{name}.lora_{'down' if side == 'A' else 'up'}.weight"] = tensor.half()
            tensors[f"{name}.alpha"] = torch.tensor(3.0)
    save_file(tensors, folder / "style.safetensors")
    return folder / "style.safetensors"


def as_kohya_for_sdxl(adapter, folder):
    return as_kohya(adapter, folder, SGM)


def assert_adapted(images, folder, lora, fields=CAT):
    assert largest_difference(images, reference_images(folder, lora=lora, **fields)) <= 2
    assert largest_difference(images, reference_images(folder, **fields)) > 10


def drawn(folder, lora, **settings):
    easel = Easel(folder, lora={"style": str(lora)}, **settings)
    easel.add("a", "style", **CAT)
    easel.run()
    return easel.finished("a")


@pytest.mark.parametrize("write", [as_diffusers, with_settings, as_kohya, as_kohya_for_sdxl])
def test_a_file_gives_what_diffusers_makes_of_it(built, tmp_path, write):
    folder = built(build_xl)
    file = write(built(save_image_adapter, folder), tmp_path)
    assert_adapted(drawn(folder, tmp_path if write is as_diffusers else file), folder, file)


def test_peft_s_folders_give_the_merged_model_s_image(built):
    folder = built(build_stable_diffusion)
    adapter = built(save_image_adapter, folder, 1, use_rslora=True)
    assert_adapted(drawn(folder, adapter), folder, adapter)


def test_one_peft_folder_needs_no_component_s_name(built, tmp_path):
    folder, fields = built(build_unconditional), {"seed": 1, "num_inference_steps": 2}
    adapter = built(save_image_adapter, folder, lora_alpha=4)
    (tmp_path / "style").symlink_to(adapter / "unet")
    assert_adapted(drawn(folder, tmp_path / "style"), folder, adapter, fields)


def test_a_quantised_model_takes_an_adapter(built):
    adapter = built(save_image_adapter, folder := built(build_stable_diffusion))
    images = drawn(folder, adapter, quantize="q8").astype(int)
    near, far = (reference_images(folder, lora=each, **CAT) for each in (adapter, None))
    assert 4 * np.abs(images - near).mean() < np.abs(images - far).mean()


def pair(module=TO_Q, inputs=16, value=1.0):
    a, b = torch.ones(2, inputs), torch.full((16, 2), value)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (pair() | {f"{TO_Q}.dora_scale": torch.ones(16)}, "part of DoRA"),
        ({"lora_unet_conv_in.hada_w1_a": torch.ones(2, 2)}, "part of LoHa"),
        (pair() | pair("unet.nowhere"), "unet.nowhere, which matches no"),
        (pair("vae.decoder.mid_block.attentions.0.to_q"), "matches no"),
        (pair(inputs=8), r"shape \(2, 8\)"),
        (pair(value=torch.nan), "NaN"),
        ({f"{TO_Q}.lora_A.weight": torch.ones(2, 16)}, "not two matrices"),
        ({}, "no weights"),
    ],
)
def test_what_cannot_be_applied_in_full_is_refused(built, tmp_path, tensors, cause):
    save_file(tensors, file := tmp_path / "style.safetensors")
    with pytest.raises(ModelError, match=cause):
        Easel(built(build_stable_diffusion), lora={"style": str(file)})


@pytest.mark.parametrize(("name", "cause"), [("a.safetensors", "cut off"), ("a.bin", "Pickled")])
def test_a_bad_file_is_refused(built, tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"not tensors")
    with pytest.raises(ModelError, match=cause):
        Easel(built(build_stable_diffusion), lora={"style": str(tmp_path / name)})


@pytest.mark.slow
def test_over_http_its_name_is_a_model(built):
    adapter = built(save_image_adapter, folder := built(build_stable_diffusion))
    config = EngineConfig("", threads=1, lora={"style": str(adapter)})
    with serving_on_a_thread(Lineup.of(config, [str(folder)], ["paint"])) as server:
        parents = {model.id: model.parent for model in server.openai.models.list()}
        assert parents == {"paint": None, "style": "paint"}
        for name, lora in (("style", adapter), ("paint", None), (None, None)):
            reply = server.http.post("/v1/images/generations", json=CAT | {"model": name}).json()
            image = Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"])))
            expected = reference_images(folder, lora=lora, **CAT)
            assert largest_difference(np.array(image)[None], expected) <= 2


@pytest.mark.slow
def test_a_stage_runs_with_its_own(built, tmp_path):
    folder = built(build_xl)
    file = as_kohya(built(save_image_adapter, folder), tmp_path)
    stage = {"model": str(folder), "lora": str(file), "params": CAT}
    with Pipeline({"paint": stage}, threads=1) as pipeline:
        (output,) = pipeline.generate("a cat")
    assert_adapted(np.stack(output.images), folder, file)


@pytest.mark.slow
def test_it_survives_its_worker(built):
    adapter = built(save_image_adapter, folder := built(build_stable_diffusion))
    fields = CAT | {"n": 4}

    async def through_a_kill():
        config = EngineConfig(str(folder), threads=1, lora={"style": str(adapter)})
        with running(Wanted(config)) as fleet:
            (engine,) = fleet.started
            params = ImageTraits(**engine.info.traits).resolve(ImageParams(**fields))
            job = engine.open(asdict(params) | {"adapter": "style"})
            pieces = [await anext(job)]
            await kill(fleet)
            assert engine.open_requests()
            return pieces + [piece async for piece in job]

    images = np.concatenate([piece["images"] for piece in asyncio.run(through_a_kill())])
    assert_adapted(images, folder, adapter, fields)
