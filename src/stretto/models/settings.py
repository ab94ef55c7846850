"""Typed reading of a model's `config.json`, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any

from stretto.errors import ModelError


class Settings:
    """A key that is null counts as absent. One that is absent and has no default is refused."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if type(value) is not int or value < 1:
            raise self._refuse(key, "a whole number above zero")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_amount(value):
            raise self._refuse(key, "a number that is not negative")
        return float(value)

    def number_above(self, bound: float, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not (_is_amount(value) and value > bound):
            raise self._refuse(key, f"a number above {bound}")
        return float(value)

    def numbers(self, key: str, length: int) -> list[float]:
        values = self._get(key, None)
        fits = isinstance(values, list) and len(values) == length
        if not (fits and all(_is_amount(value) and value > 0 for value in values)):
            raise self._refuse(key, f"a list of {length} numbers above 0")
        return list(values)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._refuse(key, "true or false")
        return value

    def text(self, key: str, default: str) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._refuse(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        values = self._get(key, [])
        if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
            raise self._refuse(key, "a list of strings")
        return values

    def with_section(self, key: str, keeping: str = "") -> "Settings":
        """These settings, with those of a nested object laid over all but `keeping`."""
        section = self._get(key, {})
        if not isinstance(section, dict):
            raise self._refuse(key, "an object")
        kept = {keeping: self._values[keeping]} if keeping in self._values else {}
        return Settings(self._values | Settings(section)._values | kept)

    def _get(self, key: str, default: object) -> Any:
        if key not in self._values and default is None:
            raise ModelError(f"The model's config.json has no {key}. Download the model again.")
        return self._values.get(key, default)

    def _refuse(self, key: str, kind: str) -> ModelError:
        value = self._values.get(key)
        return ModelError(f"In the model's config.json, {key} must be {kind}, not {value!r:.80}.")


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
