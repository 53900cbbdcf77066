"""dweight[e] = Σ dy[r].T @ x[r], over the rows r of expert e

The tiles of the gradient are dealt out in turn to as many programs as run at once. For each tile, a program walks all
its expert's rows in order, so there are no atomics, and an expert with no rows gets zeros. An expert has few rows, so
all of a program's tiles share one loop, and the next one's loads are in flight while this one is stored.
Both operands are sorted by expert. The forward pass has reported bad offsets; here they are only kept in range.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe import triton_plans
from tilewright.ops.moe.triton_descriptors import can_describe, describe_rows, describe_stack, left_and_right, load_rows
from tilewright.ops.moe.triton_operands import ALIGNMENT, padded
from tilewright.ops.moe.triton_tiles import add_product
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import rounded, store_float
from tilewright.spec import ceil_div, clamp, next_power_of_two

_ALIGNMENT = tl.constexpr(ALIGNMENT)


class Plan(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    programs: int
    described: bool  # if the operands allow it


@launch_rule("triton.moe_weight_gradient")
def plan(target: Target, itemsize: int, outs: int, ins: int, is_aligned: bool) -> Plan:
    if itemsize == 4:
        best = Plan(64, 64, 32, 4, 3 if target.capability else 2, 4 * target.processors, described=False)
    elif target.is_hopper and is_aligned:
        best = Plan(128, 256, 64, 8, 4, target.processors, described=True)
    else:
        best = Plan(128, 128, 32, 8, 4 if target.capability else 2, 2 * target.processors, described=False)
    rows, columns = clamp(next_power_of_two(outs), 16, best.rows), clamp(next_power_of_two(ins), 32, best.columns)
    return best._replace(rows=rows, columns=columns, warps=best.warps if rows * columns >= 128 * 128 else 4)


@triton.jit
def _offsets_of(offsets: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An expert past the last has no rows."""
    return tl.load(offsets + tl.minimum(expert, EXPERTS)), tl.load(offsets + tl.minimum(expert + 1, EXPERTS))


@triton.jit
def _in_range(first: tl.tensor, end: tl.tensor, row_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.minimum(tl.maximum(first, 0), row_count)
    return first.to(tl.int32), tl.minimum(tl.maximum(end, first), row_count).to(tl.int32)


@triton.jit
def _load_step(
    x: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if stride is None:
        tile = load_rows(x, start, end, column)
    else:
        lanes, columns = tl.arange(0, STEP)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        mask = (lanes < end - start) & (columns < (WIDTH + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)
        tile = tl.load(x + (start.to(tl.int64) + lanes) * stride + columns, mask=mask, other=0.0)
    return tile


@triton.jit
def _store_tile(
    dweight: tl.tensor,
    expert_stride: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
) -> None:
    if expert_stride is None:
        dweight.store([expert, row, column], rounded(tile, dweight.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        outs, ins = row + tl.arange(0, tile.shape[0])[:, None], column + tl.arange(0, tile.shape[1])[None, :]
        dweight += expert.to(tl.int64) * expert_stride
        store_float(dweight + outs.to(tl.int64) * INS + ins, tile, (outs < OUTS) & (ins < INS))


@triton.jit(do_not_specialize=["row_count"])
def moe_weight_gradient(
    offsets: tl.tensor,
    # Each of these three is a pointer with its stride, or a descriptor with None.
    dy: tl.tensor,
    dy_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    dweight: tl.tensor,
    expert_stride: tl.tensor,
    row_count: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (INS + COLUMNS - 1) // COLUMNS
    TILES: tl.constexpr = (OUTS + ROWS - 1) // ROWS * ACROSS
    wait_for_inputs(CHAINED)
    tile, programs = tl.program_id(0), tl.num_programs(0)
    experts = tl.arange(0, BLOCK)
    firsts, ends = _in_range(*_offsets_of(offsets, experts, EXPERTS), row_count)
    dealt = tl.cdiv((experts + 1) * TILES - tile, programs) - tl.cdiv(experts * TILES - tile, programs)
    steps = tl.where(experts < EXPERTS, dealt * tl.maximum(tl.cdiv(ends - firsts, STEP), 1), 0)

    start, end = _in_range(*_offsets_of(offsets, tile // TILES, EXPERTS), row_count)
    next_first, next_end = _offsets_of(offsets, (tile + programs) // TILES, EXPERTS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(tl.sum(steps)):
        expert, row, column = tile // TILES, tile % TILES // ACROSS * ROWS, tile % ACROSS * COLUMNS
        a = _load_step(dy, dy_stride, start, end, row, OUTS, STEP, ROWS)
        b = _load_step(x, x_stride, start, end, column, INS, STEP, COLUMNS)
        is_last = end - start <= STEP
        # No branch here: Triton would then issue the loads ahead of the product, and the matrix units would wait.
        tile += tl.where(is_last, programs, 0)
        next_first, next_end = _in_range(next_first, next_end, row_count)
        start, end = tl.where(is_last, next_first, start + STEP), tl.where(is_last, next_end, end)
        next_first, next_end = _offsets_of(offsets, (tile + programs) // TILES, EXPERTS)
        total = add_product(a.T, b, total, PRECISION)
        if is_last:
            left, right = left_and_right(total)
            _store_tile(dweight, expert_stride, expert, row, column, left, OUTS, INS)
            _store_tile(dweight, expert_stride, expert, row, column + COLUMNS // 2, right, OUTS, INS)
            total = tl.zeros((ROWS, COLUMNS), tl.float32)


def weight_gradient(dy: torch.Tensor, x: torch.Tensor, offsets: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Only the shape and dtype of `weight` are used."""
    dweight, row_count = new_output(weight, weight.shape), len(x)
    num_experts, outs, ins = dweight.shape
    dy, x = padded(dy), padded(x)
    itemsize, precision = triton_plans.operand_format(dy, x)
    is_aligned = dweight.dtype == x.dtype and can_describe(dy, x, dweight)
    rows, columns, step, warps, stages, programs, described = plan(target_of(x.device), itemsize, outs, ins, is_aligned)
    operands: tuple[object, ...] = dy, dy.stride(0), x, x.stride(0), dweight, dweight.stride(0)
    if described:
        results = describe_stack(dweight, rows, columns // 2)
        operands = describe_rows(dy, step, rows), None, describe_rows(x, step, columns), None, results, None
    launch(
        moe_weight_gradient, min(programs, num_experts * ceil_div(outs, rows) * ceil_div(ins, columns)),
        offsets.contiguous(), *operands, row_count,
        EXPERTS=num_experts, OUTS=outs, INS=ins, PRECISION=precision, BLOCK=next_power_of_two(num_experts),
        ROWS=rows, COLUMNS=columns, STEP=step, num_warps=warps, num_stages=stages, **chained(x.device),
    )  # fmt: skip
    return dweight
