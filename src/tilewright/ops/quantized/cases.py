"""Cases for each op that takes a quantised weight."""

import math

import numpy as np

from tilewright.ops.case import Case, Data
from tilewright.ops.quantized.formats import FORMATS, GROUP
from tilewright.ops.quantized.packing import Fields, pack
from tilewright.ops.quantized.weight import Quantized, Rows
from tilewright.spec import Shape


def random_rows(name: str, rows: int, width: int) -> Rows:
    """Any codes and steps, with scales that keep a product's results near 1."""
    format = FORMATS[name]

    def draw(rng: np.random.Generator) -> np.ndarray:
        codes = rng.integers(0, 2**format.bits, (rows, width), np.uint8)
        steps = rng.integers(0, 64 if format.has_floor else 256, (rows, 2 * width // GROUP), np.uint8)
        size = 2 ** (2 - format.bits) / math.sqrt(width) / (40 if format.has_steps else 1)
        scales = size * rng.uniform(-1, 1, (rows, width // format.block, 1))
        scales = np.concatenate([scales, scales * 2 ** (format.bits - 1)], axis=-1) if format.has_floor else scales
        return pack(Fields(codes, steps if format.has_steps else None, scales.astype(np.float16)), format)

    return Rows(Data((rows, format.planes(width).row_words), "int32", draw), format)


def random_weight(name: str, shape: Shape, dtype: str = "bfloat16") -> Quantized:
    return Quantized((random_rows(name, math.prod(shape[:-1]), shape[-1]),), shape, dtype)


CASES: list[Case] = []
