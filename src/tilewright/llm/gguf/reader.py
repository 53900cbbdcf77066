"""Reads the values of a GGUF header. No length or count is believed until the file is known to have room for it."""

import itertools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.spec import format_bytes

# These bound the time and the memory that any file can take. A vocabulary of 262,144 tokens uses a quarter or less.
MAX_HEADER_BYTES = 64_000_000
MAX_ITEMS = 1 << 21  # in one array, and in all the arrays of strings together
MAX_STRING_BYTES = 4_000_000

_READ_AHEAD = 1 << 20
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    kind: struct.Struct(f"<{letter}")
    for kind, letter in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}
_UINT32, _UINT64 = _NUMBERS[4], _NUMBERS[10]


class Reader:
    """A position in the header. `subject` names what is there, for errors."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.at, self.subject = 0, "the header"
        self._data = bytearray()
        self._strings_passed = 0

    def error(self, cause: str) -> FileFormatError:
        return FileFormatError(self.path, cause)

    def take(self, count: int) -> bytearray:
        return self._data[self._pass(count) : self.at]

    def uint32(self) -> int:
        return int(self._number(_UINT32))

    def uint64(self) -> int:
        return int(self._number(_UINT64))

    def count(self, what: str, least_bytes_each: int, limit: int) -> int:
        count, left = self.uint64(), self.size - self.at
        if count * least_bytes_each > left:
            raise self.error(
                f"the file is cut short, or a length or count is false: {self.subject} claims {count:,} {what}, "
                f"and only {left:,} bytes follow"
            )
        if count > limit:
            raise self.error(f"{self.subject} has a length or count of {count:,} {what}, past the limit of {limit:,}")
        return count

    def string(self, limit: int = MAX_STRING_BYTES) -> str:
        try:
            return self.take(self.count("bytes", 1, limit)).decode()
        except UnicodeDecodeError:
            raise self.error(f"{self.subject} is not valid UTF-8 text, or a length before it is false") from None

    def value(self) -> Any:
        kind, count = self._kind_and_count()
        if kind == _STRING:
            return self.string() if count is None else self._strings(count)
        if count is None:
            return self._number(_NUMBERS[kind])
        return np.frombuffer(self.take(count * _NUMBERS[kind].size), _NUMBERS[kind].format).tolist()

    def skip_value(self) -> int:
        """Checks its lengths and builds nothing. Returns the number of items."""
        kind, count = self._kind_and_count()
        count = 1 if count is None else count
        if kind == _STRING:
            self._skip_strings(count)
        else:
            self._pass(count * _NUMBERS[kind].size)
        return count

    def _kind_and_count(self) -> tuple[int, int | None]:
        kind = self.uint32()
        if is_array := kind == _ARRAY:
            kind = self.uint32()
        if kind != _STRING and kind not in _NUMBERS:
            raise self.error(f"{self.subject} has the unknown value type {kind}, or a length before it is false")
        least_bytes = _NUMBERS.get(kind, _UINT64).size
        return kind, self.count("items", least_bytes, MAX_ITEMS) if is_array else None

    def _strings(self, count: int) -> list[str]:
        """`skip_value` has been over their lengths."""
        data, unpack, at, strings = self._data, _UINT64.unpack_from, self.at, []
        try:
            for _ in range(count):
                start = at + 8
                at = start + unpack(data, at)[0]
                if at - start > MAX_STRING_BYTES:
                    raise self.error(f"an item of {self.subject} has a length past the limit of {MAX_STRING_BYTES:,}")
                strings.append(data[start:at].decode())
        except UnicodeDecodeError:
            raise self.error(f"item {len(strings)} of {self.subject} is not valid UTF-8 text") from None
        self.at = at
        return strings

    def _skip_strings(self, count: int) -> None:
        self._strings_passed += count
        if self._strings_passed > MAX_ITEMS:
            raise self.error(f"{self.subject} takes the count of strings past the limit of {MAX_ITEMS:,}")
        # The loop over a whole vocabulary, so it keeps to local names.
        data, unpack, at = self._data, _UINT64.unpack_from, self.at
        for _ in itertools.repeat(None, count):
            try:
                at += 8 + unpack(data, at)[0]
            except (struct.error, OverflowError):
                self._require(at + 8)
                at += 8 + unpack(data, at)[0]
        self._pass(at - self.at)

    def _number(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self._data, self._pass(layout.size))[0]

    def _pass(self, count: int) -> int:
        start, self.at = self.at, self.at + count
        if self.at > len(self._data):
            self._require(self.at)
        return start

    def _require(self, end: int) -> None:
        if end > self.size:
            raise self.error(
                f"the file is cut short, or a length or count is false: {self.subject} runs to byte {end:,}, "
                f"and the file has {self.size:,}"
            )
        if end > MAX_HEADER_BYTES:
            raise self.error(f"a length in {self.subject} takes the header past {format_bytes(MAX_HEADER_BYTES)}")
        with self.path.open("rb") as file:
            file.seek(len(self._data))
            while len(self._data) < end:
                if not (more := file.read(_READ_AHEAD)):
                    raise self.error("the file was cut short while its header was being read")
                self._data += more


class Metadata(Mapping[str, Any]):
    """Builds a value each time that it is asked for, so a file is refused before its vocabulary takes any memory."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._reader = reader
        self._starts: dict[str, int] = {}
        self.lengths: dict[str, int] = {}
        for index in range(count):
            reader.subject = f"the name of key {index + 1} of a count of {count}"
            key = reader.string(limit=512)
            if not key or key in self._starts:
                raise reader.error(f"the key {key!r} is empty or repeated, or the count of keys ({count}) is false")
            reader.subject, self._starts[key] = repr(key), reader.at
            self.lengths[key] = reader.skip_value()

    def __getitem__(self, key: str) -> Any:
        self._reader.subject, self._reader.at = repr(key), self._starts[key]
        return self._reader.value()

    def __contains__(self, key: object) -> bool:
        return key in self._starts

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)
