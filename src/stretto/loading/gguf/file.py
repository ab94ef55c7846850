"""One GGUF model's metadata and tensors, gathered from all of its parts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stretto.errors import ModelError
from stretto.loading.gguf.header import Header, Metadata, TensorInfo, read_header
from stretto.loading.gguf.names import part_names

_NOT_MODELS = {
    "adapter": "a LoRA adapter: name its base model, and give --lora the adapter's PEFT folder",
    "mmproj": "a projector for images or sound: name the language model that it came with, and "
    "give this file with --mmproj",
    "imatrix": "an importance matrix: name a model",
}


@dataclass(frozen=True)
class GGUFFile:
    path: Path  # of the first part, which holds the metadata
    metadata: Metadata
    tensors: dict[str, TensorInfo]

    def tensor(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ModelError(f"{self.path} has no tensor {name}. Download or convert it again.")
        return self.tensors[name]

    def value(self, key: str) -> Any:
        """As JSON would hold it. No setting is a longer list than one item for each layer."""
        value = self.metadata.get(key)
        if isinstance(value, np.ndarray):
            return value[: len(self.tensors) + 1].tolist()
        return value


def open_file(path: Path, wanted: Literal["model", "mmproj"] = "model") -> GGUFFile:
    """`path` may be any of the parts."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) > 1 and (missing := next((p for p in paths if not p.exists()), None)):
        raise ModelError(f"The part {missing} is missing: put all {len(paths)} in one folder.")
    headers = {part: read_header(part) for part in paths}
    _check_parts(headers)
    tensors: dict[str, TensorInfo] = {}
    for header in headers.values():
        for tensor in header.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelError(
                    f"{tensor.path} repeats the tensor {tensor.name!r:.80}. Download it again."
                )
    file = GGUFFile(paths[0], headers[paths[0]].metadata, tensors)
    _refuse_other_kinds(file, wanted)
    return file


def _check_parts(headers: dict[Path, Header]) -> None:
    (first, header), *others = headers.items()
    count = header.metadata.get("split.count")
    if not others:
        if type(count) is int and count > 1:
            raise ModelError(
                f"{first} is one of {count} parts, but its name does not say so: give each part "
                f"its name back, such as model-00001-of-{count:05}.gguf."
            )
        return
    tensors = sum(len(header.tensors) for header in headers.values())
    for number, (path, header) in enumerate(headers.items()):
        expected = {"split.no": number, "split.count": len(headers), "split.tensors.count": tensors}
        for key, value in expected.items():
            is_optional = number > 0 and key != "split.no"
            found = header.metadata.get(key, value if is_optional else None)
            if type(found) is not int or found != value:
                raise ModelError(
                    f"The parts of {first} are not of one set: {path.name} has {key} "
                    f"{found!r:.40}, where {value} would fit. Download them again."
                )


def _refuse_other_kinds(file: GGUFFile, wanted: str) -> None:
    is_projector = str(file.metadata.get("general.architecture")) == "clip"
    kind = "mmproj" if is_projector else str(file.metadata.get("general.type"))
    if wanted == "mmproj" and kind != wanted:
        raise ModelError(
            f"{file.path} is not a projector: give --mmproj the file that has mmproj in its name."
        )
    if wanted == "model" and kind in _NOT_MODELS:
        raise ModelError(f"{file.path} is {_NOT_MODELS[kind]}.")
