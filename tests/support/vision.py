"""Small random models that see, prompts with random pictures, and transformers' logits for them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.unscheduled import prompt_logits
from stretto.config import EngineConfig
from stretto.engine.request import AdapterSource
from stretto.models.encoder import EncoderInput
from tests.support.models import FAMILIES, VOCAB_SIZE, Recipe, randomise_buffers

IMAGE_TOKEN = VOCAB_SIZE - 1
MEAN, STD = [0.4, 0.5, 0.6], [0.3, 0.25, 0.35]
LEVELS = ((np.arange(256)[:, None] / 255 - MEAN) / STD).astype(np.float32)

_TEXT = {"vocab_size": VOCAB_SIZE, "hidden_size": 72, "intermediate_size": 100}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
_TEXT |= {"max_position_embeddings": 512}
# Ten patches a side, with two pixels left over, which make 25 tokens.
_SIGLIP = {"hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 3, "image_size": 32, "patch_size": 3}
_QWEN_TOWER = {"hidden_size": 36, "intermediate_size": 52, "depth": 4, "num_heads": 3}
_QWEN_TOWER |= {"patch_size": 3, "num_position_embeddings": 81, "out_hidden_size": 72}
_QWEN_TOWER |= {"deepstack_visual_indexes": [0, 2]}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [9, 6, 5]}
_GEMMA4_TOWER = {"hidden_size": 36, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 12}
_GEMMA4_TOWER |= {"num_attention_heads": 3, "num_key_value_heads": 3, "patch_size": 3}
_GEMMA4_TOWER |= {"position_embedding_size": 700}
_GEMMA4_IDS = {"image_token_id": IMAGE_TOKEN, "video_token_id": 900, "audio_token_id": 901}

VISION_FAMILIES = {
    "idefics3": Recipe(
        "idefics3",
        {"text_config": _TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}}
        | {"vision_config": _SIGLIP, "image_token_id": IMAGE_TOKEN, "scale_factor": 2},
    ),
    # Its window of 21 is shorter than a picture.
    "gemma3": Recipe(
        "gemma3",
        {"text_config": _TEXT | FAMILIES["gemma3"].settings}
        | {"vision_config": _SIGLIP | {"vision_use_head": False}}
        | {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 25},
        FAMILIES["gemma3"].gains,
    ),
    "qwen3_vl": Recipe(
        "qwen3_vl",
        {
            "text_config": _TEXT
            | {"num_hidden_layers": 3, "head_dim": 40, "rope_parameters": _QWEN_ROPE},
            "vision_config": _QWEN_TOWER,
            "image_token_id": IMAGE_TOKEN,
        },
    ),
    "qwen3_5": Recipe(
        "qwen3_5",
        {"text_config": _TEXT | FAMILIES["qwen3_5"].settings, "image_token_id": IMAGE_TOKEN}
        | {"vision_config": _QWEN_TOWER | {"depth": 2, "deepstack_visual_indexes": []}},
        FAMILIES["qwen3_5"].gains,
    ),
    # As the small ones are, and then as the large ones are.
    "gemma4": Recipe(
        "gemma4",
        {"text_config": _TEXT | FAMILIES["gemma4"].settings, **_GEMMA4_IDS}
        | {"vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}},
        FAMILIES["gemma4"].gains | {"position_embedding_table": 50},
    ),
    "gemma4_moe": Recipe(
        "gemma4",
        {"vision_config": _GEMMA4_TOWER | {"standardize": True}, **_GEMMA4_IDS}
        | {
            "text_config": _TEXT
            | FAMILIES["gemma4_moe"].settings
            | {"use_bidirectional_attention": "vision"}
        },
        FAMILIES["gemma4"].gains | {"position_embedding_table": 50},
    ),
}


def varied(family: str, text: dict | None = None, vision: dict | None = None, **top: Any) -> Recipe:
    recipe = VISION_FAMILIES[family]
    return recipe.but(
        text_config=recipe.settings["text_config"] | (text or {}),
        vision_config=recipe.settings["vision_config"] | (vision or {}),
        **top,
    )


def build_vision_model(folder: Path, recipe: Recipe, dtype: str = "float32", seed: int = 0) -> Path:
    """With every parameter randomised, and a preprocessor_config.json that suits it."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(recipe.model_type, **json.loads(json.dumps(recipe.settings)))
    model = AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(noise * 0.3 + (0 if name.endswith("bias") else 1))
            parameter *= next((g for end, g in recipe.gains.items() if name.endswith(end)), 1)
    randomise_buffers(model, generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_preprocessing(_config(folder))))
    return folder


def rename_tensors(folder: Path, rename: Callable[[str], str | None]) -> None:
    """Drops those that get no name."""
    from safetensors.torch import load, save_file

    tensors = load((folder / "model.safetensors").read_bytes())
    kept = {rename(name): values for name, values in tensors.items() if rename(name)}
    save_file(kept, folder / "model.safetensors")


