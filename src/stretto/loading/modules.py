"""Reads modules.json, in which sentence-transformers lists what follows a model's layers."""

from dataclasses import dataclass
from pathlib import Path

from stretto.errors import ModelError
from stretto.loading.folder import is_in_folder, read_json_value
from stretto.loading.shards import WEIGHTS

MODULE_LIST = "modules.json"
LOGIT_SCORE = "LogitScore"  # the module that scores a pair by a decoder's logits
_LIBRARY = "sentence_transformers."


@dataclass(frozen=True)
class Module:
    kind: str  # the class's name, with its package unless that is sentence-transformers
    path: str  # of its folder within the model's; empty for the model's own

    def files(self) -> list[str]:
        """Those that Stretto reads from its folder, if they exist."""
        names = ["config.json", *([WEIGHTS] if self.kind in ("Dense", "LayerNorm") else [])]
        return [f"{self.path}/{name}" for name in names if self.path]


def list_modules(folder: Path) -> list[Module]:
    """In the order in which they run. Empty for a model without the file."""
    path = folder / MODULE_LIST
    entries = read_json_value(path) if path.exists() else []
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise ModelError(
            f"{path} must list modules, each with a type and a path inside the model's folder: "
            "download it again."
        )
    return [Module(_kind(entry["type"]), entry["path"].rstrip("/")) for entry in entries]


def _is_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("type"), str)
        and is_in_folder(entry.get("path"))
    )


def _kind(type_name: str) -> str:
    """The library has moved its classes between packages, and kept their names."""
    return type_name.rpartition(".")[2] if type_name.startswith(_LIBRARY) else type_name
