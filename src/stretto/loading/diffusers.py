"""Finds, checks and downloads the files of a diffusers pipeline, without importing diffusers."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from stretto.errors import ModelError
from stretto.loading import hub_client
from stretto.loading.adapter import ADAPTER_FILES
from stretto.loading.folder import read_json, read_optional_json
from stretto.loading.shards import read_weight_map

MODEL_INDEX = "model_index.json"

_DIFFUSERS_ADAPTER = "pytorch_lora_weights.safetensors"
_STEMS = ("diffusion_pytorch_model", "model")  # diffusers' name for weights, and transformers'
_VARIANTS = (None, "fp32", "fp16", "bf16")  # the best first
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")
# By a word in a component's class, the sets of files of which it needs one. Any other has weights.
_WEIGHTLESS = {
    "Scheduler": [["scheduler_config.json"]],
    "Tokenizer": [
        ["vocab.json", "merges.txt"],
        ["tokenizer.json"],
        ["spiece.model"],
        ["tokenizer.model"],
        ["sentencepiece.bpe.model"],
        ["vocab.txt"],
    ],
    "Processor": [["preprocessor_config.json"], ["processor_config.json"]],
    "FeatureExtractor": [["preprocessor_config.json"]],
    "Guidance": [["guider_config.json"]],
}
# Known by name, these are refused before their download. A signature gives the others away later.
_NOT_FROM_TEXT = re.compile(
    "Img2Img|Inpaint|Control|Adapter|Pix2Pix|Upscale|SuperResolution|Variation|Edit(?!ing)|Fill|"
    "Refiner|Prior|Video|Audio|Music|ShapE"
)


@dataclass(frozen=True)
class Component:
    name: str
    library: str  # diffusers, transformers, or one of diffusers' own pipeline modules
    class_name: str

    @property
    def has_weights(self) -> bool:
        return not any(word in self.class_name for word in _WEIGHTLESS)

    def settings(self) -> list[list[str]]:
        """It needs all the files of any one of these."""
        kinds = (files for word, files in _WEIGHTLESS.items() if word in self.class_name)
        return next(kinds, [["config.json"]])

    def folder(self, root: Path) -> Path:
        """The oldest pipelines keep every file at the top."""
        return root / self.name if (root / self.name).is_dir() else root


@dataclass(frozen=True)
class Weights:
    variant: str | None
    file: str  # the weights themselves, or the index of their shards

    def paths(self, folder: Path) -> list[Path]:
        if self.file.endswith(".safetensors"):
            return [folder / self.file]
        return [folder / name for name in sorted(set(read_weight_map(folder / self.file).values()))]


@dataclass(frozen=True)
class AdapterFile:
    weights: Path
    config: Path | None = None  # PEFT's
    component: str | None = None  # if its folder is named for one


def find_adapter_files(path: Path) -> list[AdapterFile]:
    """Of an image model's LoRA: a file, a folder with one, or PEFT's folder for each component."""
    config, weights = ADAPTER_FILES
    try:
        if path.is_file() and path.suffix == ".safetensors":
            if path.name != weights:
                return [AdapterFile(path)]
            path = path.parent  # its alpha is in the config beside it
        inner = (folder for folder in sorted(path.glob("*/")) if _component_named(folder))
        folders = [path] if (path / weights).is_file() else inner
        if parts := [folder for folder in folders if (folder / weights).is_file()]:
            return [
                AdapterFile(part / weights, part / config, _component_named(part)) for part in parts
            ]
        files = list(path.glob(_DIFFUSERS_ADAPTER)) or list(path.glob("*.safetensors"))
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}): check the path.") from error
    if len(files) != 1:
        raise ModelError(
            f"The adapter {path} is neither a .safetensors file nor a folder with just one: name "
            "the local file that holds its weights. Pickled ones are never read."
        )
    return [AdapterFile(files[0])]


def _component_named(folder: Path) -> str | None:
    is_one = re.fullmatch(r"unet|transformer|text_encoder(_\d)?", folder.name)
    return folder.name if is_one else None


def is_diffusion(path: Path) -> bool:
    return (path / MODEL_INDEX).is_file()


def not_from_text(model: object, class_name: str) -> ModelError:
    return ModelError(
        f"{model} is a {class_name}, which does not make an image from a prompt or from noise "
        "alone: name a text-to-image or unconditional pipeline."
    )


def read_index(model: object, root: Path) -> tuple[str, list[Component]]:
    """The pipeline's class and its components. Code from anywhere else is refused."""
    index = read_json(root / MODEL_INDEX)
    class_name = index.get("_class_name")
    if isinstance(class_name, list):
        raise _foreign_code(model, f"its own {class_name!r:.80}")
    if not isinstance(class_name, str):
        raise ModelError(f"{root / MODEL_INDEX} has no _class_name: download the model again.")
    if _NOT_FROM_TEXT.search(class_name):
        raise not_from_text(model, class_name)
    components = []
    for name, entry in index.items():
        if name.startswith("_") or not isinstance(entry, list) or entry[:1] == [None]:
            continue
        if len(entry) != 2 or not all(isinstance(word, str) for word in entry):
            continue  # a setting
        component = Component(name, *entry)
        if not (name.isidentifier() and _is_trusted(component, root)):
            raise _foreign_code(model, f"{'.'.join(entry):.80} for its {name:.40}")
        components.append(component)
    return class_name, components


