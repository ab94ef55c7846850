"""Finds one GGUF model among those in a folder, in the hub's cache or on the hub."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from stretto.errors import ModelError
from stretto.loading.gguf.families import find_family
from stretto.loading.gguf.names import (
    DEFAULT_TAGS,
    choose_model,
    find_models,
    find_projectors,
    find_tagged,
    part_names,
)
from stretto.loading.hub_client import (
    Listing,
    cached_snapshots,
    fetch_weights,
    files_in,
    list_files,
)

_IN_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(.+)", re.ASCII)


def models_in(folder: Path) -> list[str]:
    """Publishers put split models one folder down."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return find_models(path.relative_to(folder).as_posix() for path in paths)


def find_cached(model: str, revision: str | None, tags: Sequence[str] | None) -> Path | None:
    """The first of `tags` that is here whole. With no tags, any one model will do."""
    for snapshot in cached_snapshots(model, revision):
        models = find_models(files_in(snapshot))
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


def resolve_projector(name: str) -> Path:
    """`name` is a file, or a hub id with a colon and then a file's name or its type."""
    with contextlib.suppress(OSError, RuntimeError):
        if (path := Path(name).expanduser()).is_file():
            return path
    if not (match := _IN_REPOSITORY.fullmatch(name)):
        raise ModelError(
            f"The projector {name!r} is not a file that can be opened: give --mmproj a GGUF file, "
            "or one on the hub as owner/repo:FILE or owner/repo:TYPE."
        )
    repository, tag = match.groups()
    for snapshot in cached_snapshots(repository, None):
        if len(found := find_tagged(find_projectors(files_in(snapshot)), tag)) == 1:
            return snapshot / found[0]
    listing = list_files(repository, None)
    projectors = find_projectors(listing.sizes)
    if len(found := find_tagged(projectors, tag)) != 1:
        raise ModelError(
            f"{repository} has {'several projectors' if found else 'no projector'} {tag!r}: after "
            f"the colon, name one of its own ({', '.join(found or projectors) or 'it has none'})."
        )
    return fetch_weights(repository, found, None, listing) / found[0]
