"""Cuts each expert's rows into tiles, on the device, and holds what the tiled products share.

The table lists (expert, first row, end row) for each tile, so a product's program finds its work with one load. The
host knows only an upper bound on the number of tiles; the spare entries are empty. Rows past offsets[-1] and before
offsets[0] are tiles of expert -1, which come last. Bad offsets give no tiles at all. There are fewer than 2^31 rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.contract import BAD_OFFSETS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.numerics import dot
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS.code)


class TablePlan(NamedTuple):
    tiles: int
    warps: int


@launch_rule("triton.moe_tile_table")
def plan(block: int) -> TablePlan:
    return TablePlan(tiles=clamp(4096 // block, 1, 32), warps=4)


@triton.jit(do_not_specialize=["row_count", "tile_count"])
def moe_tile_table(
    offsets: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,
    fault: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    # Two more runs of rows follow the experts': those past offsets[-1], and those before offsets[0].
    experts = tl.arange(0, BLOCK)
    starts = tl.load(offsets + experts, mask=experts <= EXPERTS, other=0)
    ends = tl.load(offsets + tl.where(experts < EXPERTS, experts + 1, 0), mask=experts <= EXPERTS + 1, other=0)
    ends = tl.where(experts == EXPERTS, row_count, ends)
    is_bad = tl.max((starts > ends).to(tl.int32)) > 0
    tl.store(fault, _BAD_OFFSETS, mask=is_bad)
    starts, ends = tl.where(is_bad, 0, starts).to(tl.int32), tl.where(is_bad, 0, ends).to(tl.int32)

    counts = tl.cdiv(ends - starts, HEIGHT)
    if tl.program_id(0) == 0:
        tl.store(totals, tl.sum(tl.where(experts < EXPERTS, counts, 0)))
        tl.store(totals + 1, tl.sum(counts))
    tiles = tl.program_id(0) * TILES + tl.arange(0, TILES)
    index = tiles[:, None] - (tl.cumsum(counts) - counts)[None, :]
    owns = (index >= 0) & (index < counts[None, :])
    first = starts[None, :] + index * HEIGHT
    owner = tl.where(experts < EXPERTS, experts, -1)[None, :]
    entries, exists = table + 3 * tiles, tiles < tile_count
    tl.store(entries, tl.sum(tl.where(owns, owner, 0), axis=1), mask=exists)
    tl.store(entries + 1, tl.sum(tl.where(owns, first, 0), axis=1), mask=exists)
    tl.store(entries + 2, tl.sum(tl.where(owns, tl.minimum(first + HEIGHT, ends[None, :]), 0), axis=1), mask=exists)


class Groups:
    """Rows that are sorted by expert. Products whose tiles are equally high share one table."""

    def __init__(self, offsets: torch.Tensor, row_count: int) -> None:
        self.offsets = offsets.contiguous()
        self.row_count = row_count
        self.num_experts = offsets.shape[0] - 1
        # Coarse, so that launch rules give few variants.
        self.typical_rows = min(next_power_of_two(ceil_div(row_count, self.num_experts)), 256)
        self._tables: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def part(self, first: int, end: int) -> "Groups":
        """The same rows, of which only the experts from `first` up to `end` own any."""
        part = Groups(self.offsets[first : end + 1], self.row_count)
        part.typical_rows = self.typical_rows
        return part

    def table(self, height: int) -> torch.Tensor:
        return self._cut(height)[0]

    def tile_count(self, height: int) -> torch.Tensor:
        """Two numbers on the device: the experts' tiles, and all the tiles."""
        return self._cut(height)[1]

    def _cut(self, height: int) -> tuple[torch.Tensor, torch.Tensor]:
        if height not in self._tables:
            tile_count = min(self.row_count, self.row_count // height + self.num_experts + 2)
            table, totals = (new_output(self.offsets, shape, torch.int32) for shape in ((tile_count, 3), (2,)))
            block = next_power_of_two(self.num_experts + 2)
            tiles, warps = plan(block)
            launch(
                moe_tile_table, max(ceil_div(tile_count, tiles), 1),
                self.offsets, table, totals, fault_flag(table), self.row_count, tile_count,
                EXPERTS=self.num_experts, HEIGHT=height, BLOCK=block, TILES=tiles, num_warps=warps,
                **with_pdl(table.device),
            )  # fmt: skip
            self._tables[height] = table, totals
        return self._tables[height]


@triton.jit
def banded(
    program: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's place in a grid of tiles. Neighbours cover a band of BAND rows, and so share both operands in L2."""
    top = program // (BAND * WIDTH) * BAND
    band = tl.minimum(height - top, BAND)
    within = program % (BAND * WIDTH)
    return top + within % band, within // band


@triton.jit
def find_tile(table: tl.tensor, COLUMN_TILES: tl.constexpr, BAND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's expert, first row, end row and tile of columns."""
    tile, column_tile = banded(tl.program_id(0), tl.num_programs(0) // COLUMN_TILES, COLUMN_TILES, BAND)
    entry = table + 3 * tile
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), column_tile


@triton.jit
def source_rows(routes: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Where sorted `rows` lie in an operand. With `routes`, row r lies at routes[r] // TOP_K."""
    if routes is not None:
        rows = tl.load(routes + rows, mask=in_rows, other=0) // TOP_K
    return rows.to(tl.int64)


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if a.dtype != b.dtype:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return dot(a, b, total, PRECISION)


@triton.jit
def tile_product(
    x_rows: tl.tensor,
    in_rows: tl.tensor,
    weight_rows: tl.tensor,
    in_columns: tl.tensor,
    weight_step: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """x @ weight.T in float32, given a pointer to each row of both. Elements of x's rows are adjacent."""
    lanes = tl.arange(0, STEP)
    x_tile = x_rows[:, None] + lanes[None, :]
    weight_tile = weight_rows[None, :] + lanes.to(tl.int64)[:, None] * weight_step
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, DEPTH, STEP):
        x_mask, weight_mask = in_rows[:, None], in_columns[None, :]
        if DEPTH % STEP != 0:
            x_mask &= (lanes < DEPTH - start)[None, :]
            weight_mask &= (lanes < DEPTH - start)[:, None]
        a, b = tl.load(x_tile, mask=x_mask, other=0.0), tl.load(weight_tile, mask=weight_mask, other=0.0)
        total = add_product(a, b, total, PRECISION)
        x_tile += STEP
        weight_tile += STEP * tl.cast(weight_step, tl.int64)
    return total
