"""Reads an image model's LoRA, from diffusers, PEFT or kohya. It is applied in full or refused."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from stretto.errors import ModelError
from stretto.loading.adapter import rank_and_scale, refuse_other_options
from stretto.loading.diffusers import AdapterFile, find_adapter_files
from stretto.loading.folder import read_json
from stretto.stages.diffuse.layers import DENOISERS, Layer, is_denoiser_or_text_encoder, layers_of
from stretto.stages.diffuse.load import Pipeline

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.alpha|"
    r"[._]lora(?:_linear_layer)?[._](?:(?P<a>A|down)|(?P<b>B|up))(?:\.default)?\.weight)"
)
_OTHER_METHODS = {
    "DoRA": "dora_scale|lora_magnitude_vector",
    "LoHa": "hada_",
    "LoKr": "lokr_",
    "a Tucker decomposition": "lora_mid",
}
# With `_` for every dot, as kohya writes names: what others call a module, and what diffusers does.
_SPELLINGS = {
    "^lora_te1?_": "text_encoder_",
    r"^lora_te(\d)_": r"text_encoder_\1_",
    "^lora_": "",
    "text_model_|processor_": "",
    "self_attn_to_(q|k|v|out)$": r"self_attn_\1_proj",
    "to_out$": "to_out_0",
}
_FUSE = "fuse it into the model with the tool that made it, and load the result."

_Modules = dict[str, dict[str, str]]  # by module, the names of its tensors: "a", "b" and "alpha"


class Factors(NamedTuple):
    """The layer's output gains `b @ a @ x`. The scale is in `b`."""

    a: Tensor
    b: Tensor


def read_adapter(path: Path, pipeline: Pipeline) -> dict[Layer, Factors]:
    found: dict[Layer, Factors] = {}
    for file in find_adapter_files(path):
        layers = _layers_by_name(pipeline, file.component)
        tensors, config = _read(file)
        modules = _group(path, tensors)
        _fold_scales(path, tensors, modules, config)
        if not all(_plain(module) in layers for module in modules):
            tensors = _converted(pipeline, tensors, modules)
            modules = _group(path, tensors)
        for module, names in modules.items():
            matches = layers.get(_plain(module), [])
            if not matches:
                raise ModelError(
                    f"The adapter {path} has weights for {module:.200}, which matches no linear "
                    "or convolutional layer of this model's denoiser or text encoders: use the "
                    "model that it was trained on."
                )
            if len(matches) > 1:
                raise ModelError(
                    f"The adapter {path} does not say which text encoder its {module:.200} is in: "
                    "move it to a subfolder with that one's name, such as text_encoder."
                )
            if (layer := matches[0]) in found:
                raise ModelError(f"The adapter {path} holds {module:.200} twice: save it again.")
            found[layer] = _fitted(path, module, layer, tensors[names["a"]], tensors[names["b"]])
    return found


def _plain(module: str) -> str:
    name = module.replace(".", "_")
    for theirs, ours in _SPELLINGS.items():
        name = re.sub(theirs, ours, name)
    return name


def _layers_by_name(pipeline: Pipeline, only: str | None) -> dict[str, list[Layer]]:
    """With its component's name and without, since PEFT knows of one component only."""
    layers = defaultdict(list)
    for component, model in pipeline.components.items():
        is_wanted = is_denoiser_or_text_encoder(component) and only in (None, component)
        if is_wanted and isinstance(model, nn.Module):
            for name, layer in layers_of(model).items():
                layers[_plain(name)].append(layer)
                layers[_plain(f"{component}.{name}")].append(layer)
    return dict(layers)


