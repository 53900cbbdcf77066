"""The tile scheduler of the grouped GEMMs: cuts each expert's rows into tiles, on the device.

The table lists (expert, first row, end row) for each tile, so a GEMM's program finds its work with one load. The host
knows only an upper bound on the number of tiles; the spare entries are empty. Rows past offsets[-1] and before
offsets[0] are tiles of expert -1, which come last. There are fewer than 2^31 rows.

Bad offsets give no tiles at all. This kernel then fills the GEMM's output with NaN, so the GEMMs need no check.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.contract import BAD_OFFSETS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS.code)
_FILL_BLOCK = tl.constexpr(512)


class Config(NamedTuple):
    block_tiles: int
    warps: int


@launch_rule("triton.moe_tile_table")
def config(block_experts: int) -> Config:
    return Config(block_tiles=clamp(4096 // block_experts, 1, 32), warps=4)


@triton.jit
def _fill_with_nan(out: tl.tensor, size: tl.tensor) -> None:
    for block in range(tl.program_id(0), tl.cdiv(size, _FILL_BLOCK).to(tl.int32), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * _FILL_BLOCK + tl.arange(0, _FILL_BLOCK)
        store_float(out + at, tl.full((_FILL_BLOCK,), float("nan"), tl.float32), at < size)


@triton.jit(do_not_specialize=["row_count", "tile_count", "out_size"])
def moe_tile_table(
    offsets: tl.tensor,
    table: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    fault: tl.tensor,
    row_count: tl.tensor,
    tile_count: tl.tensor,
    out_size: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    # Two more runs of rows follow the experts': those past offsets[-1], and those before offsets[0].
    experts = tl.arange(0, BLOCK_EXPERTS)
    starts = tl.load(offsets + experts, mask=experts <= EXPERTS, other=0)
    ends = tl.load(offsets + tl.where(experts < EXPERTS, experts + 1, 0), mask=experts <= EXPERTS + 1, other=0)
    ends = tl.where(experts == EXPERTS, row_count, ends)
    is_bad = tl.max((starts > ends).to(tl.int32)) > 0
    starts, ends = tl.where(is_bad, 0, starts).to(tl.int32), tl.where(is_bad, 0, ends).to(tl.int32)

    counts = tl.cdiv(ends - starts, BLOCK_M)
    if tl.program_id(0) == 0:
        tl.store(totals, tl.sum(tl.where(experts < EXPERTS, counts, 0)))
        tl.store(totals + 1, tl.sum(counts))
        tl.store(totals + 2, 0)
    tiles = tl.program_id(0) * BLOCK_TILES + tl.arange(0, BLOCK_TILES)
    index = tiles[:, None] - (tl.cumsum(counts) - counts)[None, :]
    owns = (index >= 0) & (index < counts[None, :])
    first = starts[None, :] + index * BLOCK_M
    owner = tl.where(experts < EXPERTS, experts, -1)[None, :]
    entries, exists = table + 3 * tiles, tiles < tile_count
    tl.store(entries, tl.sum(tl.where(owns, owner, 0), axis=1), mask=exists)
    tl.store(entries + 1, tl.sum(tl.where(owns, first, 0), axis=1), mask=exists)
    tl.store(entries + 2, tl.sum(tl.where(owns, tl.minimum(first + BLOCK_M, ends[None, :]), 0), axis=1), mask=exists)
    if out is not None:  # noqa: SIM102 - the first test is made at compile time
        if is_bad:
            tl.store(fault, _BAD_OFFSETS)
            _fill_with_nan(out, out_size)


class Tiles(NamedTuple):
    table: torch.Tensor
    totals: torch.Tensor  # the number of the experts' tiles, that of all the tiles, and a counter at 0


class Groups:
    """Rows that are sorted by expert.

    The offsets are trusted if our own sort made them: they are valid, and nothing reads a row that no expert owns.
    Otherwise a GEMM gives zeros for such rows, and NaN everywhere if the offsets are bad.
    """

    def __init__(self, offsets: torch.Tensor, row_count: int, *, is_trusted: bool) -> None:
        self.offsets = offsets.contiguous()
        self.row_count = row_count
        self.is_trusted = is_trusted
        self.num_experts = offsets.shape[0] - 1
        # Coarse, so that launch rules give few variants.
        self.typical_rows = min(next_power_of_two(ceil_div(row_count, self.num_experts)), 256)
        self._tiles: dict[int, Tiles] = {}

    def part(self, first: int, end: int) -> "Groups":
        """The same rows, of which a GEMM writes only those of the experts from `first` up to `end`."""
        if self.is_trusted and end - first == self.num_experts:
            return self
        part = Groups(self.offsets[first : end + 1], self.row_count, is_trusted=True)
        part.typical_rows = self.typical_rows
        return part

    def tiles(self, block_m: int, out: torch.Tensor) -> Tiles:
        """For a GEMM that is about to write `out`. With trusted offsets, GEMMs of one `block_m` share a table."""
        if not self.is_trusted:
            return self._cut(block_m, out)
        if block_m not in self._tiles:
            self._tiles[block_m] = self._cut(block_m, None)
        return self._tiles[block_m]

    def check(self, out: torch.Tensor) -> None:
        """For a result that was made without `tiles`: fills it with NaN if the offsets are bad."""
        if not self.is_trusted:
            self._cut(128, out)

    def _cut(self, block_m: int, out: torch.Tensor | None) -> Tiles:
        tile_count = min(self.row_count, self.row_count // block_m + self.num_experts + 2)
        table, totals = (new_output(self.offsets, shape, torch.int32) for shape in ((tile_count, 3), (3,)))
        block_experts = next_power_of_two(self.num_experts + 2)
        block_tiles, warps = config(block_experts)
        fault, out_size = (None, 0) if out is None else (fault_flag(table), out.numel())
        launch(
            moe_tile_table, max(ceil_div(tile_count, block_tiles), 1),
            self.offsets, table, totals, out, fault, self.row_count, tile_count, out_size,
            EXPERTS=self.num_experts, BLOCK_M=block_m, BLOCK_EXPERTS=block_experts, BLOCK_TILES=block_tiles,
            num_warps=warps, **with_pdl(table.device),
        )  # fmt: skip
        return Tiles(table, totals)


@triton.jit
def find_tile(table: tl.tensor, TILES_N: tl.constexpr, GROUP_M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's expert, first row, end row and tile of N. The swizzle lets neighbours share operands in L2."""
    tile_m, tile_n = tl.swizzle2d(0, tl.program_id(0), tl.num_programs(0) // TILES_N, TILES_N, GROUP_M)
    entry = table + 3 * tile_m
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), tile_n


@triton.jit
def source_rows(tokens: tl.tensor, rows: tl.tensor, in_rows: tl.tensor) -> tl.tensor:
    """Where sorted `rows` lie in an operand. With `tokens`, row r lies at tokens[r]."""
    if tokens is not None:
        rows = tl.load(tokens + rows, mask=in_rows, other=0)
    return rows.to(tl.int64)
