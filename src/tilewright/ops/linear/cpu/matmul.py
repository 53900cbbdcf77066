"""`x @ weight.T` in float32 on the CPU, for a matrix or for a stack of experts, dense or packed."""

import functools
import math

import numpy as np

from tilewright.ops.linear.cpu.gemm import gemm, panel_k
from tilewright.ops.linear.cpu.gemv import dense_gemv, packed_gemv
from tilewright.ops.linear.cpu.inputs import prepared
from tilewright.ops.linear.cpu.skinny_gemm import skinny_gemm
from tilewright.ops.norm.contract import Norm
from tilewright.quant.cpu.decode import Layout
from tilewright.quant.cpu.interleaving import height_of, stack_of
from tilewright.quant.weight import Quantized
from tilewright.runtime.cpu.arrays import operand
from tilewright.runtime.cpu.kernel import Static
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.targets import current_target
from tilewright.spec import Tensor, ceil_div, clamp, dtype_of

_MOST_GEMV_ROWS, _MOST_SKINNY_ROWS, _BYTES_AHEAD = 3, 16, Static(4096)
# Enough to keep many threads busy, if blocks of so many rows allow it.
_ENOUGH_TASKS, _BLOCK_ROWS = 256, 48


def matmul(
    x: np.ndarray,
    weight: Tensor,
    norm: Norm | None = None,
    segments: np.ndarray | None = None,
    picks: np.ndarray | None = None,
    out: np.ndarray | None = None,
    dtype: str | None = None,
) -> np.ndarray:
    """`x` is a matrix from `as_rows`, and stands for activations of `dtype`, or else of its own.

    With a stack, each line of int32 `segments` is an expert, and the start and end of its rows of the result. Other
    rows are left unwritten. Row r is made from row `picks[r]` of x, if those are given. Neither is checked.
    """
    target, (outputs, width), experts = current_target(), weight.shape[-2:], math.prod(weight.shape[:-2])
    rows, count = len(x if picks is None else picks), 1 if segments is None else len(segments)
    y = rest = empty((rows, outputs), "float32") if out is None else out
    if not (y.size and count):
        return y
    is_skinny = segments is None and picks is None and 1 < rows <= _MOST_SKINNY_ROWS
    dtype, is_few = dtype or dtype_of(x), rows <= _MOST_GEMV_ROWS * count and not is_skinny
    inputs = functools.cache(functools.partial(prepared, x, norm))
    for stack, layout in _parts(weight, experts):
        own, rest = rest[:, : height_of(stack)], rest[:, height_of(stack) :]
        dot_dtype = "float32"
        if layout and layout.has_byte_codes and dtype == "bfloat16":
            # Rounding to 8 bits in groups loses about as much as rounding to bfloat16 does.
            dot_dtype = "int8"
        elif dtype_of(stack) == dtype == "bfloat16" and not is_few and "avx512bf16" in target.features:
            dot_dtype = "bfloat16"
        arguments, tile_words = (inputs(dot_dtype), stack, own, segments, picks), target.lanes * stack.shape[2]
        tiles = count * ceil_div(own.shape[1], target.lanes)
        if is_skinny:
            block = Static(4 if rows <= 4 else target.registers // 4)
            cost = tile_words * (1 + rows // 4)
            skinny_gemm(
                tiles, inputs(dot_dtype), stack[0], own, layout, dot_dtype, block, cost=cost, scratch=tile_words
            )
        elif is_few and layout:
            packed_gemv(tiles, *arguments, layout, dot_dtype, cost=2 * tile_words, scratch=tile_words)
        elif is_few:
            dense_gemv(tiles, *arguments, _BYTES_AHEAD, cost=tile_words)
        else:
            panels, k_words = count * ceil_div(own.shape[1], 2 * target.lanes), panel_k(width, layout, dot_dtype)
            blocks = clamp(rows // count // _BLOCK_ROWS, 1, ceil_div(_ENOUGH_TASKS, max(panels, 1)))
            cost, scratch = k_words * (16 + rows // count // blocks), 2 * target.lanes * k_words + tile_words
            gemm(panels * blocks, *arguments, layout, dot_dtype, k_words, blocks, cost=cost, scratch=scratch)
    return y


def _parts(weight: Tensor, experts: int) -> list[tuple[np.ndarray, Layout | None]]:
    """Each is a stack of values, or one of words with their layout."""
    if not isinstance(weight, Quantized):
        return [(operand(weight, experts, *weight.shape[-2:]), None)]
    return [
        (stack_of(part, experts), None if part.format.element.is_dense else Layout(part.format, weight.shape[-1]))
        for part in weight.parts
    ]
