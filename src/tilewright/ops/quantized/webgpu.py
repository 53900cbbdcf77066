"""The dense families' WebGPU launches take packed weights too, so they serve here as they are."""

from tilewright.ops.linear.webgpu import multiply
from tilewright.ops.moe.webgpu import mix, multiply_groups
from tilewright.ops.quantized.weight import Quantized
from tilewright.ops.rows.webgpu import gather, read_rows
from tilewright.runtime.array import Array

__all__ = ["expand", "gather", "mix", "multiply", "multiply_groups"]


def expand(weight: Quantized, dtype: str) -> Array:
    return read_rows(weight, None, dtype)
