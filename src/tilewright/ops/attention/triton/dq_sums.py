"""The kernels before and after hopper_backward.py's single pass, which adds up dq in float32.

A *cell* is TILE queries of one head. It has a tile of sums, whose elements lie in the order in which a warpgroup holds
them, and a count of the terms that are in them. The first term is stored, so only the counts need clearing.
"""

import triton
import triton.language as tl

from tilewright.ops.attention.triton.operands import stride_names
from tilewright.ops.attention.triton.tiles import LOG2_E, addresses, has_nan, load_rows, operand

TILE = tl.constexpr(64)
# The counters are whether a gradient has a NaN, the work tiles claimed, and then each cell's terms.
SAW_NAN, CLAIMED, TERMS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def cell_of(
    batch_idx: tl.tensor, head: tl.tensor, tile: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    return (batch_idx * tl.cdiv(tokens, TILE) + tile) * HEADS + head


@triton.jit
def _own_rows(tokens: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The batch index, head and tokens of the cell whose number is this program's."""
    tiles, tile = tl.cdiv(tokens, TILE), tl.program_id(0) // HEADS
    return (tile // tiles).to(tl.int64), tl.program_id(0) % HEADS, tile % tiles * TILE + tl.arange(0, TILE)


@triton.jit(do_not_specialize=[*stride_names("dout"), "tokens"])
def prepare_cells(
    row_stats: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    dout: tl.tensor,
    dout_batch_stride: tl.tensor,
    dout_stride: tl.tensor,
    dout_head_stride: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    OUT_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Clears the counters, and leaves `row_stats` as `attention_dq` does."""
    batch_idx, head, token = _own_rows(tokens, HEADS)
    at, exists = (batch_idx * tokens + token) * HEADS + head, token < tokens
    dout = operand(dout, dout_batch_stride, dout_stride, dout_head_stride, 8)
    douts = load_rows((addresses(dout, batch_idx, token, head), exists), 0, OUT_DIM, BLOCK_D)
    outs = load_rows((out + at * OUT_DIM, exists), 0, OUT_DIM, BLOCK_D)
    lses = tl.load(lse + at, mask=exists, other=0.0) * LOG2_E
    deltas = tl.sum(outs.to(tl.float32) * douts.to(tl.float32), axis=1)
    if dlse is not None:
        deltas -= tl.load(dlse + at, mask=exists, other=0.0)
    by_head = (batch_idx * HEADS + head) * tokens + token
    tl.store(row_stats + 2 * by_head, lses, mask=exists)
    tl.store(row_stats + 2 * by_head + 1, tl.where(lses == -float("inf"), 0.0, deltas), mask=exists)
    tl.store(counters + TERMS + tl.program_id(0), 0)
    if tl.program_id(0) == 0:
        tl.store(counters + tl.arange(0, TERMS), 0)


@triton.jit(do_not_specialize=["tokens"])
def finish_cells(
    dq: tl.tensor,
    sums: tl.tensor,
    counters: tl.tensor,
    tokens: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    QK_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    batch_idx, head, token = _own_rows(tokens, HEADS)
    flat = tl.load(sums + tl.program_id(0).to(tl.int64) * (TILE * BLOCK_D) + tl.arange(0, TILE * BLOCK_D))
    flat = tl.where(tl.load(counters + TERMS + tl.program_id(0)) > 0, flat * scale, 0.0)
    by_thread = flat.to(dq.dtype.element_ty).reshape(BLOCK_D // 8, 4, 8, 4, 2, 2)
    tile = by_thread.permute(1, 4, 2, 0, 3, 5).reshape(TILE, BLOCK_D)
    at, channels = ((batch_idx * tokens + token) * HEADS + head) * QK_DIM, tl.arange(0, BLOCK_D)[None, :]
    tl.store(dq + at[:, None] + channels, tile, mask=(token < tokens)[:, None] & (channels < QK_DIM))
    tl.store(counters + SAW_NAN, 1, mask=has_nan(flat))
