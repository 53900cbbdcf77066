"""Expands a packed weight on the CPU."""

import math

import numpy as np

from tilewright.quant.cpu.decode import Layout, Tile
from tilewright.quant.cpu.interleaving import height_of, stack_of, tile_at
from tilewright.quant.formats import GROUP
from tilewright.quant.weight import Quantized
from tilewright.runtime.cpu.arrays import copy_into
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import View, lanes, reshaped, simd
from tilewright.runtime.cpu.targets import current_target
from tilewright.spec import ceil_div


@simd
def expand(words: View, layout: Layout, columns: View) -> None:
    """Fills `columns`, which is (width, lanes), with a tile's values."""
    tile = Tile(words, layout)
    for group in tile.groups():
        for index, value in enumerate(tile.values(group)):
            columns[group * GROUP + index].store(0, value)


@kernel
def _dequantize(first: int, last: int, scratch: View, stack: View, out: View, layout: Layout) -> None:
    tiles, size = (out.shape[1] + lanes() - 1) // lanes(), lanes() * stack.shape[2]
    columns = reshaped(scratch[size:], "float32", out.shape[2], lanes())
    for task in range(first, last):
        expert, start = task // tiles, task % tiles * lanes()
        expand(tile_at(stack[expert], start, scratch), layout, columns)
        rows = out[expert][start : start + lanes()]
        for row in range(len(rows)):
            for column in range(len(columns)):
                rows[row, column] = columns[column, row]


def dequantize(weight: Quantized, dtype: str) -> np.ndarray:
    out, experts, (height, width) = empty(weight.shape, dtype), math.prod(weight.shape[:-2]), weight.shape[-2:]
    rest, tile = out.reshape(experts, height, width), current_target().lanes
    for part in weight.parts:
        stack = stack_of(part, experts)
        own, rest = rest[:, : height_of(stack)], rest[:, height_of(stack) :]
        if part.format.element.is_dense:
            copy_into(stack, own)
        else:
            tasks, scratch = experts * ceil_div(own.shape[1], tile), tile * (stack.shape[2] + width)
            _dequantize(tasks, stack, own, Layout(part.format, width), cost=tile * width, scratch=scratch)
    return out
