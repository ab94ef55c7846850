"""What the `model` of a request stands for: the model itself, or the model with an adapter."""

from dataclasses import dataclass
from pathlib import Path

from stretto.engine.request import AdapterSource
from stretto.errors import RequestError
from stretto.front.adapters import AdapterChecker
from stretto.loading.adapter import ADAPTER_FILES


@dataclass(frozen=True)
class ServedModel:
    name: str
    adapter: Path | None = None
    lora_dir: Path | None = None  # set if a client chose the adapter, which must stay inside it

    def source(self, adapters: AdapterChecker, field: str = "model") -> AdapterSource | None:
        """Reads files, so it must not run on the event loop."""
        if self.adapter is None:
            return None
        # Checked for every request, since a link may be put in after the adapter was loaded.
        folder = self.adapter if self.lora_dir is None else _inside(self.lora_dir, self.adapter)
        if folder is None:
            raise RequestError(
                f"The adapter {self.name!r:.200} at {str(self.adapter)!r:.200} is not inside "
                "--lora-dir. Put its folder and files there, with no link that leads out.",
                field,
            )
        return adapters.check(folder, field)


def _inside(root: Path, path: Path) -> Path | None:
    """Where `path` leads from `root`, unless it or one of an adapter's files leads out."""
    try:
        root = root.resolve()
        folder = (root / path).resolve()
        places = [folder, *((folder / name).resolve() for name in ADAPTER_FILES)]
    except (OSError, ValueError, RuntimeError):  # a NUL in the path, or links that form a loop
        return None
    return folder if all(place.is_relative_to(root) for place in places) else None
