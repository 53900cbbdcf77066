"""out[t] = residual[t] + scale * Σ_k weights[t, k] * rows[slots[t, k]], in k order

A program owns a block of columns of TOKENS tokens, and asks for up to eight of each one's rows at once. Every byte
moves once. The backward pass sorts the routes by slot, so that a program owns a block of one row and meets the routes
to it in a fixed order, however many there are:  drows[r] = Σ weights[t, k] * dy[t];  dweights[t, k] = dy[t] · rows[r]
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.moe.contract import BAD_SLOT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_SLOT = tl.constexpr(BAD_SLOT.code)


class Plan(NamedTuple):
    block: int
    tokens: int
    warps: int


@launch_rule("triton.moe_combine")
def plan(width: int) -> Plan:
    block = min(next_power_of_two(width), 1024)
    return Plan(block, tokens=min(1024 // block, 64), warps=4)


class BackwardPlan(NamedTuple):
    block: int
    warps: int


@launch_rule("triton.moe_combine_backward")
def backward_plan(width: int) -> BackwardPlan:
    block = min(next_power_of_two(width), 4096)
    return BackwardPlan(block, warps=clamp(block // 512, 1, 8))


@triton.jit(do_not_specialize=["token_count", "row_count"])
def moe_combine_forward(
    rows: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    fault: tl.tensor,
    token_count: tl.tensor,
    row_count: tl.tensor,
    row_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    UNROLL: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) // COLUMN_BLOCKS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) % COLUMN_BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_tokens, in_columns = tokens < token_count, columns < WIDTH
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    # Flagged at the end: a store in the loop would hold back the loads after it.
    is_bad = tokens < 0
    for first in range(0, TOP_K, UNROLL):
        for step in tl.static_range(UNROLL):
            routes = tokens * TOP_K + first + step
            exists = in_tokens & (first + step < TOP_K)
            slot = tl.load(slots + routes, mask=exists, other=-1).to(tl.int64)
            is_kept = (slot >= 0) & (slot < row_count)
            is_bad |= ~is_kept & (slot != -1)
            term = load_float(rows + slot * row_stride + columns, is_kept & in_columns)
            if weights is not None:
                term *= load_float(weights + routes, is_kept)
            total += term
    total *= scale
    if residual is not None:
        total += load_float(residual + tokens * residual_stride + columns, in_tokens & in_columns)
    store_float(out + tokens * WIDTH + columns, total, in_tokens & in_columns)
    tl.store(fault + tl.zeros_like(tokens), _BAD_SLOT, mask=is_bad)


@triton.jit
def moe_combine_backward(
    rows: tl.tensor,
    weights: tl.tensor,
    dy: tl.tensor,
    sorted_routes: tl.tensor,
    bounds: tl.tensor,
    drows: tl.tensor,
    dweight_shares: tl.tensor,
    row_stride: tl.tensor,
    dy_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMN_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = (tl.program_id(0) // COLUMN_BLOCKS).to(tl.int64), tl.program_id(0) % COLUMN_BLOCKS
    columns = block * BLOCK + tl.arange(0, BLOCK)
    in_columns = columns < WIDTH
    values = load_float(rows + row * row_stride + columns, in_columns)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
        route = tl.load(sorted_routes + place)
        upstream = load_float(dy + route // TOP_K * dy_stride + columns, in_columns)
        total += tl.load(weights + route).to(tl.float32) * upstream
        tl.store(dweight_shares + route * COLUMN_BLOCKS + block, tl.sum(upstream * values))
    store_float(drows + row * WIDTH + columns, total, in_columns)


def sum_routes(
    rows: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Without `weights`, each route weighs 1. The result has residual's dtype, or without one, that of rows."""
    (row_count, width), top_k, token_count = rows.shape, slots.shape[-1], math.prod(slots.shape[:-1])
    out = new_output(rows if residual is None else residual, (*slots.shape[:-1], width))
    block, tokens, warps = plan(width)
    # Slots are checked even where there are no columns.
    column_blocks = max(ceil_div(width, block), 1)
    rows, row_stride = as_rows(rows)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    launch(
        moe_combine_forward, ceil_div(token_count, tokens) * column_blocks,
        rows, slots.contiguous(), None if weights is None else weights.contiguous(), residual, out, fault_flag(rows),
        token_count, row_count, row_stride, residual_stride, scale,
        WIDTH=width, TOP_K=top_k, UNROLL=clamp(top_k, 1, 8), COLUMN_BLOCKS=column_blocks, BLOCK=block, TOKENS=tokens,
        num_warps=warps,
    )  # fmt: skip
    return out


def forward(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    refuse_float64("moe_combine", rows, weights)
    return sum_routes(rows, slots, weights)


def backward(
    rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor, dy: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    row_count, width = rows.shape
    block, warps = backward_plan(width)
    column_blocks = ceil_div(width, block)
    sorted_slots, sorted_routes = slots.contiguous().flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_slots, torch.arange(row_count + 1, dtype=slots.dtype, device=slots.device))
    drows = new_output(rows, rows.shape)
    shares = new_output(rows, (*slots.shape, column_blocks), torch.float32).zero_()
    (rows, row_stride), (dy, dy_stride) = as_rows(rows), as_rows(dy)
    launch(
        moe_combine_backward, row_count * column_blocks,
        rows, weights.contiguous(), dy, sorted_routes, bounds, drows, shares, row_stride, dy_stride,
        WIDTH=width, TOP_K=max(slots.shape[-1], 1), COLUMN_BLOCKS=column_blocks, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    return drows, shares.sum(-1).to(weights.dtype)
