"""Reads a LoRA adapter from a folder that PEFT saved. It is applied in full or refused."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stretto.backends.weights import Stored
from stretto.errors import ModelError
from stretto.loading.folder import read_json
from stretto.loading.safetensors import copy_tensors

ADAPTER_FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# A checkpoint and an adapter may differ in these: transformers has moved some between versions, and
# OpenAI's GPT-2 was saved without the last.
_WRAPPERS = frozenset({"model", "language_model", "text_model", "vision_model", "transformer"})
# transformers renames nomic-embed's layers as it loads them, and cuts one in three. These are its
# names, each with the checkpoint's, which part of that one's outputs it is, and of how many.
_RENAMED = {
    **{f"self_attn.{x}_proj": ("attn.Wqkv", part, 3) for part, x in enumerate("qkv")},
    "self_attn.o_proj": ("attn.out_proj", 0, 1),
    "mlp.gate_proj": ("mlp.fc12", 0, 1),
    "mlp.up_proj": ("mlp.fc11", 0, 1),
    "mlp.down_proj": ("mlp.fc2", 0, 1),
}
_MOST_RANK = 512  # as the native kernels have it
_MERGE = "merge it into the model with PEFT's merge_and_unload, and load the result."
# Any other option that is set is refused, so that one from a newer PEFT is never ignored.
_HONOURED = frozenset(
    {
        *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    }
)
_WITHOUT_EFFECT = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
        *("inference_mode", "runtime_config", "lora_dropout", "eva_config", "fan_in_fan_out"),
        # These only qualify something that is refused by itself, or that converting has undone.
        *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
        *("corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    }
)
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "bias": ("none",),
    # The other initialisations subtract the adapter's start from the model's own weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


@dataclass(frozen=True)
class LoRAModule:
    """Adds `scale * b @ a @ x` to the linear layer called `name`, from its `first_output` on."""

    name: str
    a: Stored  # [rank, inputs]
    b: Stored  # [outputs, rank]
    scale: float
    first_output: int = 0


class _Target(NamedTuple):
    """A module by the model's name for it, and which of its outputs are adapted."""

    module: str
    first_output: int
    outputs: int


@dataclass(frozen=True)
class LoRA:
    digest: str  # of every weight and scale
    modules: list[LoRAModule]  # sorted by name


def read_adapter(folder: Path, adaptable: Mapping[str, tuple[int, int]]) -> LoRA:
    """`adaptable` gives each module's outputs and inputs. The result does not need the files."""
    require_adapter_files(folder)
    config = read_json(folder / _CONFIG)
    refuse_other_options(folder, config)
    pairs = _pair_tensors(folder, copy_tensors(folder / _WEIGHTS), adaptable)
    modules = []
    for (module, first_output, outputs), (name, pair) in sorted(pairs.items()):
        rank, scale = rank_and_scale(folder, config, name)
        if rank > _MOST_RANK:
            raise ModelError(
                f"The adapter {folder} has rank {rank} for {name}, and the most is {_MOST_RANK}: "
                f"{_MERGE}"
            )
        _, inputs = adaptable[module]
        a = _checked(folder, f"{name}.lora_A", pair.get("A"), (rank, inputs))
        b = _checked(folder, f"{name}.lora_B", pair.get("B"), (outputs, rank))
        modules.append(LoRAModule(module, a, b, scale, first_output))
    return LoRA(_digest(modules), modules)


def require_adapter_files(folder: Path) -> None:
    """The part of the check that needs no model, so that a mistyped path shows without a wait."""
    try:
        missing = [name for name in ADAPTER_FILES if not (folder / name).is_file()]
        is_folder = folder.is_dir()
    except OSError as error:
        raise ModelError(f"{folder} cannot be read ({error.strerror}): check the path.") from error
    if missing:
        fault = f"has no {missing[0]}" if is_folder else "is not a folder"
        raise ModelError(
            f"The adapter {folder} {fault}: name a local folder that PEFT's save_pretrained "
            "wrote, with its weights as safetensors."
        )


