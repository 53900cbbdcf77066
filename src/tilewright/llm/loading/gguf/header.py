"""The header of one GGUF file, checked against the file's size.

It holds "GGUF", a version, the counts of tensors and of keys, each key with its value, and each tensor's name, shape,
type and offset. The tensors follow end to end, each at a multiple of the alignment.
"""

import functools
import itertools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import ENCODINGS, Encoding, FileTensor
from tilewright.llm.models.config import Config
from tilewright.reading import require_content
from tilewright.spec import ceil_div, format_bytes

MAGIC = b"GGUF"
MAX_KEYS, MAX_TENSORS = 1 << 12, 1 << 14

_VERSIONS = (2, 3)
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_CODES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K",
    13: "Q5_K", 14: "Q6_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S",
    22: "IQ2_S", 23: "IQ4_XS", 28: "F64", 29: "IQ1_M", 30: "BF16", 39: "MXFP4", 40: "NVFP4",
}  # fmt: skip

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


class Header(NamedTuple):
    metadata: Metadata
    tensors: list[FileTensor]


def read_header(path: Path) -> Header:
    reader = Reader(path, require_content(path))
    _check_version(reader)
    tensor_count = reader.count("tensors", least_bytes_each=32, limit=MAX_TENSORS)
    metadata = Metadata(reader, reader.count("keys", least_bytes_each=13, limit=MAX_KEYS))
    tensors = [_read_tensor(reader, index, tensor_count) for index in range(tensor_count)]
    end_of_header = reader.at
    alignment = Config(path, metadata).count("general.alignment", 32)
    if alignment & (alignment - 1):
        raise reader.error(f"general.alignment must be a power of two, and is {alignment}")
    return Header(metadata, _placed(reader, tensors, end_of_header, alignment))


def _check_version(reader: Reader) -> None:
    magic = bytes(reader.take(min(reader.size, 4)))
    if magic in _OLDER_MAGICS:
        raise reader.error("this is a GGML file, which GGUF replaced; find the model's GGUF")
    if not MAGIC.startswith(magic):
        raise reader.error(f"this is not a GGUF file: it starts with {magic!r}, not the magic {MAGIC!r}")
    version = reader.uint32()
    if version in (known << 24 for known in _VERSIONS):
        raise reader.error("this GGUF is big-endian, which is not supported")
    if version not in _VERSIONS:
        raise reader.error(f"unknown GGUF version {version}; Tilewright reads {' and '.join(map(str, _VERSIONS))}")


def _read_tensor(reader: Reader, index: int, count: int) -> FileTensor:
    reader.subject = f"the name of tensor {index + 1} of a count of {count}"
    name = reader.string(limit=512)
    if not name or not name.isprintable():
        raise reader.error(f"{reader.subject} is {name[:40]!r}, so a count or length is false")
    reader.subject = f"the tensor {name}"
    if not 1 <= (axes := reader.uint32()) <= 4:
        raise reader.error(f"{name} has a false count of dimensions, {axes}")
    # GGUF lists the fastest axis first.
    shape = tuple(reversed([reader.uint64() for _ in range(axes)]))
    encoding = _encoding(reader, name, reader.uint32())
    stored = FileTensor(reader.path, name, encoding, shape, reader.uint64())
    if 0 in shape or stored.width % encoding.block:
        raise reader.error(f"{name} has the shape {shape}, which does not make rows of whole {encoding.code} blocks")
    return stored


def _encoding(reader: Reader, name: str, number: int) -> Encoding:
    try:
        return ENCODINGS[_CODES[number]] if number in _CODES else _encoding_with_no_kernel(number)
    except NotImplementedError as error:
        raise reader.error(f"{name} has the {error}") from None


@functools.cache
def _encoding_with_no_kernel(number: int) -> Encoding:
    import gguf

    if number not in gguf.GGML_QUANT_SIZES:
        raise NotImplementedError(f"unknown type {number}")
    kind = gguf.GGMLQuantizationType(number)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    decode = functools.partial(gguf.dequantize, qtype=kind)
    try:
        # The first call also builds the type's tables, before any threads share them.
        decode(np.zeros((1, block_bytes), np.uint8))
    except NotImplementedError:
        raise NotImplementedError(f"type {kind.name}, which cannot be decoded") from None
    return Encoding(kind.name, block, block_bytes, decode)


def _placed(reader: Reader, tensors: list[FileTensor], end_of_header: int, alignment: int) -> list[FileTensor]:
    """Every byte must be accounted for, so that a false size shows, whether it is too large or too small."""
    first = ceil_div(end_of_header, alignment) * alignment
    expected, previous = first, "the header"
    for stored in sorted(tensors, key=lambda each: each.start):
        if first + stored.start != expected:
            raise reader.error(
                f"an offset, shape or type is false: {stored.name} has the offset {stored.start:,}, "
                f"and {previous} ends at {expected - first:,}"
            )
        end = expected + stored.rows * stored.row_bytes
        if end > reader.size:
            raise reader.error(
                f"the file is cut short, or a shape is false: {stored.name}, of shape {stored.shape}, "
                f"runs to byte {end:,}, and the file has {reader.size:,}"
            )
        expected, previous = ceil_div(end, alignment) * alignment, stored.name
    if reader.size > expected:
        raise reader.error(f"a count, shape or type is false: {reader.size - expected:,} bytes follow {previous}")
    return [stored._replace(start=first + stored.start) for stored in tensors]
