"""Finds a Piper voice: an ONNX file, with its settings in a JSON file beside it."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from stretto.errors import ModelError
from stretto.loading import hub_client
from stretto.loading.folder import read_json

_CATALOGUE = "rhasspy/piper-voices"
_EXAMPLE = f"{_CATALOGUE}:en_US-ljspeech-medium"
_SUFFIX = ".onnx"
_NAME = re.compile(r"[a-z]{2,3}_[A-Z]{2}-[\w.+-]+-\w+")


def is_voice(model: str) -> bool:
    """Goes by the name alone, so that a misspelt voice is refused as a voice."""
    repo, _, name = model.rpartition(":")
    return (
        model.lower().endswith((_SUFFIX, f"{_SUFFIX}.json"))
        or _CATALOGUE in (model, repo)
        or bool(repo and _NAME.fullmatch(name))
    )


def resolve_voice(model: str, revision: str | None = None) -> Path:
    """Returns the ONNX file. A voice that is in the hub's cache is used without the network."""
    repo, _, name = model.rpartition(":")
    if model.lower().endswith(f"{_SUFFIX}.json"):
        raise ModelError(f"{model} holds a voice's settings: name the {_SUFFIX} file beside it.")
    if model.lower().endswith(_SUFFIX) and repo != _CATALOGUE:
        path = _find_local(model)
    elif repo and name:
        name = name.removesuffix(_SUFFIX)
        path = _find_cached(repo, name, revision) or _download(repo, name, revision)
    else:
        raise ModelError(f"{model} does not say which voice to use: name one, as in {_EXAMPLE}.")
    read_settings(path)
    return path


def read_settings(voice: Path) -> dict[str, Any]:
    """Reads the JSON beside a voice, and checks the entries that speech cannot do without."""
    path = _settings_path(voice)
    settings = read_json(path)
    for key, kind in (
        ("audio.sample_rate", int),
        ("espeak.voice", str),
        ("num_speakers", int),
        ("num_symbols", int),
        ("phoneme_id_map", dict),
    ):
        value: Any = settings
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if type(value) is not kind or not value or (isinstance(value, int) and value < 0):
            raise ModelError(
                f"{path} has no valid {key}, so it does not describe a Piper voice: use the file "
                "that came with the voice."
            )
    return settings


def _settings_path(voice: Path) -> Path:
    return voice.with_name(f"{voice.name}.json")


def _find_local(model: str) -> Path:
    try:
        path = Path(model).expanduser()
        path.open("rb").close()
    except FileNotFoundError:
        raise ModelError(
            f"The file {model!r} does not exist: name a Piper voice's {_SUFFIX} file, or a voice "
            f"on the hub, such as {_EXAMPLE}."
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"{model!r} cannot be opened ({error}): check the path.") from error
    return path


def _by_name(files: Iterable[str]) -> dict[str, str]:
    """The files that are voices: those with settings beside them."""
    known = set(files)
    return {
        PurePosixPath(file).stem: file
        for file in sorted(known)
        if file.endswith(_SUFFIX) and f"{file}.json" in known
    }


def _find_cached(repo: str, name: str, revision: str | None) -> Path | None:
    for snapshot in hub_client.cached_snapshots(repo, revision):
        if file := _by_name(hub_client.files_in(snapshot)).get(name):
            return snapshot / file
    return None


def _download(repo: str, name: str, revision: str | None) -> Path:
    listing = hub_client.list_files(repo, revision)
    voices = _by_name(listing.sizes)
    if not voices:
        raise ModelError(f"{repo} has no Piper voices: name one such as {_EXAMPLE}.")
    if name not in voices:
        near = difflib.get_close_matches(name, voices, n=5, cutoff=0)
        raise ModelError(f"{repo} has no voice {name!r}: the nearest are {', '.join(near)}.")
    snapshot = hub_client.fetch(repo, f"{voices[name]}.json", revision)
    read_settings(snapshot / voices[name])
    return hub_client.fetch_weights(repo, [voices[name]], snapshot.name, listing) / voices[name]
