"""Builds a diffusers pipeline from a folder, or refuses it in one sentence."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError, safe_open

from stretto.backends.backend import Backend
from stretto.config import format_bytes
from stretto.errors import ModelError
from stretto.loading.diffusers import (
    Component,
    files_in,
    find_weights,
    not_from_text,
    read_index,
    require_whole,
)
from stretto.stages.diffuse.layers import is_denoiser_or_text_encoder
from stretto.stages.diffuse.quantise import quantise

Pipeline = Any  # diffusers' pipelines share no typed interface

_OTHER_MEDIA = ("frames", "video", "audio", "mask_image", "control_image", "strength")


def load_pipeline(root: Path, backend: Backend, is_quantised: bool = False) -> Pipeline:
    require_whole(root, root)
    class_name, components = read_index(root, root)
    with _explained(root):
        kind = _pipeline_class(root, class_name)
    models = {}
    for component in components:
        if component.has_weights and component.name in inspect.signature(kind).parameters:
            with _explained(component.folder(root)):
                models[component.name] = _load_model(root, component)
            if is_quantised and is_denoiser_or_text_encoder(component.name):
                quantise(models[component.name])
    with _explained(root):
        pipeline = kind.from_pretrained(root, local_files_only=True, use_safetensors=True, **models)
    pipeline.set_progress_bar_config(disable=True)
    tensors = (
        each for model in models.values() for each in (*model.parameters(), *model.buffers())
    )
    needed, free = sum(each.nbytes for each in tensors), backend.free_bytes()
    if free is not None and needed > free:
        raise ModelError(
            f"{root} needs {format_bytes(needed)} for its weights, but the GPU has "
            f"{format_bytes(free)} free for them. Use a smaller model, or --device cpu."
        )
    return pipeline.to(backend.device)


def call_defaults(pipeline: Pipeline) -> dict[str, Any]:
    """The named arguments of a pipeline's call, or of its class's."""
    parameters = inspect.signature(pipeline.__call__).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return {p.name: p.default for p in named if p.name != "self"}


def _pipeline_class(root: Path, name: str) -> Any:
    kind: Any = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise ModelError(
            f"{root} is a {name:.80}, which is not a pipeline of diffusers "
            f"{diffusers.__version__}: upgrade diffusers, or use another model."
        )
    arguments = call_defaults(kind)
    required = {name for name, default in arguments.items() if default is inspect.Parameter.empty}
    if (
        required - {"prompt"}
        or not {"generator", "num_inference_steps", "output_type"} <= arguments.keys()
        or any(
            word in name.split("_") or word == name for word in _OTHER_MEDIA for name in arguments
        )
        or ("image" in arguments and "height" not in arguments)
    ):
        raise not_from_text(root, name)
    if kind._load_connected_pipes and (root / "README.md").exists():
        raise ModelError(
            f"{root} takes some of its parts from another model, which its README.md names: "
            "save the whole pipeline to one folder with save_pretrained, and name that."
        )
    return kind


def _load_model(root: Path, component: Component) -> Any:
    """Each is loaded apart, to choose its own variant and to see that no tensor is left random."""
    folder = component.folder(root)
    weights = find_weights(root, component, files_in(folder))
    for path in weights.paths(folder):
        try:
            with safe_open(path, "pt"):
                pass
        except SafetensorError as error:
            raise ModelError(
                f"{path} is cut off, or is not a safetensors file: download it again "
                "(in a git clone, with `git lfs pull`)."
            ) from error
    if component.library in ("diffusers", "transformers"):
        library = import_module(component.library)
    else:
        library = getattr(import_module("diffusers.pipelines"), component.library)
    kind = getattr(library, component.class_name)
    is_diffusers = issubclass(kind, diffusers.ModelMixin)
    model, report = kind.from_pretrained(
        folder,
        variant=weights.variant,
        use_safetensors=True,
        local_files_only=True,
        output_loading_info=True,
        **{"torch_dtype" if is_diffusers else "dtype": torch.float32},
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"The weights in {folder} have no tensor {missing[0]}: download the model again."
        )
    return model


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the libraries raise every type
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(
            f"diffusers cannot load {folder} ({cause:.300}): download it again, or use another "
            "model."
        ) from error
