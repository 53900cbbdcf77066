"""The header of one GGUF file, checked against the file's size.

It holds "GGUF", a version, the counts of tensors and of keys, each key with its value, and each tensor's name, shape,
type and offset. The tensors follow end to end, each at a multiple of the alignment.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.llm.config import Config
from tilewright.llm.files import require_content
from tilewright.llm.gguf.reader import Metadata, Reader
from tilewright.llm.stored import ENCODINGS, Encoding, Stored
from tilewright.spec import ceil_div

MAGIC = b"GGUF"
MAX_KEYS, MAX_TENSORS = 1 << 12, 1 << 14

_VERSIONS = (2, 3)
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_CODES = {
    0: "F32", 1: "F16", 2: "Q4_0", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 28: "F64",
    30: "BF16",
}  # fmt: skip


class Header(NamedTuple):
    metadata: Metadata
    tensors: list[Stored]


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


def _read_tensor(reader: Reader, index: int, count: int) -> Stored:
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
    stored = Stored(reader.path, name, encoding, shape, reader.uint64())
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


def _placed(reader: Reader, tensors: list[Stored], end_of_header: int, alignment: int) -> list[Stored]:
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
