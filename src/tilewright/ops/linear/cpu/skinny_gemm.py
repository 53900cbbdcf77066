"""Matmuls for a few rows, as a draft or a small batch has. A task is a tile of the weights.

As in a GEMV, the weights stream from memory with no panel, and are fetched ahead, so reading hides the arithmetic.
Each is loaded and decoded once for a block of rows.
"""

from tilewright.ops.linear.cpu.inputs import GROUP_WORDS
from tilewright.ops.linear.cpu.products import add_products, groups_fetching_ahead, read_group
from tilewright.quant.cpu.decode import Layout, Tile
from tilewright.quant.cpu.interleaving import rows_from, tile_at
from tilewright.quant.formats import GROUP
from tilewright.runtime.cpu.kernel import kernel
from tilewright.runtime.cpu.maths import dot_pairs, fma, lane_sums, smaller, zero_sums
from tilewright.runtime.cpu.recording import CACHE_LINE
from tilewright.runtime.cpu.simd import Value, View, full, lanes, loop, simd, target, when
from tilewright.spec import ceil_div

_BYTES_AHEAD = 4096


def _packed_block(x: list[View], words: View, ahead: View, layout: Layout, dot_dtype: str) -> list[Value]:
    tile, totals = Tile(words, layout), zero_sums(len(x), 1)
    for group in groups_fetching_ahead(tile, layout, ahead):
        if dot_dtype == "int8":
            rows, weights = [row[group * GROUP_WORDS :] for row in x], read_group(tile, layout, group)
            add_products(totals, rows, [weights], layout)
            continue
        sums = [full(0, "float32", lanes())] * len(x)
        for column, value in enumerate(tile.values(group)):
            sums = [fma(value, row[group * GROUP + column], each) for row, each in zip(x, sums, strict=True)]
        for (total,), each in zip(totals, sums, strict=True):
            total.value += each
    return [total.value for (total,) in totals]


def _dense_block(x: list[View], weights: list[View], dot_dtype: str) -> list[Value]:
    """Lanes run along K. The rows of x are padded with zeros, and the weights' are not."""
    step, first = lanes() * (2 if dot_dtype == "bfloat16" else 1), weights[0]
    sums, whole = zero_sums(len(x), len(weights)), full(first.shape[0], "int64") & -step

    def add(start: Value, count: Value | None) -> None:
        if dot_dtype == "bfloat16":
            pairs = [each.load_bits(start, step, count).bitcast("int32") for each in weights]
            for row, own in zip(x, sums, strict=True):
                values = row.load(start >> 1).bitcast("int32")
                for weight, each in zip(pairs, own, strict=True):
                    each.value = dot_pairs(each.value, weight, values)
            return
        loaded = [each.load(start, count) for each in weights]
        for row, own in zip(x, sums, strict=True):
            values = row.load(start)
            for weight, each in zip(loaded, own, strict=True):
                each.value = fma(weight, values, each.value)

    ahead = len(weights) * first.shape[0] + _BYTES_AHEAD // first.itemsize
    for start in loop(0, whole, step):
        for line in range(ceil_div(len(weights) * step * first.itemsize, CACHE_LINE)):
            first.prefetch(ahead + len(weights) * start + line * CACHE_LINE // first.itemsize, level=2)
        add(start, None)
    with when(whole < first.shape[0]):
        add(whole, first.shape[0] - whole)
    return [lane_sums([each.value for each in own]) for own in sums]


@simd
def _tile(
    x: View, matrix: View, y: View, start: Value, ahead: Value, scratch: View, layout: Layout | None, dot_dtype: str,
    block: int,
) -> None:  # fmt: skip
    for begin in loop(0, x.shape[0], block):
        indices = [smaller(begin + row, x.shape[0] - 1) for row in range(block)]
        rows = [x[index] for index in indices]

        def store(results: list[Value], column: Value) -> None:
            for index, result in zip(indices, results, strict=True):  # noqa: B023
                y[index].store(column, result, y.shape[1] - column)

        if layout:
            words = tile_at(matrix, start, scratch)
            store(_packed_block(rows, words, rows_from(matrix, ahead), layout, dot_dtype), start)
            continue
        # Half of the registers hold sums.
        columns = target().registers // 2 // block
        for column in loop(start, smaller(start + lanes(), y.shape[1]), columns):
            weights = [matrix[smaller(column + at, y.shape[1] - 1)] for at in range(columns)]
            store(_dense_block(rows, weights, dot_dtype), column)


@kernel
def skinny_gemm(
    first: int, last: int, scratch: View, x: View, matrix: View, y: View, layout: Layout | None, dot_dtype: str,
    block: int,
) -> None:  # fmt: skip
    for task in range(first, last):
        # The next task's weights, unless another thread will have them.
        _tile(x, matrix, y, task * lanes(), (task + (task + 1 < last)) * lanes(), scratch, layout, dot_dtype, block)
