"""Reads the small text files in a model's folder."""

import codecs
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stretto.errors import ModelError, RequestError
from stretto.params import SamplingParams

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationDefaults:
    """What a model's authors chose for the fields that a request leaves unset."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    end_token_ids: frozenset[int] = frozenset()
    suppressed_ids: tuple[int, ...] = ()  # never generated, whatever a request says


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Takes UTF-8, with or without a byte order mark, or the UTF-16 that Windows shells write."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{path} is missing: download or copy the model again.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}): check the path.") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8.") from error


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}): correct it, or download it again."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    value = read_json_value(path)
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, not {value!r:.40}: download it again.")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    """Like `read_json`, but a file that is not there reads as empty."""
    return read_json(path) if path.exists() else {}


def is_in_folder(name: Any) -> bool:
    """Whether a path that one of the model's files gives stays inside the model's folder."""
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def read_generation_defaults(folder: Path) -> GenerationDefaults:
    """Reads the sampling defaults, the suppressed tokens, and both configs' end tokens.

    As in vLLM, `do_sample` is ignored, and config.json stands in for a missing generation config.
    """
    config_path = folder / "config.json"
    config = read_json(config_path)
    path = folder / "generation_config.json"
    path, generation = (path, read_json(path)) if path.exists() else (config_path, config)

    defaults = checked_defaults(generation, path)
    end_token_ids = _end_token_ids(config, config_path) | _end_token_ids(generation, path)
    return replace(defaults, end_token_ids=end_token_ids)


def checked_defaults(values: dict[str, Any], path: Path) -> GenerationDefaults:
    """The sampling fields and suppressed tokens among `values`, which came from `path`."""
    fields: dict[str, Any] = {name: values.get(name) for name in _SAMPLING_FIELDS}
    if isinstance(fields["top_k"], float) and fields["top_k"].is_integer():
        fields["top_k"] = int(fields["top_k"])
    try:
        checked = SamplingParams(**fields)
    except RequestError as error:
        raise ModelError(f"In {path}, {error} Correct it or remove it.") from error
    fields = {name: getattr(checked, name) for name in _SAMPLING_FIELDS}
    return GenerationDefaults(**fields, suppressed_ids=_suppressed_ids(values, path))


def _suppressed_ids(values: dict[str, Any], path: Path) -> tuple[int, ...]:
    ids = values.get("suppress_tokens")
    if ids is None:
        return ()
    if not isinstance(ids, list) or not all(type(token_id) is int for token_id in ids):
        raise ModelError(
            f"In {path}, suppress_tokens is {ids!r:.80}: make it a list of token ids, or remove it."
        )
    return tuple(sorted(set(ids)))


def _end_token_ids(config: dict[str, Any], path: Path) -> frozenset[int]:
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise ModelError(
            f"In {path}, eos_token_id is {value!r:.80}: make it a token id or a list of them."
        )
    own = frozenset(token_id for token_id in ids if token_id >= 0)  # -1 stands for none
    inner = config.get("text_config")  # where a multimodal model keeps its language model's
    return own | _end_token_ids(inner, path) if isinstance(inner, dict) else own
