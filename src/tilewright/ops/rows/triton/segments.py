"""A segmented sum of the source rows that name the same row of a table: float32, in a fixed order, with no atomics.

A stable sort makes each target's sources a segment. Its first position, the head, sums it and owns the table's row.
So that a hot row does not serialise the launch, sorted positions are cut into chunks, and chunks into groups. Where a
segment crosses into a chunk, its part there is summed beforehand into that chunk's carry, and likewise its carries
into a group's. A head then adds at most CHUNK rows, CHUNK chunk carries, and one carry for every CHUNK² rows. Time and
memory do not depend on the size of the table, and nothing waits for the host.

To use it, call `segments_of`, and launch a program for every BLOCK_M indices with `*segments.arguments` and
`**segments.constants`. The kernel calls `segment_heads` and then `segment_sums`, which only reads, and so may be
called any number of times. A kernel that needs each sum only once can instead walk the positions, and end with
`add_carries`, as `add_segments_kernel` does.

Kernels that have no launch to spare for carries split a long segment by columns, with `add_in_slices`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.contract import ADD_FAULT
from tilewright.ops.rows.triton.gather import Tile
from tilewright.ops.rows.triton.indices import indices_of
from tilewright.ops.rows.triton.sort import sort_indices
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Segments(NamedTuple):
    # src, keys, spans, order, chunk_carries, group_carries, count. The kernel should not specialise on `count`.
    arguments: tuple[torch.Tensor | int, ...]
    # WIDTH, SRC_STRIDE, CHUNK, UNROLL
    constants: dict[str, int]


class SegmentConfig(NamedTuple):
    chunk: int
    unroll: int  # how many 16-bit rows a head loads at once; half as many of 32 bits
    max_registers: int  # for each of a head's threads; 0 leaves it to the compiler
    carry_unroll: int  # the same two, while carries are summed
    carry_max_registers: int


@launch_rule("triton.segments")
def segment_config(width: int) -> SegmentConfig:
    # Tiles of several rows, and rows with no vectorised loads, would spill under these limits.
    max_registers, carry_max_registers = (80, 128) if width > 256 and width % 8 == 0 else (0, 0)
    return SegmentConfig(
        chunk=32, unroll=4, max_registers=max_registers, carry_unroll=8, carry_max_registers=carry_max_registers
    )


def segment_tile(width: int) -> Tile:
    """Few positions to a program, because all of them wait for the longest segment among them."""
    block_n = min(next_power_of_two(width), 1024)
    return Tile(block_n, block_m=clamp(512 // block_n, 1, 32), num_warps=2 if block_n == 1024 else 1)


def with_max_registers(device: torch.device, max_registers: int) -> dict[str, int]:
    """Caps a thread's registers. Left alone, ptxas saves a few by loading a row at a time."""
    return {"maxnreg": max_registers} if max_registers and target_of(device).capability else {}


carries_config = launch_rule("triton.carries")(segment_tile)


