"""The Hugging Face Hub and its cache."""

import contextlib
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stretto.config import format_bytes
from stretto.loading.hub_failures import BUSY, DROPPED, SERVER_FAULTS, ask_hub


@dataclass(frozen=True)
class Listing:
    sizes: dict[str, int]  # of each file in bytes, or 0 where a mirror gives none
    gguf_architecture: str | None


# The cache is read directly, because importing the hub's client takes a quarter of a second.


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cache_folder(model: str) -> Path:
    return cache_root() / f"models--{model.replace('/', '--')}"


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    return snapshot_in(cache_folder(model), revision or "main")


def cached_snapshots(model: str, revision: str | None) -> list[Path]:
    """Downloading one file moves the branch, so another may have stayed with an older commit."""
    snapshots = [snapshot] if (snapshot := cached_snapshot(model, revision)) else []
    if revision is None:
        snapshots += sorted(cache_folder(model).glob("snapshots/*"))
    return snapshots


def files_in(snapshot: Path) -> list[str]:
    """By their names on the hub. A link whose blob has been deleted is not a file."""
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def snapshot_in(repo: Path, revision: str) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        ref = repo / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        if commit.isalnum() and (repo / "snapshots" / commit).is_dir():
            return repo / "snapshots" / commit
    return None


def is_known_absent(snapshot: Path, name: str) -> bool:
    return _absence_mark(snapshot, name).exists()


def mark_absent(snapshot: Path, name: str) -> None:
    with contextlib.suppress(OSError):  # a shared cache may be read-only
        _absence_mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
        _absence_mark(snapshot, name).touch()


def _absence_mark(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def list_files(model: str, revision: str | None) -> Listing:
    from huggingface_hub import constants, model_info

    timeout_s = constants.HF_HUB_ETAG_TIMEOUT
    call = partial(model_info, model, revision=revision, files_metadata=True, timeout=timeout_s)
    info = ask_hub(call, model, revision, passing=(*SERVER_FAULTS, *BUSY, *DROPPED))
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    return Listing(sizes, (info.gguf or {}).get("architecture"))


def fetch(model: str, name: str, revision: str | None) -> Path:
    """Returns the snapshot. That is named for its commit, which holds even if a branch moves."""
    from huggingface_hub import hf_hub_download

    def call() -> Path:
        return Path(hf_hub_download(model, name, revision=revision))

    # The client retries all else itself, but gives up at a server's first fault on a file's body.
    return ask_hub(call, model, revision, passing=SERVER_FAULTS).parents[name.count("/")]


def fetch_weights(model: str, names: list[str], revision: str | None, listing: Listing) -> Path:
    """Like `fetch`, for one or more large files."""
    for number, name in enumerate(names, 1):
        # The client draws its bar only on a terminal, and a log should say why it is waiting.
        size = f"{format_bytes(listing.sizes[name])}, " if listing.sizes[name] else ""
        print(f"Downloading {model}: {name} ({size}{number} of {len(names)})", file=sys.stderr)
        snapshot = fetch(model, name, revision)
        revision = snapshot.name
    return snapshot
