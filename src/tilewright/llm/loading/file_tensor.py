"""A tensor in a file, read a few rows at a time.

The pages of a memory map would count against the process until the whole model was in, so the bytes are read here.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.errors import FileFormatError
from tilewright.quant.blocks import from_blocks, has_finite_scales
from tilewright.quant.formats import FORMATS, Format
from tilewright.quant.packing import decode
from tilewright.spec import NUMPY_DTYPES, Shape, itemsize

FLOAT_CODES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PIECE_ELEMENTS = 2 << 20


class Encoding(NamedTuple):
    """`code` is the file's name for it. `decode` takes rows of bytes, and is set where no kernel reads them."""

    code: str
    block: int
    block_bytes: int
    decode: Callable[[np.ndarray], np.ndarray] | None = None
    layout: Format | None = None  # set where the rows are already a device's words
    fp8_activations: bool = False  # the checkpoint asks for them

    @property
    def dtype(self) -> str | None:
        return FLOAT_CODES.get(self.code)

    @property
    def format(self) -> Format | None:
        return self.layout or FORMATS.get(self.code.lower())


ENCODINGS = {
    **{code: Encoding(code, 1, itemsize(dtype)) for code, dtype in FLOAT_CODES.items()},
    **{name.upper(): Encoding(name.upper(), each.block, each.file_bytes) for name, each in FORMATS.items()},
}


class Reordered(NamedTuple):
    """A matrix whose column j is another's column `order[j]`."""

    tensor: "FileTensor"
    order: np.ndarray


class FileTensor(NamedTuple):
    """A vector counts as a column. `interleaved`, `undo` and `gather` undo what a converter did."""

    path: Path
    name: str
    encoding: Encoding
    shape: Shape
    start: int
    interleaved: int = 0  # the two halves of each run of this many rows alternate in the file
    undo: Callable[[np.ndarray], np.ndarray] | None = None  # of each float32 value
    gather: Callable[[range], np.ndarray] | None = None  # makes rows of bytes, where the file does not hold them so
    reordered: Reordered | None = None  # where the kernels take it only in another order

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def rows(self) -> int:
        return self.size // self.width

    @property
    def row_bytes(self) -> int:
        return self.width // self.encoding.block * self.encoding.block_bytes

    def from_row(self, first: int, shape: Shape) -> "FileTensor":
        if whole := self.gather:

            def gather(piece: range) -> np.ndarray:
                return whole(range(first + piece.start, first + piece.stop))

            return self._replace(shape=shape, gather=gather, reordered=None)
        return self._replace(shape=shape, start=self.start + first * self.row_bytes)

    def cut(self, rows: range) -> "FileTensor":
        return self.from_row(rows.start, (len(rows), self.width) if len(self.shape) > 1 else (len(rows),))

    def pieces(self) -> list[range]:
        run = self.interleaved or 1
        step = run * max(_PIECE_ELEMENTS // (run * self.width), 1)
        return [range(first, min(first + step, self.rows)) for first in range(0, self.rows, step)]

    def values(self, piece: range) -> np.ndarray:
        """In the file's own float dtype, or else in float32."""
        if format := self.encoding.format:
            return decode(self.words(piece), format, self.width)
        data = self.read(piece)
        if self.encoding.decode:
            with np.errstate(invalid="ignore"):
                values = self.encoding.decode(data)
            self._require_finite(np.isfinite(values).all())
            return values
        values = data.view(NUMPY_DTYPES[FLOAT_CODES[self.encoding.code]])
        return self.undo(values.astype(np.float32)) if self.undo else values

    def words(self, piece: range) -> np.ndarray:
        """Packed, as devices hold this format."""
        if self.encoding.layout:
            return self.read(piece).view(np.int32)
        data, format = self.read(piece), FORMATS[self.encoding.code.lower()]
        self._require_finite(has_finite_scales(data, format))
        return from_blocks(data, format)

    def equals(self, other: "FileTensor") -> bool:
        return (self.encoding, self.shape) == (other.encoding, other.shape) and all(
            np.array_equal(self.read(piece), other.read(piece)) for piece in self.pieces()
        )

    def read(self, piece: range) -> np.ndarray:
        """Rows of bytes."""
        data = self.gather(piece) if self.gather else self._stored(piece)
        if self.interleaved:
            return data.reshape(-1, self.interleaved // 2, 2, self.row_bytes).swapaxes(1, 2).reshape(data.shape)
        return data

    def _require_finite(self, is_finite: object) -> None:
        if not is_finite:
            raise FileFormatError(self.path, f"{self.name} has a NaN or infinite scale, so the weights are damaged")

    def _stored(self, piece: range) -> np.ndarray:
        data = np.empty((len(piece), self.row_bytes), np.uint8)
        read_into(data, [(self._replace(interleaved=0), piece)])
        return data


def require_finite_scales(rows: np.ndarray, pieces: Iterable[tuple[FileTensor, range]], format: Format) -> None:
    """Of rows that `read_into` has filled."""
    if not has_finite_scales(rows, format):
        for tensor, piece in pieces:
            tensor._require_finite(has_finite_scales(rows[: len(piece)], format))
            rows = rows[len(piece) :]


def read_into(rows: np.ndarray, pieces: Iterable[tuple[FileTensor, range]]) -> None:
    """Fills rows of bytes with the pieces, end to end."""
    for path, run in itertools.groupby(pieces, key=lambda pair: pair[0].path):
        with path.open("rb") as file:
            for tensor, piece in run:
                own, rows = rows[: len(piece)], rows[len(piece) :]
                if tensor.gather or tensor.interleaved:
                    own[:] = tensor.read(piece)
                    continue
                file.seek(tensor.start + piece.start * tensor.row_bytes)
                if file.readinto(own.data) != own.nbytes:
                    raise FileFormatError(path, f"the file was cut short while {tensor.name} was being read")
