"""Reads a configuration file: JSON with comments, and with instant-ngp's "parent"."""

import json
import re
from pathlib import Path
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.fields.files import read_start
from tilewright.fields.schema import KINDS, spelling_of
from tilewright.spec import format_bytes

MAX_BYTES = 1_000_000
_MAX_PARENTS = 16
# Strings are matched too, so that what looks like a comment or a comma inside one stays. An unclosed string or comment
# matches to its end, which keeps the search linear.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[\]}}])")


def read_config(path: Path, _depth: int = 0) -> dict[str, Any]:
    data = read_start(path, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FileFormatError(path, f"this is past the limit of {format_bytes(MAX_BYTES)} for a configuration")
    try:
        # Every name is ASCII, so a byte of some other code page is either in a comment or reported as a wrong name.
        config = parse_config(data.decode(json.detect_encoding(data), errors="replace"))
    except ValueError as error:
        raise FileFormatError(path, str(error)) from None
    if "parent" not in config:
        return config
    parent = config.pop("parent")
    if not isinstance(parent, str):
        raise FileFormatError(path, f'"parent" must be the name of a file, got {parent!r}')
    if _depth == _MAX_PARENTS:
        raise FileFormatError(path, f'its chain of "parent" files is a loop, or longer than {_MAX_PARENTS}')
    return _merged(read_config(path.parent / parent, _depth + 1), config, None)


def parse_config(text: str) -> dict[str, Any]:
    """Takes // and /* */ comments, and the trailing commas that tiny-cuda-nn's documentation has."""
    text = re.sub(r"\r\n?", "\n", text)
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(_blanked, text)
    try:
        config = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"this is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"expected a JSON object, found {type(config).__name__}")
    return config


def _blanked(match: re.Match[str]) -> str:
    """Spaces in its place keep the line and column of a later error true."""
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) != value and values[key] is not value:
            raise ValueError(f"the key {key!r} is given twice, as {values[key]!r} and {value!r}")
    return values


def _merged(parent: dict[str, Any], child: dict[str, Any], kind: str | None) -> dict[str, Any]:
    """A JSON merge patch, except that a child with another otype inherits only the keys that it can use."""
    merged = dict(parent)
    if kind in KINDS and (otype := spelling_of(child.get("otype"), KINDS[kind].otypes)):
        others = set().union(*KINDS[kind].otypes.values()) - KINDS[kind].otypes[otype].keys()
        merged = {key: value for key, value in parent.items() if key not in others}
    for key, value in child.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value, kind or key)
        else:
            merged[key] = value
    return merged
