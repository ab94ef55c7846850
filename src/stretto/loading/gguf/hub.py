"""Finds one GGUF model among those in a folder, in the hub's cache or on the hub."""

from collections.abc import Sequence
from pathlib import Path

from stretto.errors import ModelError
from stretto.loading.gguf.families import find_family
from stretto.loading.gguf.names import (
    DEFAULT_TAGS,
    choose_model,
    find_models,
    find_tagged,
    part_names,
)
from stretto.loading.hub_client import Listing, cache_folder, cached_snapshot, fetch_weights


def models_in(folder: Path) -> list[str]:
    """Publishers put split models one folder down."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return find_models(path.relative_to(folder).as_posix() for path in paths)


def find_cached(model: str, revision: str | None, tags: Sequence[str] | None) -> Path | None:
    """The first of `tags` that is here whole. With no tags, any one model will do.

    Downloading one type moves the branch, so another may have stayed with an older commit.
    """
    snapshots = [snapshot] if (snapshot := cached_snapshot(model, revision)) else []
    if revision is None:
        snapshots += sorted((cache_folder(model) / "snapshots").glob("*"))
    for snapshot in snapshots:
        models = models_in(snapshot)
        for found in [find_tagged(models, tag) for tag in tags] if tags else [models]:
            if len(found) == 1 and all((snapshot / n).is_file() for n in part_names(found[0])):
                return snapshot / found[0]
    return None


def download(model: str, revision: str | None, tag: str | None, listing: Listing) -> Path:
    first = choose_model(model, find_models(listing.sizes), tag, DEFAULT_TAGS)
    # The hub describes one of the files, which may be a projector's.
    if listing.gguf_architecture not in (None, "clip"):
        find_family(model, listing.gguf_architecture)
    parts = part_names(first)
    if unlisted := [name for name in parts if name not in listing.sizes]:
        raise ModelError(f"{model} lacks the part {unlisted[0]}: use another --revision or type.")
    return fetch_weights(model, parts, revision, listing) / first