def find_weights(model: object, component: Component, names: Collection[str]) -> Weights:
    """`names` are the files in the component's folder."""
    for variant in _VARIANTS:
        dotted = f".{variant}" if variant else ""
        for stem in _STEMS:
            for file in (f"{stem}.safetensors.index{dotted}.json", f"{stem}{dotted}.safetensors"):
                if file in names:
                    return Weights(variant, file)
    raise ModelError(
        f"{model} has no safetensors weights for its {component.name}, and pickled ones are never "
        "read: download it again, or use a copy whose weights are safetensors."
    )


def files_in(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise ModelError(f"{folder} cannot be read ({error.strerror}): check the path.") from error


def require_whole(model: object, root: Path) -> None:
    for component in read_index(model, root)[1]:
        folder = component.folder(root)
        names = files_in(folder)
        _require_settings(model, component, names)
        if component.has_weights:
            for path in find_weights(model, component, names).paths(folder):
                if not path.is_file():
                    raise ModelError(f"{path} is missing: download or copy the model again.")


def download(model: str, revision: str | None, listing: hub_client.Listing) -> Path:
    """The weights come last, so a snapshot that has them all has the small files too."""
    root = hub_client.fetch(model, MODEL_INDEX, revision)
    large: list[str] = []
    for component in read_index(model, root)[1]:
        prefix = f"{component.name}/"
        if not any(name.startswith(prefix) for name in listing.sizes):
            prefix = ""
        inside = (name.removeprefix(prefix) for name in listing.sizes if name.startswith(prefix))
        names = {name for name in inside if "/" not in name}
        _require_settings(model, component, names)
        small = {name for name in names if name.endswith(_SMALL_SUFFIXES) and ".index." not in name}
        weights = find_weights(model, component, names) if component.has_weights else None
        if weights and weights.file.endswith(".json"):
            small.add(weights.file)
        for name in sorted(small):
            hub_client.fetch(model, prefix + name, root.name)
        for path in weights.paths(root / prefix) if weights else []:
            if path.name not in names:
                raise ModelError(
                    f"{model} lacks {prefix}{path.name}, which its index names: use another "
                    "--revision or copy."
                )
            if not path.is_file():
                large.append(prefix + path.name)
    return hub_client.fetch_weights(model, large, root.name, listing) if large else root


def _require_settings(model: object, component: Component, names: Collection[str]) -> None:
    choices = component.settings()
    if not any(all(name in names for name in files) for files in choices):
        missing = next(name for name in choices[0] if name not in names)
        raise ModelError(
            f"{model} has no {missing} for its {component.name}: download or copy the model again."
        )


def _is_trusted(component: Component, root: Path) -> bool:
    library, folder = component.library, component.folder(root)
    if not library.isidentifier() or (folder / f"{library}.py").exists():
        return False  # diffusers would prefer that file to the library of the same name
    configs = folder.glob("*config.json") if component.class_name.startswith("Auto") else ()
    if any("auto_map" in read_optional_json(path) for path in configs):
        return False
    if library in ("diffusers", "transformers"):
        return True
    spec = find_spec("diffusers")
    homes = [Path(path) / "pipelines" for path in (spec and spec.submodule_search_locations) or []]
    return any((home / part / library).is_dir() for home in homes for part in ("", "deprecated"))


def _foreign_code(model: object, what: str) -> ModelError:
    return ModelError(
        f"{model} needs {what}, but only the code of diffusers and transformers is ever run: "
        "use a pipeline that they implement."
    )
