"""Random quantised weights, for cases and workloads."""

import math

import numpy as np

from tilewright.ops._common.case import Data
from tilewright.quant.formats import FORMATS, GROUP
from tilewright.quant.packing import Fields, pack
from tilewright.quant.weight import Quantized, Rows
from tilewright.spec import Shape


def random_rows(name: str, rows: int, width: int) -> Rows:
    """Any codes and sub-scales, with scales that keep a matmul's results near 1."""
    format = FORMATS[name]

    def draw(rng: np.random.Generator) -> np.ndarray:
        codes = rng.integers(0, 2**format.bits, (rows, width), np.uint8)
        sub_scales = rng.integers(0, 64 if format.has_min else 256, (rows, 2 * width // GROUP), np.uint8)
        size = 2 ** (2 - format.bits) / math.sqrt(width) / (40 if format.has_sub_scales else 1)
        scales = size * rng.uniform(-1, 1, (rows, width // format.block, 1))
        scales = np.concatenate([scales, scales * 2 ** (format.bits - 1)], axis=-1) if format.has_min else scales
        return pack(Fields(codes, sub_scales if format.has_sub_scales else None, scales.astype(np.float16)), format)

    return Rows(Data((rows, format.planes(width).row_words), "int32", draw), format)


def random_weight(name: str, shape: Shape, dtype: str = "bfloat16") -> Quantized:
    return Quantized((random_rows(name, math.prod(shape[:-1]), shape[-1]),), shape, dtype)


def mixed_weight(width: int, dtype: str = "bfloat16", **rows: int) -> Quantized:
    """A matrix with so many rows of each named format."""
    parts = tuple(random_rows(name, count, width) for name, count in rows.items())
    return Quantized(parts, (sum(rows.values()), width), dtype)


def every_format(width: int) -> Quantized:
    return mixed_weight(width, "float32", **{name: 3 + index for index, name in enumerate(FORMATS)})
