"""Matmuls for one row, or a few for each expert, at the speed of memory. A task is a tile of one segment's weights.

The processor's own prefetcher stops at each page, so the kernels fetch ahead.
"""

from tilewright.ops.linear.cpu.inputs import GROUP_WORDS, segment_of
from tilewright.ops.linear.cpu.products import add_products, groups_fetching_ahead, read_group
from tilewright.quant.cpu.decode import Layout, Tile
from tilewright.quant.cpu.interleaving import rows_from, tile_at
from tilewright.quant.formats import GROUP
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import dot, fma
from tilewright.runtime.cpu.simd import Variable, View, full, lanes, simd


@simd
def _packed_tile(x: View, words: View, ahead: View, y: View, layout: Layout, dot_dtype: str) -> None:
    tile, total = Tile(words, layout), Variable(full(0, "float32", lanes()))
    for group in groups_fetching_ahead(tile, layout, ahead):
        if dot_dtype == "int8":
            add_products([[total]], [x[group * GROUP_WORDS :]], [read_group(tile, layout, group)], layout)
            continue
        # Short chains are quicker, and lose fewer digits.
        sums = [full(0, "float32", lanes())] * 4
        for column, value in enumerate(tile.values(group)):
            sums[column % 4] = fma(value, x[group * GROUP + column], sums[column % 4])
        total.value += (sums[0] + sums[1]) + (sums[2] + sums[3])
    y.store(0, total.value, y.shape[0])


@kernel
def packed_gemv(
    first: int, last: int, scratch: View, x: View, stack: View, y: View, segments: View | None, picks: View | None,
    layout: Layout, dot_dtype: str,
) -> None:  # fmt: skip
    tiles = (y.shape[1] + lanes() - 1) // lanes()
    for task in range(first, last):
        segment, start = task // tiles, task % tiles * lanes()
        expert, begin, end = segment_of(segments, segment, y)
        for row in range(begin, end):
            words = tile_at(stack[expert], start, scratch)
            # The next task's weights, unless another thread will have them.
            ahead = rows_from(stack[expert], start + lanes() * (task + 1 < last))
            own = x[row] if picks is None else x[picks[row]]
            _packed_tile(own, words, ahead, y[row][start : start + lanes()], layout, dot_dtype)


@kernel
def dense_gemv(
    first: int, last: int, scratch: View, x: View, stack: View, y: View, segments: View | None, picks: View | None,
    bytes_ahead: int,
) -> None:  # fmt: skip
    tiles = (y.shape[1] + lanes() - 1) // lanes()
    for task in range(first, last):
        segment, start = task // tiles, task % tiles * lanes()
        expert, begin, end = segment_of(segments, segment, y)
        for column in range(start, start + len(y[0][start : start + lanes()])):
            for row in range(begin, end):
                y[row, column] = dot(stack[expert, column], x[row] if picks is None else x[picks[row]], bytes_ahead)
