"""Reads the tokenizer's fields of a GGUF file, checking each one's type."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stretto.errors import ModelError

_T = TypeVar("_T")
_PREFIX = "tokenizer.ggml."
_KINDS = {str: "a string", bool: "true or false", int: "an integer", float: "a number"}


@dataclass(frozen=True)
class Fields:
    """Names are those after `tokenizer.ggml.`."""

    path: Path
    metadata: Mapping[str, Any]

    def __contains__(self, name: str) -> bool:
        return _PREFIX + name in self.metadata

    def value(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        """Without a default, the field must be there."""
        value = self._get(name, default)
        if type(value) is not kind:
            raise self.error(name, f"is {value!r:.60}, but must be {_KINDS[kind]}")
        return value

    def values(self, name: str, kind: type[_T]) -> list[_T]:
        value = self._get(name)
        items = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(items, list | tuple):
            raise self.error(name, f"is {value!r:.60}, but must be an array")
        allowed = {int, float} if kind is float else {kind}
        if not allowed.issuperset(map(type, items)):
            wrong = next(item for item in items if type(item) not in allowed)
            raise self.error(name, f"holds {wrong!r:.60}, which is not {_KINDS[kind]}")
        return list(items)

    def per_token(self, name: str, default: _T, count: int) -> list[_T]:
        """One value for each of `count` tokens: `default` for all, if the field is absent."""
        if name not in self:
            return [default] * count
        items = self.values(name, type(default))
        if len(items) < count:
            raise self.error(name, f"has {len(items)} entries for {count} tokens")
        return items[:count]

    def error(
        self, name: str, fault: str, advice: str = "download or convert it again"
    ) -> ModelError:
        return ModelError(f"In {self.path}, {_PREFIX}{name} {fault}: {advice}.")

    def _get(self, name: str, default: object = None) -> Any:
        value = self.metadata.get(_PREFIX + name, default)
        if value is None:
            raise self.error(name, "is missing")
        return value
