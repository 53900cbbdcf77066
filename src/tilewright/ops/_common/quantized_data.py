"""Random quantised weights, for cases and workloads."""

import math

import numpy as np

from tilewright.ops._common.case import Data
from tilewright.quant.formats import ALL_FORMATS
from tilewright.quant.packing import ONES, decode
from tilewright.quant.weight import Quantized, Rows
from tilewright.spec import NUMPY_DTYPES, Shape

COMMONEST = ("q8_0", "q4_0", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k")
# With those, every kind of element and of scale. WebGPU binds only so many parts at once.
OTHER_CODECS = {
    "2 and 3 bits, zero points and a table": ("q2_k", "q3_k", "int4_g128_bf16_zp", "iq4_xs"),
    "narrow floats and lattices": ("mxfp4", "nvfp4", "fp8_g128", "iq1_s", "iq3_xxs"),
}


def random_rows(name: str, rows: int, width: int, gain: float = 1.0) -> Rows:
    """Any codes and sub-scales, with scales that keep a matmul's results near `gain`."""
    format = ALL_FORMATS[name]
    planes = format.planes(width)

    def draw(rng: np.random.Generator) -> np.ndarray:
        if format.scale is None:
            return (rng.standard_normal((rows, width)) / math.sqrt(width)).astype(NUMPY_DTYPES[name]).view(np.int32)
        words = rng.integers(0, 1 << 32, (rows, planes.row_words), np.uint32)
        shape = rows, format.scale.count(width), 1
        if format.element.kind == "e4m3":
            # No weight is NaN.
            values = words.view(np.uint8)[:, :width]
            values -= values & 127 == 127
        if format.zero_points:
            words[:, planes.sub_scales : planes.scales] &= ONES * (2**format.bits - 1)

        def with_scales(scales: np.ndarray, dtype: str) -> np.ndarray:
            scales = np.concatenate([scales, scales * 2 ** (format.bits - 1)], axis=-1) if format.has_min else scales
            codes = (np.log2(np.abs(scales)) + 127).astype(np.uint8) if dtype == "e8m0" else None
            data = (scales.astype(NUMPY_DTYPES[dtype]) if codes is None else codes).view(np.uint8)
            count = math.prod(data.shape[1:])
            words.view(np.uint8)[:, 4 * planes.scales :][:, :count] = data.reshape(rows, count)
            return words.view(np.int32)

        size = decode(with_scales(np.ones(shape), format.scale.dtype)[:8], format, width).std() if rows else 1
        return with_scales(gain * rng.uniform(-2, 2, shape) / (size * math.sqrt(width)), format.scale.dtype)

    return Rows(Data((rows, planes.row_words), "int32", draw), format)


def random_weight(name: str, shape: Shape, dtype: str = "bfloat16") -> Quantized:
    return Quantized((random_rows(name, math.prod(shape[:-1]), shape[-1]),), shape, dtype)


def mixed_weight(width: int, dtype: str = "bfloat16", **rows: int) -> Quantized:
    """A matrix with so many rows of each named format."""
    parts = tuple(random_rows(name, count, width) for name, count in rows.items())
    return Quantized(parts, (sum(rows.values()), width), dtype)


def mixed_stack(gate: str, up: str, shape: Shape) -> Quantized:
    parts = tuple(random_rows(name, math.prod(shape[:-1]) // 2, shape[-1]) for name in (gate, up))
    return Quantized(parts, shape, "bfloat16")


def several_formats(width: int, names: tuple[str, ...] = COMMONEST) -> Quantized:
    return mixed_weight(width, "float32", **{name: 3 + index for index, name in enumerate(names)})
