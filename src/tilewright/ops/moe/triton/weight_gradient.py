"""dweight[e] = Σ dy[r].T @ x[r], over the rows r of expert e

The tiles of the gradient are dealt out in turn to the programs. For each tile, a program walks all its expert's rows
in order, so there are no atomics, and an expert with no rows gets zeros. An expert has few rows, so all of a program's
tiles share one pipeline, and the next one's loads are in flight while this one is stored.

One operand may hold a row for each token, and be gathered. That one goes on the left, which is a tile's narrow side;
if it is x, the tile is stored turned. The forward pass has reported bad offsets; here they are only kept in range.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.triton import config as triton_plans
from tilewright.ops.moe.triton.descriptors import can_describe, describe_rows, describe_stack, left_and_right, load_rows
from tilewright.ops.moe.triton.operands import ALIGNMENT, padded
from tilewright.ops.moe.triton.tiles import add_product
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.numerics import rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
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
def plan(target: Target, itemsize: int, experts: int, height: int, width: int, is_aligned: bool) -> Plan:
    if itemsize == 4:
        # These tiles are slow, so a last, part-filled turn of them would cost more than further programs do.
        best = Plan(64, 64, 32, 4, 3 if target.capability else 2, 32 * target.num_sms, described=False)
        if experts * ceil_div(height, 64) * ceil_div(width, 64) < target.num_sms:
            # No two programs share a tile, so only smaller tiles and more warps can fill the device.
            return best._replace(rows=32, columns=32, step=64, warps=8)
    elif target.is_hopper and is_aligned:
        best = Plan(128, 256, 64, 8, 4, target.num_sms, described=True)
    else:
        best = Plan(128, 128, 32, 8, 4 if target.capability else 2, 2 * target.num_sms, described=False)
    rows, columns = clamp(next_power_of_two(height), 16, best.rows), clamp(next_power_of_two(width), 32, best.columns)
    return best._replace(rows=rows, columns=columns, warps=best.warps if rows * columns >= 128 * 128 else 4)


@triton.jit
def _load_padded(
    x: tl.tensor, rows: tl.tensor, in_rows: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    PADDED: tl.constexpr = (WIDTH + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    columns, mask = column + tl.arange(0, COLUMNS)[None, :], in_rows[:, None]
    if PADDED % COLUMNS != 0:
        mask &= columns < PADDED
    return tl.load(x + columns + rows.to(tl.int64)[:, None] * PADDED, mask=mask, other=0.0)


@triton.jit
def _store_tile(
    dweight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> None:
    if TURNED:
        _store_tile(dweight, expert, column, row, tile.T, WIDTH, HEIGHT, False, DESCRIBED)
    elif DESCRIBED:
        dweight.store([expert, row, column], rounded(tile, dweight.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        rows, columns = row + tl.arange(0, tile.shape[0])[:, None], column + tl.arange(0, tile.shape[1])[None, :]
        at = (tl.cast(expert, tl.int64) * HEIGHT + rows) * WIDTH + columns
        store_float(dweight + at, tile, (rows < HEIGHT) & (columns < WIDTH))


@triton.jit(do_not_specialize=["row_count"])
def moe_weight_gradient(
    offsets: tl.tensor,
    tokens: tl.tensor,
    # If DESCRIBED, these three are descriptors, but for a left that is gathered.
    left: tl.tensor,
    right: tl.tensor,
    dweight: tl.tensor,
    row_count: tl.tensor,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TURNED: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    wait_for_inputs(USE_PDL)
    lanes = tl.arange(0, STEP)
    for tile in tl.range(tl.program_id(0), EXPERTS * TILES, tl.num_programs(0), flatten=True):
        expert, row, column = tile // TILES, tile % TILES // ACROSS * ROWS, tile % ACROSS * COLUMNS
        first = tl.minimum(tl.maximum(tl.load(offsets + expert), 0), row_count).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(offsets + expert + 1), first), row_count).to(tl.int32)
        # At least one step, and Triton must know it, or the loops stay apart.
        stop = tl.maximum(end, first + 1)
        tl.assume(stop > first)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(first, stop, STEP):
            in_rows = lanes < end - start
            if tokens is not None:
                # Clamped: a mask would be carried through every stage, and this loop is short of time for that.
                sources = tl.load(tokens + tl.minimum((start + lanes).to(tl.uint32), row_count - 1))
                a = _load_padded(left, sources, in_rows, row, HEIGHT, ROWS)
            elif DESCRIBED:
                a = load_rows(left, start, end, row)
            else:
                a = _load_padded(left, start + lanes, in_rows, row, HEIGHT, ROWS)
            if DESCRIBED:
                b = load_rows(right, start, end, column)
            else:
                b = _load_padded(right, start + lanes, in_rows, column, WIDTH, COLUMNS)
            total = add_product(a.T, b, total, PRECISION)
        low, high = left_and_right(total)
        _store_tile(dweight, expert, row, column, low, HEIGHT, WIDTH, TURNED, DESCRIBED)
        _store_tile(dweight, expert, row, column + COLUMNS // 2, high, HEIGHT, WIDTH, TURNED, DESCRIBED)


def weight_gradient(
    left: torch.Tensor,
    right: torch.Tensor,
    offsets: torch.Tensor,
    weight: torch.Tensor,
    tokens: torch.Tensor | None = None,
    *,
    turned: bool = False,
) -> torch.Tensor:
    """`left` is dy and `right` is x, or if `turned`, the reverse. Only the shape and dtype of `weight` are used.

    With `tokens`, which are trusted, row r of `left` is `left[tokens[r]]`.
    """
    dweight, (row_count, width), height = new_output(weight, weight.shape), right.shape, left.shape[-1]
    tokens = tokens if row_count else None
    left, right = (padded(each).contiguous() for each in (left.reshape(math.prod(left.shape[:-1]), height), right))
    itemsize, precision = triton_plans.operand_format(left, right)
    is_aligned = dweight.dtype == left.dtype and can_describe(left, right, dweight)
    target = target_of(left.device)
    tiling = plan(target, itemsize, len(dweight), height, width, is_aligned)
    rows, columns, step, warps, stages, programs, described = tiling
    if tokens is not None and target.capability:
        # Triton divides the stages between the tokens' loads and those that depend on them. AMD has no room for more.
        stages = 2 * stages - 1
    operands: tuple[object, ...] = left, right, dweight
    if described:
        operands = (
            describe_rows(left, step, rows) if tokens is None else left,
            describe_rows(right, step, columns),
            describe_stack(dweight, columns // 2, rows) if turned else describe_stack(dweight, rows, columns // 2),
        )
    launch(
        moe_weight_gradient, min(programs, len(dweight) * ceil_div(height, rows) * ceil_div(width, columns)),
        offsets.contiguous(), tokens, *operands, row_count,
        EXPERTS=len(dweight), HEIGHT=height, WIDTH=width, TURNED=turned, DESCRIBED=described, PRECISION=precision,
        ROWS=rows, COLUMNS=columns, STEP=step, num_warps=warps, num_stages=stages, **with_pdl(left.device),
    )  # fmt: skip
    return dweight
