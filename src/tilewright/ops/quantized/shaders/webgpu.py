"""The dense families' WebGPU launches take packed weights too, so they serve here as they are."""

from tilewright.ops.linear.shaders.webgpu import multiply
from tilewright.ops.moe.shaders.webgpu import mix, multiply_groups

__all__ = ["mix", "multiply", "multiply_groups"]
