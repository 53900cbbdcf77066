"""out[t] = residual[t] + scale * Σ_k weights[t, k] * rows[slots[t, k]], in k order

A program owns a block of columns of BLOCK_TOKENS tokens, and loads up to eight of each one's rows at once. Every byte
moves once. A bad slot makes its token NaN. `moe` also adds its experts' biases here, and its shared expert.

The backward pass sorts the routes by slot, so that a program owns a block of one row and meets the routes to it in
a fixed order, however many there are:  drows[r] = Σ weights[t, k] * dy[t];  dweights[t, k] = dy[t] · rows[r]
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
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_BAD_SLOT = tl.constexpr(BAD_SLOT.code)
_REDUCE_BLOCK = 512


class Terms(NamedTuple):
    """More terms of the sum, all contiguous: a bias for each route's expert, and a row for each token, weighted."""

    experts: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    shared_rows: torch.Tensor | None = None
    shared_weights: torch.Tensor | None = None


class Config(NamedTuple):
    block: int
    block_tokens: int
    warps: int


@launch_rule("triton.moe_combine")
def config(width: int) -> Config:
    block = min(next_power_of_two(width), 1024)
    return Config(block, block_tokens=min(1024 // block, 64), warps=4)


class BackwardConfig(NamedTuple):
    block: int
    warps: int


@launch_rule("triton.moe_combine_backward")
def backward_config(width: int) -> BackwardConfig:
    block = min(next_power_of_two(width), 4096)
    return BackwardConfig(block, warps=clamp(block // 512, 1, 8))


@triton.jit(do_not_specialize=["token_count", "row_count"])
def moe_combine_forward(
    rows: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    bias: tl.tensor,
    shared_rows: tl.tensor,
    shared_weights: tl.tensor,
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
    BLOCK_TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tokens = (tl.program_id(0) // COLUMN_BLOCKS).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.program_id(0) % COLUMN_BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_tokens, in_columns = tokens < token_count, columns < WIDTH
    wait_for_inputs(USE_PDL)
    acc = tl.zeros((BLOCK_TOKENS, BLOCK), tl.float32)
    if shared_rows is not None:
        acc = load_float(shared_rows + tokens * WIDTH + columns, in_tokens & in_columns)
        if shared_weights is not None:
            acc *= load_float(shared_weights + tokens, in_tokens)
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
            if bias is not None:
                expert = tl.load(experts + routes, mask=exists, other=0).to(tl.int64)
                term += load_float(bias + expert * WIDTH + columns, is_kept & in_columns)
            if weights is not None:
                term *= load_float(weights + routes, is_kept)
            acc += term
    acc = tl.where(is_bad, float("nan"), acc * scale)
    if residual is not None:
        acc += load_float(residual + tokens * residual_stride + columns, in_tokens & in_columns)
    store_float(out + tokens * WIDTH + columns, acc, in_tokens & in_columns)
    if fault is not None:
        tl.store(fault + tl.zeros_like(tokens), _BAD_SLOT, mask=is_bad)


@triton.jit
def moe_combine_backward(
    rows: tl.tensor,
    weights: tl.tensor,
    dy: tl.tensor,
    sorted_routes: tl.tensor,
    bounds: tl.tensor,
    drows: tl.tensor,
    partials: tl.tensor,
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
    acc = tl.zeros((BLOCK,), tl.float32)
    for position in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
        route = tl.load(sorted_routes + position)
        upstream = load_float(dy + route // TOP_K * dy_stride + columns, in_columns)
        acc += tl.load(weights + route).to(tl.float32) * upstream
        tl.store(partials + route * COLUMN_BLOCKS + block, tl.sum(upstream * values))
    store_float(drows + row * WIDTH + columns, acc, in_columns)


@triton.jit(do_not_specialize=["route_count", "row_count"])
def moe_combine_reduce(
    slots: tl.tensor,
    partials: tl.tensor,
    dweights: tl.tensor,
    route_count: tl.tensor,
    row_count: tl.tensor,
    COLUMN_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds each route's partial sums, which only a route that is kept has."""
    routes = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + routes, mask=routes < route_count, other=-1).to(tl.int64)
    is_kept = (slot >= 0) & (slot < row_count)
    acc = tl.where(is_kept | (slot == -1), 0.0, float("nan"))
    for block in range(COLUMN_BLOCKS):
        acc += load_float(partials + routes * COLUMN_BLOCKS + block, is_kept)
    store_float(dweights + routes, acc, routes < route_count)


def sum_routes(
    rows: torch.Tensor,
    slots: torch.Tensor,
    weights: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    fault: torch.Tensor | None = None,
    terms: Terms | None = None,
) -> torch.Tensor:
    """Without `weights`, each route weighs 1. The result has residual's dtype, or without one, that of rows.

    Slots from our own sort need no `fault` flag: it has reported any bad expert.
    """
    (row_count, width), top_k, token_count = rows.shape, slots.shape[-1], math.prod(slots.shape[:-1])
    out = new_output(rows if residual is None else residual, (*slots.shape[:-1], width))
    block, block_tokens, warps = config(width)
    # Slots are checked even where there are no columns.
    column_blocks = max(ceil_div(width, block), 1)
    rows, row_stride = as_rows(rows)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    launch(
        moe_combine_forward, ceil_div(token_count, block_tokens) * column_blocks,
        rows, slots.contiguous(), None if weights is None else weights.contiguous(), *(terms or Terms()),
        residual, out, fault, token_count, row_count, row_stride, residual_stride, scale,
        WIDTH=width, TOP_K=top_k, UNROLL=clamp(top_k, 1, 8), COLUMN_BLOCKS=column_blocks, BLOCK=block,
        BLOCK_TOKENS=block_tokens, num_warps=warps, **with_pdl(rows.device),
    )  # fmt: skip
    return out


def combine_forward(rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    refuse_float64("moe_combine", rows, weights)
    return sum_routes(rows, slots, weights, fault=fault_flag(rows))


def combine_backward(
    rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor, dy: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    row_count, width = rows.shape
    block, warps = backward_config(width)
    column_blocks = ceil_div(width, block)
    slots = slots.contiguous()
    sorted_slots, sorted_routes = slots.flatten().sort(stable=True)
    bounds = torch.searchsorted(sorted_slots, torch.arange(row_count + 1, dtype=slots.dtype, device=slots.device))
    drows = new_output(rows, rows.shape)
    partials = new_output(rows, (*slots.shape, column_blocks), torch.float32)
    (rows, row_stride), (dy, dy_stride) = as_rows(rows), as_rows(dy)
    launch(
        moe_combine_backward, row_count * column_blocks,
        rows, weights.contiguous(), dy, sorted_routes, bounds, drows, partials, row_stride, dy_stride,
        WIDTH=width, TOP_K=max(slots.shape[-1], 1), COLUMN_BLOCKS=column_blocks, BLOCK=block, num_warps=warps,
    )  # fmt: skip
    dweights = new_output(weights, weights.shape)
    launch(
        moe_combine_reduce, ceil_div(slots.numel(), _REDUCE_BLOCK),
        slots, partials, dweights, slots.numel(), row_count, COLUMN_BLOCKS=column_blocks, BLOCK=_REDUCE_BLOCK,
    )  # fmt: skip
    return drows, dweights