@triton.jit
def segment_heads(
    keys: tl.tensor, spans: tl.tensor, order: tl.tensor, count: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each sorted position: its int64 row of the table, its segment's length, and its row of `src`.

    The length is 0 unless the position is a head. The three loads are independent, so a segment of one row costs a
    single trip to memory before its data is loaded.
    """
    inside = positions < count
    rows = tl.load(keys + positions, mask=inside, other=0)
    lengths = tl.load(spans + positions, mask=inside, other=0)
    first_src = tl.load(order + positions, mask=inside, other=0)
    return rows.to(tl.int64), tl.maximum(lengths, 0), first_src


@triton.jit
def segment_sums(
    sources: tl.tuple,
    positions: tl.tensor,
    lengths: tl.tensor,
    first_src: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The segments' float32 sums, `(BLOCK_M, BLOCK_N)`. Zero where a position is no head, or past WIDTH."""
    src, order, chunk_carries, group_carries = sources
    acc = load_float(src + first_src * SRC_STRIDE + columns, (lengths > 0) & (columns < WIDTH))
    if tl.max(lengths) > 1:
        ends = positions + lengths
        own_end = tl.minimum(ends, (positions // CHUNK + 1) * CHUNK)
        acc = add_rows(acc, src, order, positions + 1, own_end, columns, WIDTH, SRC_STRIDE, UNROLL)
        acc = add_carries(acc, chunk_carries, group_carries, positions, ends, columns, WIDTH, CHUNK, UNROLL)
    return acc


@triton.jit
def add_carries(
    acc: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """`acc` plus what segments that stop at `ends` have past the chunks of `positions`, where their heads are."""
    chunk, group = positions // CHUNK + 1, positions // (CHUNK * CHUNK) + 1
    chunk_end = tl.minimum((ends + CHUNK - 1) // CHUNK, group * CHUNK)
    acc = add_rows(acc, chunk_carries, None, chunk, chunk_end, columns, WIDTH, WIDTH, UNROLL)
    group_end = (ends + CHUNK * CHUNK - 1) // (CHUNK * CHUNK)
    return add_rows(acc, group_carries, None, group, group_end, columns, WIDTH, WIDTH, UNROLL)


@triton.jit
def add_rows(
    acc: tl.tensor,
    source: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """`acc` plus rows `start:end` of `source`, or the rows that `order[start:end]` names."""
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
            mask = (done + step < lengths) & (columns < WIDTH)
            values += (tl.load(source + rows[step] * STRIDE + columns, mask=mask, other=0.0),)
        batch = values[0].to(tl.float32)
        for step in tl.static_range(1, STEP):
            batch += values[step].to(tl.float32)
        acc += batch
    return acc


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
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums up to CHUNK rows of `source`, each standing for COVERS positions. A needless carry is not written."""
    parts = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    positions = parts * (CHUNK * COVERS)
    wait_for_inputs(USE_PDL)
    remaining = tl.maximum(-tl.load(spans + positions, mask=positions < count, other=0), 0).to(tl.int64)
    end = parts * CHUNK + tl.minimum((remaining + COVERS - 1) // COVERS, CHUNK)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    acc = add_rows(acc, source, order, parts * CHUNK, end, columns, WIDTH, STRIDE, UNROLL)
    tl.store(carries + parts * WIDTH + columns, acc, mask=(remaining > 0) & (columns < WIDTH))


@triton.jit
def add_in_slices(
    src: tl.tensor,
    order: tl.tensor,
    length: tl.tensor,
    target: tl.tensor,
    first_column: tl.tensor,
    end_column: tl.tensor,
    num_programs: tl.tensor,
    SRC_STRIDE: tl.constexpr,
    DST_COLUMN_STRIDE: tl.constexpr,
    SLICE_N: tl.constexpr,
    SLICE_M: tl.constexpr,
) -> None:
    """Adds the rows that `order[:length]` names to the row at `target`: one in every `num_programs` slices of it.

    A slice is narrow, so that hundreds of its rows load at once. Programs share no sum, so none waits for another.
    """
    lanes = tl.arange(0, SLICE_M)[:, None]
    for part in range(tl.cdiv(end_column - first_column, num_programs * SLICE_N)):
        columns = first_column + part * num_programs * SLICE_N + tl.arange(0, SLICE_N)[None, :]
        place, inside = target + columns.to(tl.int64) * DST_COLUMN_STRIDE, columns < end_column
        old, acc = load_float(place, inside), tl.zeros((SLICE_M, SLICE_N), tl.float32)
        rows = tl.load(order + lanes, mask=lanes < length, other=0)
        for done in range(0, length, SLICE_M):
            values = tl.load(src + rows * SRC_STRIDE + columns, mask=(done + lanes < length) & inside, other=0.0)
            rows = tl.load(order + done + SLICE_M + lanes, mask=done + SLICE_M + lanes < length, other=0)
            acc += values.to(tl.float32)
        store_float(place, old + tl.sum(acc, axis=0, keep_dims=True), inside)


def segments_of(
    src: torch.Tensor, idx: torch.Tensor, rows: int, row_map: torch.Tensor | None = None, fault: Fault = ADD_FAULT
) -> Segments:
    """Sort `src`, `(*idx.shape, width)`, by the row that each index names in a table of `rows` rows.

    Index -1 belongs to no segment. Nor does a bad one, which flags `fault`.
    """
    count, width, pdl = idx.numel(), src.shape[-1], with_pdl(src.device)
    keys, spans, order = sort_indices(indices_of(idx, rows, row_map), fault)

    src, stride = as_rows(src)
    config, tile = segment_config(width), carries_config(width)
    chunk = config.chunk
    blocks = ceil_div(width, tile.block_n)

    def carries_of(
        source: torch.Tensor, source_order: torch.Tensor | None, source_stride: int, covers: int
    ) -> torch.Tensor:
        parts = ceil_div(count, chunk * covers)
        carries = new_output(src, (parts, width), torch.float32)
        # No segment crosses into the first part.
        launch(
            carries_kernel, ceil_div(parts, tile.block_m) * blocks if parts > 1 else 0,
            source, source_order, spans, carries, count,
            WIDTH=width, STRIDE=source_stride, CHUNK=chunk, COVERS=covers, UNROLL=config.carry_unroll,
            BLOCKS_N=blocks, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, num_warps=tile.num_warps,
            **with_max_registers(src.device, config.carry_max_registers), **pdl,
        )  # fmt: skip
        return carries

    chunk_carries = carries_of(src, order, stride, 1)
    group_carries = carries_of(chunk_carries, None, width, chunk)
    return Segments(
        (src, keys, spans, order, chunk_carries, group_carries, count),
        {"WIDTH": width, "SRC_STRIDE": stride, "CHUNK": chunk, "UNROLL": config.unroll},
    )
