"""Merges source rows that name the same row of a table: in float32, in a fixed order, with no wait for the host.

A stable sort brings equal targets together into runs. The first position of a run is its head, and only the head
works: it sums the run, and owns the table's row. So that a hot row does not serialise the launch, sorted positions
are cut into chunks, and chunks into groups. Where a run crosses into a chunk, its part there is summed beforehand
into that chunk's carry, and likewise its carries into a group's. A head then adds at most CHUNK rows, CHUNK chunk
carries, and one carry for every CHUNK² rows. Time and memory do not depend on the size of the table.

To use it, call `segments_of`, launch over `ceil_div(idx.numel(), ROWS)` tiles with `*segments.arguments` and
`**segments.constants`, and in the kernel, after `wait_for_inputs`:

    positions = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    rows, lengths, firsts = run_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        sums = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, columns,
                        WIDTH, SRC_STRIDE, CHUNK, UNROLL)
        # update table[rows, columns] under the mask (lengths > 0) & (columns < WIDTH)

`columns` is `(1, BLOCK)`. `run_sums` only reads, so it may be called for any columns, any number of times.
`triton_add.py` is a whole example, and `tile_for` gives a good BLOCK, ROWS and number of warps.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT
from tilewright.ops.rows.triton.sort import sorted_runs
from tilewright.ops.rows.triton.targets import indices_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Segments(NamedTuple):
    # src, keys, spans, order, chunk_carries, group_carries, count. The kernel should not specialise on `count`.
    arguments: tuple[torch.Tensor | int, ...]
    # WIDTH, SRC_STRIDE, CHUNK, UNROLL
    constants: dict[str, int]


class Tile(NamedTuple):
    block: int
    rows: int
    warps: int


class Plan(NamedTuple):
    chunk: int
    unroll: int  # how many 16-bit rows a head loads at once; half as many of 32 bits
    registers: int  # for each of a head's threads; 0 leaves it to the compiler
    carry_unroll: int  # the same two, while carries are summed
    carry_registers: int


@launch_rule("triton.segments")
def plan(width: int) -> Plan:
    # Tiles of several rows, and rows with no wide loads, would spill under these limits.
    registers, carry_registers = (80, 128) if width > 256 and width % 8 == 0 else (0, 0)
    return Plan(chunk=32, unroll=4, registers=registers, carry_unroll=8, carry_registers=carry_registers)


def tile_for(width: int) -> Tile:
    """Few positions to a program, because all of them wait for the longest run among them."""
    block = min(next_power_of_two(width), 1024)
    return Tile(block, rows=clamp(512 // block, 1, 32), warps=2 if block == 1024 else 1)


def with_registers(device: torch.device, registers: int) -> dict[str, int]:
    """The launch option that allows a thread this many. Left alone, ptxas saves a few by loading a row at a time."""
    return {"maxnreg": registers} if registers and target_of(device).capability else {}


carry_tile = launch_rule("triton.carries")(tile_for)


@triton.jit
def run_heads(
    keys: tl.tensor, spans: tl.tensor, order: tl.tensor, count: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each sorted position: its int64 row of the table, its run's length, and its row of `src`.

    The length is 0 unless the position is a head. The three loads are independent, so a run of one row costs a
    single trip to memory before its data is asked for.
    """
    inside = positions < count
    rows = tl.load(keys + positions, mask=inside, other=0)
    lengths = tl.load(spans + positions, mask=inside, other=0)
    firsts = tl.load(order + positions, mask=inside, other=0)
    return rows.to(tl.int64), tl.maximum(lengths, 0), firsts


