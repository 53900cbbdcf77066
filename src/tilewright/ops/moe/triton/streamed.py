"""out[r] = x[r] @ weight[e].T, for the expert e that owns row r: the product of `triton_grouped.py`, for many rows

The tiles are dealt out in turn to one program on each processor. All of a program's tiles share one pipeline, so the
next one's loads are in flight while this one is stored, and the store drains while the next is multiplied. x may hold
a row for each token, and be gathered. Everything else is copied by descriptor, and so must be aligned.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton.descriptors import (
    can_describe,
    describe_rows,
    describe_stack,
    left_and_right,
    load_rows,
    store_rows,
)
from tilewright.ops.moe.triton.tiles import Groups, source_rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import dot
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import clamp, next_power_of_two


class Plan(NamedTuple):
    enabled: bool
    rows: int
    columns: int
    step: int
    warps: int
    stages: int


@launch_rule("triton.moe_streamed")
def plan(target: Target, itemsize: int, rows: int, width: int) -> Plan:
    enabled = target.is_hopper and itemsize == 2 and rows >= 64
    return Plan(enabled, 128, clamp(next_power_of_two(width), 64, 256), 64, warps=8, stages=4)


@triton.jit
def moe_streamed_product(
    table: tl.tensor,
    tile_count: tl.tensor,
    x: tl.tensor,  # a descriptor, unless it is gathered
    tokens: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TURNED: tl.constexpr,
    ZERO_UNOWNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    wait_for_inputs(USE_PDL)
    tiles = tl.load(tile_count + (1 if ZERO_UNOWNED else 0)) * ACROSS
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        entry, column = table + 3 * (tile // ACROSS), tile % ACROSS * COLUMNS
        expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        # A tile that no expert owns loads zeros for both operands.
        owned_end = tl.where(expert < 0, first, end)
        if tokens is not None:
            in_rows = tl.arange(0, ROWS) < owned_end - first
            x_rows = x + source_rows(tokens + first, tl.arange(0, ROWS), in_rows, 1)[:, None] * x_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, DEPTH, STEP):
            if tokens is None:
                a = load_rows(x, first, owned_end, start)
            else:
                lanes = start + tl.arange(0, STEP)[None, :]
                a = tl.load(x_rows + lanes, mask=in_rows[:, None] & (lanes < DEPTH), other=0.0)
            if TURNED:
                b = weight.load([expert, start, column]).reshape(STEP, COLUMNS)
            else:
                b = weight.load([expert, column, start]).reshape(COLUMNS, STEP).T
            total = dot(a, b, total, "ieee")
        left, right = left_and_right(total)
        store_rows(out, first, end, column, left)
        store_rows(out, first, end, column + COLUMNS // 2, right)


def suits(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, groups: Groups) -> bool:
    return (
        plan(target_of(x.device), x.element_size(), groups.typical_rows, out.shape[1]).enabled
        and x.dtype == weight.dtype
        and can_describe(x, out)
        and (can_describe(weight) or can_describe(weight.mT))
    )


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    out: torch.Tensor,
    groups: Groups,
    tokens: torch.Tensor | None,
    zero_unowned: bool,
) -> None:
    _, width, depth = weight.shape
    target, is_turned = target_of(x.device), weight.stride(2) != 1
    _, rows, columns, step, warps, stages = plan(target, x.element_size(), groups.typical_rows, width)
    source = (describe_rows(x, rows, step), None, None) if tokens is None else (x, tokens, x.stride(0))
    weights = describe_stack(weight.mT, step, columns) if is_turned else describe_stack(weight, columns, step)
    launch(
        moe_streamed_product, target.num_sms,
        groups.table(rows), groups.tile_count(rows), *source, weights, describe_rows(out, rows, columns // 2),
        WIDTH=width, DEPTH=depth, TURNED=is_turned, ZERO_UNOWNED=zero_unowned, ROWS=rows, COLUMNS=columns, STEP=step,
        num_warps=warps, num_stages=stages, **with_pdl(x.device),
    )  # fmt: skip