def _read(file: AdapterFile) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors, and PEFT's settings, which diffusers keeps in the file's own header."""
    try:
        with safe_open(file.weights, "pt") as opened:
            names = opened.keys()
            # Copied, since a training run may overwrite the file.
            tensors = {name: opened.get_tensor(name).float().clone() for name in names}
            config = dict(json.loads((opened.metadata() or {}).get("lora_adapter_metadata", "{}")))
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        raise ModelError(
            f"{file.weights} is cut off, or is not a safetensors file: download it again."
        ) from error
    if file.config:
        refuse_other_options(file.config.parent, config := read_json(file.config))
    return tensors, config


def _group(path: Path, tensors: dict[str, Tensor]) -> _Modules:
    modules: _Modules = defaultdict(dict)
    for name in tensors:
        if not (match := _TENSOR.fullmatch(name)):
            methods = (method for method, sign in _OTHER_METHODS.items() if re.search(sign, name))
            raise ModelError(
                f"The adapter {path} holds {name:.200}, which is part of "
                f"{next(methods, 'another method')}, and only plain LoRA is supported: {_FUSE}"
            )
        modules[match["module"]]["a" if match["a"] else "b" if match["b"] else "alpha"] = name
    if not modules:
        raise ModelError(f"The adapter {path} has no weights, so no module matches: save it again.")
    for module, names in modules.items():
        factors = [tensors[names[part]] for part in "ab" if part in names]
        has_one_alpha = "alpha" not in names or tensors[names["alpha"]].numel() == 1
        if sum(each.ndim > 1 and each.numel() > 0 for each in factors) < 2 or not has_one_alpha:
            raise ModelError(
                f"In the adapter {path}, {module:.200} is not two matrices and at most one alpha: "
                "save or download the adapter again."
            )
    return modules


def _fold_scales(
    path: Path, tensors: dict[str, Tensor], modules: _Modules, config: dict[str, Any]
) -> None:
    """Leaves every scale at 1, so that no renaming can part a module from its alpha."""
    for module, names in modules.items():
        rank, scale = len(tensors[names["a"]]), 1.0
        own, name = _settings_for(module, config)
        if "alpha" in names:
            scale = float(tensors[names["alpha"]]) / rank
            tensors[names["alpha"]].fill_(rank)
        elif own:
            refuse_other_options(path, {"peft_type": "LORA"} | own)
            stated, scale = rank_and_scale(path, own, name)
            if stated != rank:
                raise ModelError(
                    f"In the adapter {path}, {module:.200} has rank {rank}, but its settings say "
                    f"{stated}: save the adapter again."
                )
        tensors[names["b"]] *= scale


def _settings_for(module: str, config: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Those of its component, and its name there. A pipeline's begin with their component."""
    component, _, name = module.partition(".")
    if not is_denoiser_or_text_encoder(component):
        component, name = DENOISERS[0], module
    own = (key for key in config if key.startswith(f"{component}.") or "." not in key)
    return {key.removeprefix(f"{component}."): config[key] for key in own}, name


def _converted(
    pipeline: Pipeline, tensors: dict[str, Tensor], modules: _Modules
) -> dict[str, Tensor]:
    """From the names of a model's first implementation, if diffusers knows every one of them."""
    try:
        convert, unet = pipeline.lora_state_dict, getattr(pipeline, "unet", None)
        result = convert(dict(tensors), **{"unet_config": unet.config} if unet else {})
    except Exception:  # its converters raise every type; the caller names the module at fault
        return tensors
    converted: dict[str, Tensor] = result[0] if isinstance(result, tuple) else result
    # Some converters drop what they do not know. A fused layer's `b` is cut up, and keeps its size.
    kept = sum(t.numel() for n, t in converted.items() if (m := _TENSOR.fullmatch(n)) and m["b"])
    is_whole = kept >= sum(tensors[names["b"]].numel() for names in modules.values())
    return converted if is_whole else tensors


def _fitted(path: Path, module: str, layer: Layer, a: Tensor, b: Tensor) -> Factors:
    weight, rank = layer.weight, len(a)
    outputs, inputs, *kernel = weight.shape
    shapes = (rank, inputs, *kernel), (outputs, rank, *(1 for _ in kernel))
    for tensor, shape in zip((a, b), shapes, strict=True):
        # A convolution of 1 by 1 is a linear layer in some versions of a model.
        if (*tensor.shape, 1, 1)[:4] != (*shape, 1, 1)[:4] or tensor.ndim not in (2, 4):
            raise ModelError(
                f"In the adapter {path}, {module:.200} has a matrix of shape "
                f"{tuple(tensor.shape)}, but its rank and this model imply {shape}: use the model "
                "that it was trained on."
            )
        if not tensor.isfinite().all():
            raise ModelError(
                f"In the adapter {path}, {module:.200} holds NaN or infinity: use an earlier "
                "checkpoint."
            )
    return Factors(a.reshape(shapes[0]).to(weight.device), b.reshape(shapes[1]).to(weight.device))
