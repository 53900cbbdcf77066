"""The squared norm of a gradient, once its duplicates are merged.

A program sums the runs that start at a few sorted positions, and writes only the sum of their squares.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.triton.segments import run_heads, run_sums, tile_for
from tilewright.ops.sparse_optimizer.triton.gradient import runs_of
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

plan = launch_rule("triton.table_norm")(tile_for)


@triton.jit(do_not_specialize=["count", "id_step", "table_rows"])
def run_squares_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    count: tl.tensor,
    squares: tl.tensor,
    ids: tl.tensor,
    id_step: tl.tensor,
    table_rows: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    # The sort has dropped any entry that is out of range, and without it the norm would look plausible.
    rows = tl.load(ids + positions * id_step, mask=positions < count, other=0)
    is_bad = (positions < count) & ((rows < 0) | (rows >= table_rows))
    _, lengths, firsts = run_heads(keys, spans, order, count, positions)
    sums = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, columns,
                    WIDTH, SRC_STRIDE, CHUNK, UNROLL)  # fmt: skip
    sums = tl.where(is_bad, float("nan"), sums)
    tl.store(squares + tl.program_id(0), tl.sum(sums * sums))


def squared_norm(ids: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    (count, width), segments = values.shape, runs_of(ids, values, rows)
    tile = plan(width)
    blocks = ceil_div(width, tile.block)
    squares = new_output(values, (ceil_div(count, tile.rows) * blocks,), torch.float32)
    launch(
        run_squares_kernel, len(squares), *segments.arguments, squares, ids, ids.stride(0), rows, **segments.constants,
        BLOCKS=blocks, BLOCK=tile.block, ROWS=tile.rows, num_warps=tile.warps, **with_pdl(values.device),
    )  # fmt: skip
    return squares.sum()
