"""A quantised matrix, or a stack of them, as one `FileTensor` whose rows are already as devices hold them."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tilewright.errors import FileFormatError
from tilewright.llm.loading.file_tensor import Encoding, FileTensor, Reordered
from tilewright.llm.loading.quantized import nibbles
from tilewright.quant.formats import ALL_FORMATS, GROUP, Format
from tilewright.quant.packing import from_codes
from tilewright.spec import Shape, ceil_div

# Gives an array with a row for each of the matrix's that is asked for.
Reader = Callable[[range], np.ndarray]

_FLOATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e2m1": ml_dtypes.float4_e2m1fn}


class Matrix(NamedTuple):
    """A weight is `global_scale * scale * (element(code) - zero_point)`."""

    stored: FileTensor  # the codes
    shape: Shape
    element: str  # as in a `Scheme`
    group: int  # columns that share a scale
    codes: Reader  # uint8. Integers are unsigned, and 4-bit codes lie in order
    scales: Reader
    scale_code: str  # safetensors' name for their dtype
    zero_points: Reader | None = None  # uint8. With none, integers are centred
    global_scales: Reader | None = None  # float32
    column_groups: np.ndarray | None = None  # each column's group, where act-order has shuffled them

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def bits(self) -> int:
        return 4 if self.element in ("int4", "e2m1") else 8

    def tensor(self, fp8_activations: bool) -> FileTensor:
        if format := self._format():
            row_bytes = 4 * format.planes(self.width).row_words
            asks = fp8_activations and self.element == "e4m3"
            encoding = Encoding(format.name, self.width, row_bytes, layout=format, fp8_activations=asks)
            return self.stored._replace(
                encoding=encoding, shape=self.shape, gather=lambda piece: self._words(format, piece)
            )
        if self.column_groups is not None:
            name = f"{self.element} with act-order"
        else:
            name = f"{self.element} in groups of {self.group}" + f" at a width of {self.width}" * (
                self.width % GROUP > 0
            )
        row_bytes = self.width * self.bits // 8 + 5 * ceil_div(self.width, self.group)
        encoding = Encoding(name, self.width, row_bytes, self._decode)
        expanded = self.stored._replace(encoding=encoding, shape=self.shape, gather=self._plain_rows)
        return expanded._replace(reordered=self._by_group())

    def _by_group(self) -> Reordered | None:
        """With each group's columns together again."""
        if self.column_groups is None:
            return None
        order = np.argsort(self.column_groups, kind="stable").astype(np.int32)
        if not np.array_equal(self.column_groups[order], np.arange(self.width) // self.group):
            return None

        def codes(piece: range) -> np.ndarray:
            if self.bits == 8:
                return self.codes(piece).take(order, axis=1)
            return nibbles.packed(nibbles.unpacked(self.codes(piece)).take(order, axis=1))

        ordered = self._replace(codes=codes, column_groups=None)
        return Reordered(ordered.tensor(fp8_activations=False), order) if ordered._format() else None

    def _format(self) -> Format | None:
        if self.width % GROUP or self.column_groups is not None:
            return None
        if self.element == "e2m1":
            return ALL_FORMATS["nvfp4" if self.global_scales else "mxfp4"]
        # A longer group repeats its scale.
        size = next((size for size in (128, 64, 32) if self.group % size == 0), None)
        block = "row" if self.group >= self.width else f"g{size}"
        if self.element == "e4m3":
            return ALL_FORMATS.get(f"fp8_{block}".removesuffix("_row"))
        return ALL_FORMATS.get(f"{self.element}_{block}_{self.scale_code.lower()}{'_zp' * bool(self.zero_points)}")

    def _words(self, format: Format, piece: range) -> np.ndarray:
        codes, scales = self.codes(piece), self.scales(piece)
        factors = {"zero_points": self.zero_points(piece)} if self.zero_points else {}
        if self.global_scales:
            scales, factors = self.global_scales(piece), {"sub_scales": scales.view(np.uint8)}
        elif self.element == "e2m1":
            scales = scales.view(np.uint8)
        elif self.element == "e4m3":
            scales = scales.astype(np.float32)
        if format.scale and 0 < format.scale.block < self.group:
            own = np.arange(0, self.width, format.scale.block) // self.group
            scales, factors = scales[:, own], {name: each[:, own] for name, each in factors.items()}
        try:
            words = from_codes(format, nibbles.low_plane(codes) if self.bits == 4 else codes, scales, **factors)
        except ValueError as error:
            raise self._damaged(str(error)) from None
        return words.view(np.uint8)

    def _plain_rows(self, piece: range) -> np.ndarray:
        """Where no kernel takes it, a row is its float32 scales, its zero points and its codes."""
        scales = self.scales(piece).astype(np.float32, order="C")
        if self.global_scales:
            scales *= self.global_scales(piece)
        centre = 0 if self.element in _FLOATS else 2 ** (self.bits - 1)
        zero_points = self.zero_points(piece) if self.zero_points else np.full(scales.shape, centre, np.uint8)
        return np.hstack([scales.view(np.uint8), zero_points, self.codes(piece)])

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        count = ceil_div(self.width, self.group)
        scales, zero_points, codes = map(np.ascontiguousarray, np.split(rows, [4 * count, 5 * count], axis=1))
        codes = nibbles.unpacked(codes) if self.bits == 4 else codes
        values = codes.view(_FLOATS.get(self.element, np.uint8)).astype(np.float32)
        own = np.arange(self.width) // self.group if self.column_groups is None else self.column_groups
        values -= zero_points.take(own, axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            values *= scales.view(np.float32).take(own, axis=1)
        if not np.isfinite(values).all():
            raise self._damaged("a weight or its scale is NaN, or too large")
        return values

    def _damaged(self, cause: str) -> FileFormatError:
        return FileFormatError(self.stored.path, f"{self.stored.name} is damaged: {cause}")
