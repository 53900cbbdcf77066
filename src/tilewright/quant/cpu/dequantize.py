"""Expands a packed weight on the CPU."""

import math

import numpy as np

from tilewright.quant.cpu.decode import Layout, Tile, whole_tile
from tilewright.quant.formats import GROUP
from tilewright.quant.weight import Quantized, Rows
from tilewright.runtime.cpu.arrays import copied, copy_into
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View, lanes, reshaped, simd
from tilewright.runtime.cpu.targets import current_target
from tilewright.spec import NUMPY_DTYPES, ceil_div


def stack_of(part: Rows, experts: int) -> np.ndarray:
    """(experts, rows, words) with no gaps, or for dense rows, their values."""
    words = part.words if part.words.flags.c_contiguous else copied(part.words)
    words = words.reshape(experts, len(words) // max(experts, 1), words.shape[1])
    return words.view(NUMPY_DTYPES[part.format.name]) if part.format.element.is_dense else words


@simd
def expand(rows: View, layout: Layout, scratch: View, columns: View) -> None:
    """Fills `columns`, which is (width, lanes), with a tile's values."""
    tile = Tile(rows, layout, scratch)
    for group in tile.groups():
        for index, value in enumerate(tile.values(group)):
            columns[group * GROUP + index].store(0, value)


@kernel
def _dequantize(first: int, last: int, scratch: View, stack: View, out: View, layout: Layout) -> None:
    tiles, size = (stack.shape[1] + lanes() - 1) // lanes(), lanes() * stack.shape[2]
    columns = reshaped(scratch[2 * size :], "float32", out.shape[2], lanes())
    for task in range(first, last):
        expert, start = task // tiles, task % tiles * lanes()
        expand(whole_tile(stack[expert], start, scratch), layout, scratch[size:], columns)
        rows = out[expert][start : start + lanes()]
        for row in range(len(rows)):
            for column in range(len(columns)):
                rows[row, column] = columns[column, row]


def dequantize(weight: Quantized, dtype: str) -> np.ndarray:
    out, experts, (height, width) = empty(weight.shape, dtype), math.prod(weight.shape[:-2]), weight.shape[-2:]
    rest, tile = out.reshape(experts, height, width), current_target().lanes
    for part in weight.parts:
        stack = stack_of(part, experts)
        own, rest = rest[:, : stack.shape[1]], rest[:, stack.shape[1] :]
        if part.format.element.is_dense:
            copy_into(stack, own)
        else:
            tasks, scratch = experts * ceil_div(stack.shape[1], tile), tile * (2 * stack.shape[2] + width)
            _dequantize(tasks, stack, own, Layout(part.format, width), cost=tile * width, scratch=scratch)
    return out