def refuse_other_options(folder: Path, config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ModelError(
            f"The adapter {folder} has peft_type {kind!r:.40}, and only LORA is supported: {_MERGE}"
        )
    for option, value in config.items():
        # An empty config switches its variant on, with the defaults.
        is_unset = value in (None, False, []) or value in _PLAIN_VALUES.get(option, ())
        if not (is_unset or option in _HONOURED or option in _WITHOUT_EFFECT):
            raise ModelError(
                f"The adapter {folder} sets {option} to {value!r:.60}, which is not plain LoRA "
                f"on the model's own weights. If it means nothing, remove it; else {_MERGE}"
            )


def _pair_tensors(
    folder: Path, tensors: dict[str, Stored], adaptable: Mapping[str, tuple[int, int]]
) -> dict[_Target, tuple[str, dict[str, Stored]]]:
    """For each target: the adapter's name for it, and its A and B."""
    pairs: dict[_Target, tuple[str, dict[str, Stored]]] = {}
    targets, first = _targets(adaptable), dict[str, _Target]()
    for name, tensor in tensors.items():
        match = _TENSOR.fullmatch(name)
        if not match or not (found := targets.get(_unwrapped(match[1]))):
            layers = ", ".join(sorted({module.rpartition(".")[2] for module in adaptable}))
            raise ModelError(
                f"The adapter {folder} holds {name:.200}, which is not the LoRA weight of a layer "
                f"that this model can adapt ({layers or 'it has none'}). If the adapter was "
                f"trained on this model, {_MERGE}"
            )
        known_as, pair = pairs.setdefault(found, (match[1], {}))
        if (other := first.setdefault(found.module, found)).outputs != found.outputs:
            known_as = pairs[other][0]  # one is a part of the other
        if known_as != match[1]:
            raise ModelError(
                f"The adapter {folder} holds both {known_as:.200} and {match[1]:.200}, which are "
                "one layer of this model: save it again."
            )
        pair[match[2]] = tensor
    if not pairs:
        raise ModelError(
            f"The adapter {folder} has no weights, so no module matches: save it again."
        )
    return pairs


def _targets(adaptable: Mapping[str, tuple[int, int]]) -> dict[tuple[str, ...], _Target]:
    """By each name that an adapter may use."""
    targets = {_unwrapped(name): _Target(name, 0, shape[0]) for name, shape in adaptable.items()}
    for module, (outputs, _) in adaptable.items():
        for theirs, (ours, part, parts) in _RENAMED.items():
            if match := re.fullmatch(rf"encoder\.(layers\.\d+)\.{ours}", module):
                each = outputs // parts
                targets[_unwrapped(f"{match[1]}.{theirs}")] = _Target(module, part * each, each)
    return targets


def _unwrapped(module: str) -> tuple[str, ...]:
    return tuple(part for part in module.split(".") if part not in _WRAPPERS)


def rank_and_scale(folder: Path, config: dict[str, Any], name: str) -> tuple[int, float]:
    try:
        is_targeted = _is_targeted(config, name)
        rank = _for_module(config.get("rank_pattern"), name, config.get("r", 8))
        alpha = _for_module(config.get("alpha_pattern"), name, config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        if not abs(scale) <= float(np.finfo(np.float32).max):
            raise ValueError(f"the scale is {scale}")
    except (TypeError, ValueError, AttributeError, ArithmeticError, re.error) as error:
        raise ModelError(
            f"{folder / _CONFIG} gives {name} no valid target, rank and alpha ({error}): "
            "correct it, or save the adapter again."
        ) from error
    if not is_targeted:
        raise ModelError(
            f"The adapter {folder} has weights for {name}, which its target_modules, "
            "exclude_modules or layers_to_transform leave out: save it again."
        )
    return rank, scale


def _for_module(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """The first pattern that matches the end of the name wins, from a dot or from the start."""
    matches = (v for key, v in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", name))
    return next(matches, default)


def _is_targeted(config: dict[str, Any], name: str) -> bool:
    """Whether PEFT would use the module's weights. Without targets, it picks by architecture."""
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if _names(config.get("exclude_modules") or [], name):
        return False
    if targets in (None, "all-linear") or (isinstance(targets, list) and name in targets):
        return True
    index = re.search(r"\.(\d+)\.", name)
    wanted = [layers] if isinstance(layers, int) else layers
    return _names(targets, name) and (not wanted or (index is not None and int(index[1]) in wanted))


def _names(selector: Any, name: str) -> bool:
    if isinstance(selector, str):
        return re.fullmatch(selector, name) is not None
    return any(f".{name}".endswith(f".{ending}") for ending in selector)


def _checked(folder: Path, name: str, tensor: Stored | None, shape: tuple[int, int]) -> Stored:
    where = f"In the adapter {folder}, {name}"
    if tensor is None:
        raise ModelError(f"{where} is missing: save or download the adapter again.")
    if tensor.data.shape != shape:
        raise ModelError(
            f"{where} has shape {tensor.data.shape}, but its rank and this model imply {shape}: "
            "use the model that it was trained on."
        )
    if not np.isfinite(tensor.to_float32()).all():
        raise ModelError(f"{where} holds NaN or infinity: use an earlier checkpoint.")
    return tensor


def _digest(modules: list[LoRAModule]) -> str:
    digest = hashlib.sha256()
    for module in modules:
        place = module.name, module.first_output
        for tensor in (module.a, module.b):
            heading = place, module.scale, tensor.format, tensor.data.shape
            digest.update(repr(heading).encode())
            digest.update(tensor.data.data)
    return digest.hexdigest()
