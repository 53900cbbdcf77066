"""Reads a checkpoint's small files, as editors and other tools really save them."""

import json
from pathlib import Path
from typing import Any

from tilewright.errors import FileFormatError
from tilewright.reading import require_content
from tilewright.spec import format_bytes

MAX_TEXT_BYTES = 200_000_000


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. Line ends become "\\n"."""
    if (size := require_content(path)) > MAX_TEXT_BYTES:
        raise FileFormatError(path, f"{format_bytes(size)} is past the limit of {format_bytes(MAX_TEXT_BYTES)}")
    return decode_text(path, path.read_bytes())


def decode_text(path: str | Path, data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise FileFormatError(path, f"byte {error.start} is not valid {encoding.upper()} text") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, read_text(path))


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if is_present(path) else {}


def parse_json(path: str | Path, text: str | bytes) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(path, f"this is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise FileFormatError(path, f"expected a JSON object, found {type(values).__name__}")
    return values


def is_present(path: Path) -> bool:
    """A broken link counts, so that it is reported and not taken for an option that was left out."""
    return path.exists() or path.is_symlink()