@triton.jit
def run_sums(
    src: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    firsts: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The `(ROWS, BLOCK)` float32 sums of the runs. Zero where a position is no head, or a column is past WIDTH."""
    sums = load_float(src + firsts * SRC_STRIDE + columns, (lengths > 0) & (columns < WIDTH))
    if tl.max(lengths) > 1:
        ends = positions + lengths
        chunk = positions // CHUNK + 1
        own_end = tl.minimum(ends, chunk * CHUNK)
        sums = add_rows(sums, src, order, positions + 1, own_end, columns, WIDTH, SRC_STRIDE, UNROLL)
        group = positions // (CHUNK * CHUNK) + 1
        chunk_end = tl.minimum((ends + CHUNK - 1) // CHUNK, group * CHUNK)
        sums = add_rows(sums, chunk_carries, None, chunk, chunk_end, columns, WIDTH, WIDTH, UNROLL)
        group_end = (ends + CHUNK * CHUNK - 1) // (CHUNK * CHUNK)
        sums = add_rows(sums, group_carries, None, group, group_end, columns, WIDTH, WIDTH, UNROLL)
    return sums


@triton.jit
def add_rows(
    sums: tl.tensor,
    source: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """`sums` plus rows `start:end` of `source`, or the rows that `order[start:end]` names."""
    STEP: tl.constexpr = max(UNROLL * 16 // source.dtype.element_ty.primitive_bitwidth, 1)
    lengths = (end - start).to(tl.int32)
    for done in range(0, tl.max(lengths), STEP):
        # Indices, then rows, then sums: written in that order, more of the loads are in flight together.
        rows: tl.tuple = ()
        for step in tl.static_range(STEP):
            row = start + (done + step)
            if order is not None:
                row = tl.load(order + row, mask=done + step < lengths, other=0)
            rows += (row,)
        values: tl.tuple = ()
        for step in tl.static_range(STEP):
            live = (done + step < lengths) & (columns < WIDTH)
            values += (tl.load(source + rows[step] * STRIDE + columns, mask=live, other=0.0),)
        batch = values[0].to(tl.float32)
        for step in tl.static_range(1, STEP):
            batch += values[step].to(tl.float32)
        sums += batch
    return sums


@triton.jit(do_not_specialize=["count"])
def carries_kernel(
    source: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    carries: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    COVERS: tl.constexpr,
    UNROLL: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums up to CHUNK rows of `source`, each standing for COVERS positions. A carry that no run needs is unwritten."""
    parts = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    positions = parts * (CHUNK * COVERS)
    wait_for_inputs(USE_PDL)
    remaining = tl.maximum(-tl.load(spans + positions, mask=positions < count, other=0), 0).to(tl.int64)
    end = parts * CHUNK + tl.minimum((remaining + COVERS - 1) // COVERS, CHUNK)
    sums = add_rows(tl.zeros((ROWS, BLOCK), tl.float32), source, order, parts * CHUNK, end, columns,
                    WIDTH, STRIDE, UNROLL)  # fmt: skip
    tl.store(carries + parts * WIDTH + columns, sums, mask=(remaining > 0) & (columns < WIDTH))


def segments_of(
    src: torch.Tensor, idx: torch.Tensor, rows: int, row_map: torch.Tensor | None = None, fault: Fault = ADD_FAULT
) -> Segments:
    """Sort `src`, `(*idx.shape, width)`, by the row that each index names in a table of `rows` rows.

    Index -1 belongs to no run. Nor does a bad one, which flags `fault`.
    """
    count, width, pdl = idx.numel(), src.shape[-1], with_pdl(src.device)
    keys, spans, order = sorted_runs(indices_of(idx, rows, row_map), fault)

    src, stride = as_rows(src)
    settings, tile = plan(width), carry_tile(width)
    chunk = settings.chunk
    blocks = ceil_div(width, tile.block)

    def carries_of(source: torch.Tensor, through: torch.Tensor | None, source_stride: int, covers: int) -> torch.Tensor:
        parts = ceil_div(count, chunk * covers)
        carries = new_output(src, (parts, width), torch.float32)
        # No run crosses into the first part.
        launch(
            carries_kernel, ceil_div(parts, tile.rows) * blocks if parts > 1 else 0,
            source, through, spans, carries, count,
            WIDTH=width, STRIDE=source_stride, CHUNK=chunk, COVERS=covers, UNROLL=settings.carry_unroll,
            BLOCKS=blocks, BLOCK=tile.block, ROWS=tile.rows, num_warps=tile.warps,
            **with_registers(src.device, settings.carry_registers), **pdl,
        )  # fmt: skip
        return carries

    chunk_carries = carries_of(src, order, stride, 1)
    group_carries = carries_of(chunk_carries, None, width, chunk)
    return Segments(
        (src, keys, spans, order, chunk_carries, group_carries, count),
        {"WIDTH": width, "SRC_STRIDE": stride, "CHUNK": chunk, "UNROLL": settings.unroll},
    )
