"""The products of packed weights and activations of 8 bits, which the GEMV and the GEMMs share."""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ops.linear.cpu.inputs import SCALE, SUMS
from tilewright.quant.cpu.decode import Layout, Tile
from tilewright.quant.formats import GROUP
from tilewright.runtime.cpu.maths import dot_bytes, fma
from tilewright.runtime.cpu.recording import CACHE_LINE
from tilewright.runtime.cpu.simd import Value, Variable, View, full, lanes, reshaped, target
from tilewright.spec import ceil_div


class Group(NamedTuple):
    """32 weights of each lane's row. Each is a code times its block's scale, plus its block's offset."""

    quads: list[Value]
    scales: list[Value]
    offsets: list[Value]


def has_signed_codes(layout: Layout) -> bool:
    """Codes past 127 are made signed, where `dot_bytes` needs that."""
    element = layout.format.element
    return (element.bits == 8 or bool(element.table)) and "avx512vnni" not in target().features


def groups_fetching_ahead(tile: Tile, layout: Layout, ahead: View) -> Iterator[Value]:
    """The tile's groups. Each fetches its share of the tile `ahead`."""
    step = ceil_div(lanes() * layout.row_words, layout.width // GROUP)
    for group in tile.groups():
        for word in range(0, step, CACHE_LINE // 4):
            ahead.prefetch(group * step + word, level=2)
        yield group


def read_group(tile: Tile, layout: Layout, group: Value) -> Group:
    quads, factors, shift = tile.quads(group), tile.factors(group), 128 * has_signed_codes(layout)
    offsets = [scale * (shift - zero_point) if least is None else -least for scale, zero_point, least in factors]
    return Group([quad ^ 0x80808080 for quad in quads] if shift else quads, [each.scale for each in factors], offsets)


def add_products(totals: list[list[Variable]], rows: list[View], groups: list[Group], layout: Layout) -> None:
    """`totals[i][j] += rows[i] @ groups[j]`, where each of `rows` starts at its group."""
    size, is_signed = 8 // layout.blocks, has_signed_codes(layout)
    for block, sum_at in enumerate(SUMS[layout.blocks]):
        sums = [[full(0, "int32", lanes()) for _ in groups] for _ in rows]
        for quad in range(block * size, (block + 1) * size):
            for row, own in zip(rows, sums, strict=True):
                codes = full(reshaped(row, "int32", 8)[quad], "int32", lanes())
                own[:] = [dot_bytes(a, b.quads[quad], codes, is_signed) for a, b in zip(own, groups, strict=True)]
        for row, own, own_totals in zip(rows, sums, totals, strict=True):
            for group, each, total in zip(groups, own, own_totals, strict=True):
                part = fma(each.to("float32"), group.scales[block] * row[SCALE], total.value)
                total.value = fma(group.offsets[block], row[sum_at], part)
