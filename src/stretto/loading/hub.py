"""Turns a model's name into a path, downloading from the Hugging Face Hub what is missing."""

import contextlib
import logging
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from stretto.errors import ModelError
from stretto.extras import require_extra
from stretto.loading import diffusers, hub_client
from stretto.loading.folder import read_optional_json
from stretto.loading.gguf import hub as gguf_hub
from stretto.loading.gguf.names import DEFAULT_TAGS, choose_model, find_models, is_gguf
from stretto.loading.modules import MODULE_LIST, list_modules
from stretto.loading.reading import LIBRARY_SETTINGS, TRANSFORMER_SETTINGS
from stretto.loading.shards import INDEX, WEIGHTS, starting_files, weight_files

logger = logging.getLogger("stretto")

_CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_SMALL_FILES = (
    _CONFIG,
    _TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    TRANSFORMER_SETTINGS,
    LIBRARY_SETTINGS,
    MODULE_LIST,
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

Check = Callable[[Path], None]
_Admit = Callable[[str], None]  # is given a diffusers pipeline's name, and may raise to refuse it


def resolve_model(model: str, revision: str | None = None, check: Check | None = None) -> Path:
    """Returns a folder of safetensors, or a GGUF file.

    `model` is a path or a hub id, and may end in a colon and a GGUF type. A model that is whole in
    the hub's cache is used as it is, without the network. `check` sees a folder as soon as
    config.json is in it, and may raise to prevent the rest of the download.
    """
    return _resolve(model, revision, check, _refuse_diffusion)


def resolve_any_model(model: str, revision: str | None = None, check: Check | None = None) -> Path:
    """Like `resolve_model`, but may also return a diffusers pipeline, which `check` never sees."""
    return _resolve(model, revision, check, partial(require_extra, "diffusion"))


def _refuse_diffusion(model: str) -> None:
    raise ModelError(
        f"{model} is a diffusers pipeline, which makes images: run it with stretto.Pipeline or "
        "`stretto serve`, or give `stretto run` an --output FILE.png."
    )


def _resolve(model: str, revision: str | None, check: Check | None, admit: _Admit) -> Path:
    check = check or (lambda path: None)
    name, colon, tag = model.rpartition(":")
    if _local_path(model) or not (colon and name and tag):
        name, tag = model, ""
    # Some repositories' names end in .gguf, but a file is never followed by a type.
    is_file = is_gguf(name) and not (tag and "/" in name)
    if local := _local_path(name):
        path = _find_local(name, local, tag, admit)
    elif not _HUB_ID.fullmatch(name) or is_file:
        raise ModelError(
            f"The {'file' if is_gguf(name) else 'folder'} {name!r} does not exist: name a model's "
            "folder, a GGUF file, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    elif tag:
        path = gguf_hub.find_cached(name, revision, [tag]) or gguf_hub.download(
            name, revision, tag, hub_client.list_files(name, revision)
        )
    else:
        path = _find_on_hub(name, revision, check, admit)
    if not diffusers.is_diffusion(path):
        check(path)
    return path


def _local_path(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        if model and path.is_dir():
            next(path.iterdir(), None)  # fails here if it may not be read
            return path
        return path if path.is_file() else None
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{model!r} cannot be opened ({error}): check the path.") from error


def _find_local(model: str, path: Path, tag: str, admit: _Admit) -> Path:
    if path.is_file():
        if tag:
            raise ModelError(f"{model} is a file, and so of one type: leave out ':{tag}'.")
        if not (is_gguf(path.name) or _starts_like_gguf(path)):
            raise ModelError(
                f"{model} is a file, but not GGUF: name the model's folder, such as {path.parent}."
            )
        return path
    if diffusers.is_diffusion(path) and not tag:
        admit(model)
        diffusers.require_whole(model, path)
        return path
    names = {child.name for child in path.iterdir()}
    if tag or (not _has_safetensors(names) and gguf_hub.models_in(path)):
        return path / choose_model(model, gguf_hub.models_in(path), tag, defaults=())
    _require_files(model, names, (_CONFIG,))
    _require_weights(model, path, lambda name: (path / name).exists())
    return path


def _starts_like_gguf(path: Path) -> bool:
    """Some tools name their files by hash."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def _find_on_hub(model: str, revision: str | None, check: Check, admit: _Admit) -> Path:
    cached = hub_client.cached_snapshot(model, revision)
    if cached and diffusers.is_diffusion(cached):
        admit(model)
        return _complete_pipeline(model, revision, cached)
    usable = cached if cached and _can_run(cached) else None
    if usable and not _unaccounted(usable):
        return usable
    is_gguf_only = cached and all(hub_client.is_known_absent(cached, n) for n in (WEIGHTS, INDEX))
    if is_gguf_only and (file := gguf_hub.find_cached(model, revision, DEFAULT_TAGS[:1])):
        return file
    # Weights already here are worth more than a newer commit, which would replace them.
    pinned = cached.name if cached and any(cached.glob("*.safetensors")) else revision
    try:
        listing = hub_client.list_files(model, pinned)
    except ModelError:
        if is_gguf_only:
            files = (gguf_hub.find_cached(model, revision, tags) for tags in (DEFAULT_TAGS, None))
            usable = next(filter(None, files), None)
        if usable is None:
            raise
        if usable.is_dir():
            logger.warning(
                "%s is used as cached, without the hub. If it has any of %s, it is running "
                "without them: start it once with a connection.",
                model,
                ", ".join(_unaccounted(usable)),
            )
        return usable
    if diffusers.MODEL_INDEX in listing.sizes:
        admit(model)
        return diffusers.download(model, pinned, listing)
    if _has_safetensors(listing.sizes) or not find_models(listing.sizes):
        return _download(model, pinned, listing, check)
    file = gguf_hub.download(model, revision, None, listing)
    if snapshot := hub_client.cached_snapshot(model, revision):
        for name in (WEIGHTS, INDEX):
            hub_client.mark_absent(snapshot, name)
    return file


def _complete_pipeline(model: str, revision: str | None, cached: Path) -> Path:
    diffusers.read_index(model, cached)  # no download would lift its refusals
    with contextlib.suppress(ModelError):
        diffusers.require_whole(model, cached)
        return cached
    pinned = cached.name if any(cached.rglob("*.safetensors")) else revision
    return diffusers.download(model, pinned, hub_client.list_files(model, pinned))


def _has_safetensors(names: Collection[str]) -> bool:
    return WEIGHTS in names or INDEX in names


def _require_files(model: str, names: Collection[str], required: tuple[str, ...]) -> None:
    if _CONFIG not in names and "adapter_config.json" in names:
        raise ModelError(f"{model} is an adapter: name its base model, and give it with --lora.")
    for name in required:
        if name not in names:
            raise ModelError(
                f"{model} has no {name}: name a model as transformers' save_pretrained writes it."
            )


def _require_weights(model: str, folder: Path, has: Callable[[str], bool]) -> None:
    """`folder` holds its config.json."""
    names = list(filter(None, starting_files(folder)))
    if not any(map(has, names)):
        raise ModelError(
            f"{model} has no {' or '.join(names)}: use a copy whose weights are safetensors "
            "or GGUF."
        )


def _can_run(snapshot: Path) -> bool:
    return all((snapshot / n).is_file() for n in (_CONFIG, _TOKENIZER, *weight_files(snapshot)))


def _optional_files(snapshot: Path) -> Iterator[str]:
    """Lazy, so that the modules' list can be fetched before the files that it names are asked."""
    yield from _SMALL_FILES
    if index := starting_files(snapshot)[1]:
        yield index
    for module in list_modules(snapshot):
        yield from module.files()


def _unaccounted(snapshot: Path) -> list[str]:
    """The optional files that are neither here nor known not to be on the hub."""
    listed = None
    with contextlib.suppress(ModelError):  # the client's own record, which only some calls leave
        tree = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
        listed = read_optional_json(tree).get("files")
    return [
        name
        for name in _optional_files(snapshot)
        if not (snapshot / name).exists()
        and not hub_client.is_known_absent(snapshot, name)
        and not (isinstance(listed, dict) and name not in listed)
    ]


def _download(model: str, revision: str | None, listing: hub_client.Listing, check: Check) -> Path:
    _require_files(model, listing.sizes, (_CONFIG, _TOKENIZER))
    folder = hub_client.fetch(model, _CONFIG, revision)
    _require_weights(model, folder, lambda name: name in listing.sizes)
    check(folder)
    for name in _optional_files(folder):
        if name in listing.sizes:
            hub_client.fetch(model, name, folder.name)
        else:
            hub_client.mark_absent(folder, name)

    names = weight_files(folder, listing.sizes)
    missing = [name for name in names if not (folder / name).is_file()]
    if unlisted := [name for name in missing if name not in listing.sizes]:
        raise ModelError(
            f"{model} lacks {unlisted[0]}, which its index names: use another --revision or copy."
        )
    return hub_client.fetch_weights(model, missing, folder.name, listing) if missing else folder
