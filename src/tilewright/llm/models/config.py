"""A checkpoint's settings, each checked as it is read."""

import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import FileFormatError


class Config:
    """A key that is left out takes its default. A null takes the `unset` of the call, where there is one."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self.values = values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config(self.path, {**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return Config(self.path, {**self.values, **values})

    def with_aliases(self, aliases: Mapping[str, str]) -> "Config":
        """Each key of `aliases` that is set gives its value to the key that it stands for."""
        return self.with_values({key: self.values[alias] for alias, key in aliases.items() if self.is_set(alias)})

    def is_set(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, unset: int | None = None) -> int:
        value = self._get(key, unset)
        # Some tools write every number as a float.
        if type(value) not in (int, float) or not 1 <= value < 2**31 or value != int(value):
            raise self._wrong(key, "a positive integer")
        return int(value)

    def optional_count(self, key: str) -> int | None:
        return self.count(key) if self.is_set(key) else None

    def number(self, key: str, unset: float | None = None, *, may_be_zero: bool = False) -> float:
        value = self._get(key, unset)
        if not _is_positive(value) and not (may_be_zero and type(value) in (int, float) and value == 0):
            raise self._wrong(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.is_set(key) else None

    def numbers(self, key: str) -> list[float]:
        value = self.values.get(key)
        if not isinstance(value, list) or not all(map(_is_positive, value)):
            raise self._wrong(key, "a list of positive numbers")
        return [float(item) for item in value]

    def flag(self, key: str, unset: bool = False) -> bool:
        value = self._get(key, unset)
        if value not in (True, False):
            raise self._wrong(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], what: str) -> str:
        value = self.values.get(key)
        if value is None:
            raise self.error(f"{key} is not set, so the {what} is unknown")
        if not isinstance(value, str) or value not in choices:
            raise self.error(f"unknown {what} {reprlib.repr(value)}; Tilewright has {', '.join(sorted(choices))}")
        return value

    def integers(self, key: str) -> list[int]:
        """One integer, a list of them, or none."""
        value = self._get(key, [])
        found = value if isinstance(value, list) else [value]
        if any(type(item) not in (int, float) or item % 1 != 0 for item in found):
            raise self._wrong(key, "an integer or a list of them")
        return [int(item) for item in found]

    def section(self, key: str) -> "Config":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, "an object")
        return Config(self.path, value)

    def error(self, cause: str) -> FileFormatError:
        return FileFormatError(self.path, cause)

    def unsupported(self, key: str, value: object) -> FileFormatError:
        """For a key of config.json that nothing reads."""
        return self.error(
            f"{key!r} is {reprlib.repr(value)}, which Tilewright cannot apply, so it might run a different model; "
            "if the key does not change what the model computes, remove it from this file"
        )

    def _get(self, key: str, unset: object) -> Any:
        return self.values[key] if self.is_set(key) else unset

    def _wrong(self, key: str, expected: str) -> FileFormatError:
        found = f"is {reprlib.repr(self.values[key])}" if self.is_set(key) else "is missing"
        return self.error(f"{key} must be {expected}, and {found}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30
