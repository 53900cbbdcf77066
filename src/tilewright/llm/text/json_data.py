"""Copies a caller's messages, tools or schema into plain JSON data, within limits."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class JsonCopier:
    """The limits hold for all of its copies together. `strings` collects every string, keys included."""

    def __init__(self, what: str, most_values: int, deepest: int) -> None:
        self._what, self._most_values, self._deepest = what, most_values, deepest
        self._values = 0
        self.strings: list[str] = []

    def copy(self, value: Any, depth: int = 0) -> Any:
        """A value that JSON has no form for, such as a date, becomes text."""
        self._values += 1
        if self._values > self._most_values:
            raise ValueError(f"{self._what} has over {self._most_values:,} values")
        if depth > self._deepest:
            raise ValueError(f"{self._what} is nested over {self._deepest} levels deep")
        if isinstance(value, str):
            self.strings.append(value)
            return value
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {self._key(key): self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return [self.copy(item, depth + 1) for item in value]
        return self.copy(_unwrapped(value), depth)

    def _key(self, key: object) -> str:
        self.strings.append(key if isinstance(key, str) else str(key))
        return self.strings[-1]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, type):
        return str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # Such as the messages that OpenAI's client returns.
    return value.model_dump() if hasattr(value, "model_dump") else str(value)