def _config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def _preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    vision, levels = config["vision_config"], {"image_mean": MEAN, "image_std": STD}
    if config["model_type"] == "gemma4":
        sides = {"patch_size": vision["patch_size"], "merge_size": vision["pooling_kernel_size"]}
        return levels | sides | {"max_soft_tokens": 70, "do_normalize": True}
    if config["model_type"].startswith("qwen"):
        patch, merge = vision["patch_size"], vision["spatial_merge_size"]
        token = (patch * merge) ** 2
        return levels | {
            "patch_size": patch,
            "merge_size": merge,
            "temporal_patch_size": vision["temporal_patch_size"],
            "size": {"shortest_edge": 4 * token, "longest_edge": 40 * token},
        }
    size = vision["image_size"]
    if config["model_type"] == "gemma3":
        tokens = config["mm_tokens_per_image"]
        return levels | {"size": {"height": size, "width": size}, "image_seq_length": tokens}
    return levels | {
        "size": {"longest_edge": 2 * size},
        "max_image_size": {"longest_edge": size},
        "image_seq_len": (size // vision["patch_size"] // config["scale_factor"]) ** 2,
    }


@dataclass(frozen=True)
class Picture:
    """Noise. Read whole, it has `shape` tokens, or 16 to 40 by its seed. Otherwise it has 25."""

    seed: int
    shape: tuple[int, int] | None = None


class VisionPrompt(NamedTuple):
    token_ids: list[int]
    media: list[EncoderInput]
    axes: Any  # None, but for Qwen


def vision_prompt(folder: Path, parts: Sequence[list[int] | Picture]) -> VisionPrompt:
    """No token is put around a picture. transformers needs one between two pictures."""
    config = _config(folder)
    settings, has_axes = _preprocessing(config), config["model_type"].startswith("qwen")
    token_ids, media, places = [], [], [np.zeros((0, 3))]
    for part in parts:
        first = np.concatenate(places).max(initial=-1) + 1
        if not isinstance(part, Picture):
            token_ids += part
            places.append(first + np.arange(len(part))[:, None].repeat(3, axis=1))
            continue
        if "merge_size" in settings:
            rows, columns = part.shape or (4 + part.seed % 2, 4 + (3 * part.seed + 1) % 5)
            side, tokens = settings["patch_size"] * settings["merge_size"], rows * columns
            height, width = rows * side, columns * side
            places.append(first + np.indices((1, rows, columns)).reshape(3, -1).T)
        else:
            height = width = config["vision_config"]["image_size"]
            tokens = settings.get("image_seq_len") or settings["image_seq_length"]
        data = np.random.default_rng(part.seed).integers(256, size=(height, width, 3), dtype="u1")
        media.append(EncoderInput.of(data, tokens, len(token_ids), LEVELS))
        token_ids += [IMAGE_TOKEN] * tokens
    axes = np.concatenate(places).astype(np.int32) if has_axes else None
    return VisionPrompt(token_ids, media, axes)


def reference_vision_model(folder: Path):
    import torch
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def reference_vision_logits(
    folder: Path, prompt: VisionPrompt, adapter: AdapterSource | None = None
) -> np.ndarray:
    """In float32. transformers works out the axes for itself."""
    import torch

    model = reference_vision_model(folder)
    is_picture = torch.zeros(1, len(prompt.token_ids), dtype=torch.long)
    for source in prompt.media:
        is_picture[0, source.positions] = 1
    # It finds pictures by their token, which a random text may hold too.
    marker = max(set(range(VOCAB_SIZE)) - set(prompt.token_ids))
    model.config.image_token_id = model.model.image_token_id = marker
    inputs = _picture_inputs(_config(folder), prompt.media, is_picture) if prompt.media else {}
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter.folder)
    with torch.inference_mode():
        token_ids = torch.where(is_picture > 0, marker, torch.tensor([prompt.token_ids]))
        return model(input_ids=token_ids, **inputs, use_cache=False).logits[0].numpy()


def _picture_inputs(config: dict[str, Any], media: list[EncoderInput], is_picture) -> dict:
    import torch

    if config["model_type"] == "gemma4":
        from transformers import Gemma4ImageProcessorPil

        processor = Gemma4ImageProcessorPil(**_preprocessing(config), do_resize=False)
        pictures = [source.data for source in media]
        inputs = processor(pictures, input_data_format="channels_last", return_tensors="pt")
        del inputs["num_soft_tokens_per_image"]
        return {**inputs, "mm_token_type_ids": is_picture}
    if config["model_type"].startswith("qwen"):
        from transformers import Qwen2VLImageProcessorPil

        processor = Qwen2VLImageProcessorPil(**_preprocessing(config), do_resize=False)
        pictures = [source.data for source in media]
        inputs = processor(pictures, input_data_format="channels_last", return_tensors="pt")
        return {**inputs, "mm_token_type_ids": is_picture}
    pixels = torch.tensor(np.stack([source.pixels() for source in media])).permute(0, 3, 1, 2)
    if config["model_type"] == "gemma3":
        return {"pixel_values": pixels, "token_type_ids": is_picture}
    return {"pixel_values": pixels[None].contiguous()}


def stretto_vision_logits(
    model: Path, prompt: VisionPrompt, adapter: AdapterSource | None = None, **options: Any
) -> np.ndarray:
    options = {"kv_cache_dtype": "f32", "threads": 1, "cache_memory": "8MiB"} | options
    config = EngineConfig(str(model), **options)
    token_ids, media, axes = prompt
    return prompt_logits(config, token_ids, adapter=adapter, media=media, axes=axes)[0]
