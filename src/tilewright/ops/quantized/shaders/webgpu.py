"""The dense families' WebGPU launches take packed weights too, so they serve here as they are."""

from tilewright.ops.linear.shaders.webgpu import multiply
from tilewright.ops.moe.shaders.webgpu import mix, multiply_groups
from tilewright.ops.rows.shaders.webgpu import gather, read_rows
from tilewright.quant.weight import Quantized
from tilewright.runtime.shader.array import Array

__all__ = ["expand", "gather", "mix", "multiply", "multiply_groups"]


def expand(weight: Quantized, dtype: str) -> Array:
    return read_rows(weight, None, dtype)
