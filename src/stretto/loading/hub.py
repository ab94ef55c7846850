"""Turns a model's name into a folder, downloading from the Hugging Face Hub what is missing."""

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from stretto.config import format_bytes
from stretto.errors import ModelError
from stretto.loading.folder import read_json, read_optional_json

_CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    _CONFIG,
    _TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    _INDEX,
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_GGUF = re.compile(r".*(\.gguf|:(I?Q\d\w*|B?F16|F32))", re.IGNORECASE)
_LISTING_TIMEOUT_S = 10

Check = Callable[[Path], None]


def resolve_model(model: str, revision: str | None = None, check: Check | None = None) -> Path:
    """Returns the folder of `model`, which is a local folder or a hub id.

    A model that is whole in the hub's cache is used as it is, without the network. `check` sees the
    folder as soon as config.json is in it, and may raise to prevent the rest of the download.
    """
    check = check or (lambda folder: None)
    if folder := _local_folder(model):
        _require_files(model, {path.name for path in folder.iterdir()}, (_CONFIG,))
        check(folder)
        return folder

    cached = _cached_snapshot(model, revision or "main")
    usable = cached if cached and _can_run(cached) else None
    if usable and _is_whole(usable):
        check(usable)
        return usable
    # Weights already here are worth more than a newer commit, which would replace them.
    commit = cached.name if cached and any(cached.glob("*.safetensors")) else None
    try:
        sizes = _list_files(model, commit or revision)
    except ModelError:
        if usable is None:
            raise
        check(usable)
        return usable
    return _download(model, commit or revision, sizes, check)


def _local_folder(model: str) -> Path | None:
    """The folder that `model` names, or `None` if it can only be a hub id."""
    try:
        path = Path(model).expanduser()
        if model and path.is_dir():
            next(path.iterdir(), None)  # fails here if it may not be read
            return path
        is_file = path.is_file()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{model!r} cannot be opened ({error}): check the path.") from error
    if _GGUF.fullmatch(model):
        raise _refuse_gguf(model)
    if is_file:
        raise ModelError(f"{model} is a file: name the model's folder, such as {path.parent}.")
    if not _HUB_ID.fullmatch(model):
        raise ModelError(
            f"The folder {model!r} does not exist: name a model's folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return None


def _require_files(model: str, names: Collection[str], required: tuple[str, ...]) -> None:
    has_weights = _WEIGHTS in names or _INDEX in names
    if not has_weights and any(name.endswith(".gguf") for name in names):
        raise _refuse_gguf(model)
    if _CONFIG not in names and "adapter_config.json" in names:
        raise ModelError(f"{model} is an adapter: name its base model, and give it with --lora.")
    for name in required:
        if name not in names:
            raise ModelError(
                f"{model} has no {name}: name a model as transformers' save_pretrained writes it."
            )
    if not has_weights:
        raise ModelError(
            f"{model} has no {_WEIGHTS} or {_INDEX}: use a copy whose weights are safetensors."
        )


def _refuse_gguf(model: str) -> ModelError:
    return ModelError(
        f"{model} is a GGUF model, which is not supported yet: name its safetensors original, "
        "with --quantize q8 or q4 for a smaller size."
    )


def _weight_files(folder: Path) -> list[str]:
    if not (folder / _INDEX).exists():
        return [_WEIGHTS]
    shards = read_json(folder / _INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(n, str) and n.endswith(".safetensors") for n in names):
        raise ModelError(
            f"The weight_map in {folder / _INDEX} does not name safetensors files: "
            "use another copy of the model."
        )
    return sorted(set(names))


# The cache is read directly, because importing the hub's client takes a quarter of a second.


def _cached_snapshot(model: str, revision: str) -> Path | None:
    from huggingface_hub import constants

    repo = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    with contextlib.suppress(OSError, ValueError):
        ref = repo / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        if commit.isalnum() and (repo / "snapshots" / commit).is_dir():
            return repo / "snapshots" / commit
    return None


def _can_run(snapshot: Path) -> bool:
    return all((snapshot / n).is_file() for n in (_CONFIG, _TOKENIZER, *_weight_files(snapshot)))


def _is_whole(snapshot: Path) -> bool:
    """Whether each optional file is either here or known not to be on the hub."""
    listed = None
    with contextlib.suppress(ModelError):  # the client's own record, which only some calls leave
        tree = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
        listed = read_optional_json(tree).get("files")
    return all(
        (snapshot / name).exists()
        or _absence_mark(snapshot, name).exists()
        or (isinstance(listed, dict) and name not in listed)
        for name in _SMALL_FILES
    )


def _absence_mark(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _list_files(model: str, revision: str | None) -> dict[str, int]:
    """The size in bytes of each of the model's files, or 0 where a mirror gives none."""
    from huggingface_hub import model_info

    with _explained(model, revision):
        info = model_info(model, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_S)
    return {file.rfilename: file.size or 0 for file in info.siblings or []}


def _download(model: str, revision: str | None, sizes: dict[str, int], check: Check) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(name: str, at: str | None) -> Path:
        with _explained(model, revision):
            return Path(hf_hub_download(model, name, revision=at))

    _require_files(model, sizes, (_CONFIG, _TOKENIZER))
    folder = fetch(_CONFIG, revision).parent
    check(folder)
    # The folder is named for its commit, so the rest match the config even if the branch moves.
    for name in _SMALL_FILES:
        if name in sizes:
            fetch(name, folder.name)
        else:
            with contextlib.suppress(OSError):  # a shared cache may be read-only
                _absence_mark(folder, name).parent.mkdir(parents=True, exist_ok=True)
                _absence_mark(folder, name).touch()

    missing = [name for name in _weight_files(folder) if not (folder / name).is_file()]
    if unlisted := [name for name in missing if name not in sizes]:
        raise ModelError(
            f"{model} lacks {unlisted[0]}, which its index names: use another --revision or copy."
        )
    for number, name in enumerate(missing, 1):
        # The client draws its bar only on a terminal, and a log should say why it is waiting.
        size = f"{format_bytes(sizes[name])}, " if sizes[name] else ""
        print(f"Downloading {model}: {name} ({size}{number} of {len(missing)})", file=sys.stderr)
        fetch(name, folder.name)
    return folder


@contextlib.contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Turns whatever the hub's client raises into one sentence."""
    try:
        yield
    except Exception as error:  # its HTTP and Xet libraries raise types of their own
        raise ModelError(_explain(error, model, revision)) from error


def _explain(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    hub = constants.ENDPOINT
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model} is gated: accept its terms at {hub}/{model}, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}: name one of its branches, tags or commits."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"{model} is neither a folder here nor a model that {hub} will serve: check the "
            "spelling, or run `hf auth login` if it is private."
        )
    if constants.HF_HUB_OFFLINE:
        return f"{model} is not fully cached and HF_HUB_OFFLINE is set: unset it to download."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return (
            f"{model} cannot be saved in {constants.HF_HUB_CACHE} ({error.strerror}): "
            "make room there, or set HF_HOME to another folder."
        )
    cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{model} is not fully cached and {hub} cannot be reached ({cause:.120}): "
        "check the connection and try again, or name a local folder."
    )
