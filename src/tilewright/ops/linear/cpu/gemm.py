"""Matmuls for many rows. A task unpacks a panel of weights, two registers wide, and runs a block of rows past it.

The panel is (K, outputs), so that the inner loop broadcasts a word of each row, and keeps its sums in registers.
"""

from tilewright.ops.linear.cpu.inputs import GROUP_WORDS, segment_of
from tilewright.ops.linear.cpu.products import Group, add_products, read_group
from tilewright.quant.cpu.decode import Layout, Tile
from tilewright.quant.cpu.dequantize import expand
from tilewright.quant.cpu.interleaving import tile_at
from tilewright.quant.formats import GROUP
from tilewright.runtime.cpu.kernel import kernel, subroutine
from tilewright.runtime.cpu.maths import dot_pairs, fma, larger, smaller, transposed, zero_sums
from tilewright.runtime.cpu.simd import Value, View, full, lanes, loop, reshaped, simd, target, when
from tilewright.spec import ceil_div

# Floats are summed in runs of this many words, which loses far fewer digits than one long sum.
_RUN = 128


def panel_k(width: int, layout: Layout | None, dot_dtype: str) -> int:
    """In words."""
    if dot_dtype == "int8" and layout:
        return width // GROUP * (8 + 2 * layout.blocks)
    return 4 * ceil_div(width, 8 if dot_dtype == "bfloat16" else 4)


@simd
def _unpack(words: View, layout: Layout, dot_dtype: str, panel: View) -> None:
    if dot_dtype != "int8":
        expand(words, layout, panel)
        return
    tile = Tile(words, layout)
    for group in tile.groups():
        vectors = [vector for part in read_group(tile, layout, group) for vector in part]
        for index, vector in enumerate(vectors):
            panel[group * len(vectors) + index].store(0, vector.bitcast("float32"))


@simd
def _transpose(matrix: View, first: Value, dot_dtype: str, panel: View) -> None:
    rows = [matrix[smaller(first + row, matrix.shape[0] - 1)] for row in range(lanes())]
    size = 8 if dot_dtype == "bfloat16" else 4
    whole = matrix.shape[1] & -size

    def four_words(start: Value, count: Value | None) -> None:
        def load(row: int) -> Value:
            if dot_dtype == "bfloat16":
                return rows[row].load_bits(start, size, count).bitcast("float32")
            return rows[row].load(start, count, size)

        for index, word in enumerate(transposed(load)):
            panel[start // size * 4 + index].store(0, word)

    for start in loop(0, whole, size):
        four_words(start, None)
    with when(whole < matrix.shape[1]):
        four_words(whole, matrix.shape[1] - whole)


@simd
def _tile_rows(dot_dtype: str) -> int:
    """As many as there are registers for. Integer sums need float32 totals beside them."""
    return {32: 12, 16: 6}[target().registers] // (2 if dot_dtype == "int8" else 1)


@simd
def _register_tile(
    x: View, picks: View | None, begin: Value, end: Value, panel: View, y: View, start: Value, layout: Layout | None,
    dot_dtype: str,
) -> None:  # fmt: skip
    indices = [smaller(begin + row, end - 1) for row in range(_tile_rows(dot_dtype))]
    rows = [x[index if picks is None else picks[index]] for index in indices]
    panel, halves = reshaped(panel, "float32", panel.shape[0], 2 * lanes()), (0, lanes())
    totals = zero_sums(len(rows), len(halves))
    if dot_dtype == "int8" and layout:
        size = 8 + 2 * layout.blocks
        for group in loop(0, layout.width // GROUP):
            groups = []
            for half in halves:
                words = [panel[group * size + index].load(half) for index in range(size)]
                quads = [word.bitcast("int32") for word in words[:8]]
                groups.append(Group(quads, words[8 : 8 + layout.blocks], words[8 + layout.blocks :]))
            add_products(totals, [row[group * GROUP_WORDS :] for row in rows], groups, layout)
    else:
        for run in loop(0, panel.shape[0], _RUN):
            sums = zero_sums(len(rows), len(halves))
            for word in loop(run, smaller(run + _RUN, panel.shape[0])):
                weights = [panel[word].load(half) for half in halves]
                for row, own in zip(rows, sums, strict=True):
                    value = full(row[word], "float32", lanes())
                    for weight, each in zip(weights, own, strict=True):
                        if dot_dtype == "bfloat16":
                            each.value = dot_pairs(each.value, weight.bitcast("int32"), value.bitcast("int32"))
                        else:
                            each.value = fma(weight, value, each.value)
            for own, own_totals in zip(sums, totals, strict=True):
                for each, total in zip(own, own_totals, strict=True):
                    total.value += each.value
    for index, own in zip(indices, totals, strict=True):
        for half, total in zip(halves, own, strict=True):
            y[index].store(start + half, total.value, y.shape[1] - start - half)


@simd
def _columns(panel: View, half: Value) -> View:
    return View(panel[0][half * lanes() :].data, "float32", (panel.shape[0], lanes()), panel.strides[:1])


@subroutine
def _fill_panel(matrix: View, start: int, layout: Layout | None, dot_dtype: str, panel: View, scratch: View) -> None:
    for half in range(2):
        if layout is None:
            _transpose(matrix, start + half * lanes(), dot_dtype, _columns(panel, half))
        else:
            _unpack(tile_at(matrix, start + half * lanes(), scratch), layout, dot_dtype, _columns(panel, half))


@kernel
def gemm(
    first: int, last: int, scratch: View, x: View, stack: View, y: View, segments: View | None, picks: View | None,
    layout: Layout | None, dot_dtype: str, k_words: int, blocks: int,
) -> None:  # fmt: skip
    """Each segment's rows are cut into `blocks`."""
    panels, step = (y.shape[1] + 2 * lanes() - 1) // (2 * lanes()), _tile_rows(dot_dtype)
    panel, filled = reshaped(scratch, "float32", k_words, 2 * lanes()), -1
    for task in range(first, last):
        segment, start = task // blocks // panels, task // blocks % panels * 2 * lanes()
        expert, begin, end = segment_of(segments, segment, y)
        size = larger((end - begin + blocks * step - 1) // (blocks * step), 0) * step
        begin += task % blocks * size
        for row in range(begin, smaller(begin + size, end), step):
            if filled != task // blocks:
                _fill_panel(stack[expert], start, layout, dot_dtype, panel, scratch[k_words * 2 * lanes() :])
                filled = task // blocks
            _register_tile(x, picks, row, end, panel, y, start, layout, dot_dtype)
