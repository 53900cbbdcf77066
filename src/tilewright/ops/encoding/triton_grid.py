"""features[point, level] = Σ weight(corner) * table[entry(corner)], and its gradients for the table and the point.

Time goes with the count of 32-byte sectors touched. A program takes a tile of triton_cells.py, with a group of levels
small enough to stay in L2. The table's gradient is added by relaxed atomics, a vector to an entry where the GPU has
those. The first COPIED entries, which many points share, go to one of several copies in `spare`. The point's gradient
is summed over every level within one program, so it repeats.

Given a `direction`, laid out like x, each kernel gives its result's derivative along that, for second derivatives.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops.encoding.parts import Grid
from tilewright.ops.encoding.plans import Plan, copied_entries, gather_plan, scatter_plan
from tilewright.ops.encoding.triton_cells import headings_of, layout_of, locate, share_of, tile, weight_of
from tilewright.ops.encoding.triton_rows import Rows, store_gradient
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two


@triton.jit(do_not_specialize=["count"])
def grid_forward(
    x: tl.tensor, direction: tl.tensor, table: tl.tensor, out: tl.tensor, count: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr, STARTS: tl.constexpr, SIZES: tl.constexpr, STRIDES: tl.constexpr, PRIMES: tl.constexpr,
    INTERPOLATION: tl.constexpr, FEATURES: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, SIDES: tl.constexpr,
) -> None:  # fmt: skip
    points, levels, sides = tile(count, POINTS, GROUP, SIDES)
    live, features = (points < count) & (levels < len(SCALES)), tl.arange(0, FEATURES)[None, :]
    entries, uppers, rates, _, lost = locate(x + points * x_stride, live, levels, sides,
                                             SCALES, STARTS, SIZES, STRIDES, PRIMES, INTERPOLATION)  # fmt: skip
    headings = headings_of(direction, points * x_stride, live, len(PRIMES))
    mixed = tl.where(lost, float("nan"), tl.zeros(features.shape, tl.float32))
    for corner in tl.static_range(len(entries)):
        values = tl.load(table + (entries[corner] * FEATURES + features)).to(tl.float32)
        mixed += values * share_of(corner, sides, uppers, rates, headings, 0)
    pairs = tl.reshape(mixed, (POINTS * GROUP, SIDES, FEATURES))
    mixed = tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), mixed.shape)
    store_float(out + points * WIDTH + (levels * FEATURES + features), mixed, live & (sides == 0))


@triton.jit(do_not_specialize=["count"])
def grid_table_gradient(
    x: tl.tensor, direction: tl.tensor, grad: tl.tensor, dst: tl.tensor, spare: tl.tensor, count: tl.tensor,
    x_stride: tl.tensor, grad_stride: tl.tensor,
    SCALES: tl.constexpr, STARTS: tl.constexpr, SIZES: tl.constexpr, STRIDES: tl.constexpr, PRIMES: tl.constexpr,
    INTERPOLATION: tl.constexpr, FEATURES: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, SIDES: tl.constexpr,
    COPIES: tl.constexpr, COPIED: tl.constexpr,
) -> None:  # fmt: skip
    points, levels, sides = tile(count, POINTS, GROUP, SIDES)
    live, features = (points < count) & (levels < len(SCALES)), tl.arange(0, FEATURES)[None, :]
    entries, uppers, rates, _, lost = locate(x + points * x_stride, live, levels, sides,
                                             SCALES, STARTS, SIZES, STRIDES, PRIMES, INTERPOLATION)  # fmt: skip
    headings = headings_of(direction, points * x_stride, live, len(PRIMES))
    grads = load_float(grad + points * grad_stride + (levels * FEATURES + features), live)
    if spare is not None:
        dst = tl.where(entries[0] < COPIED, spare + tl.program_id(0) % COPIES * (COPIED * FEATURES), dst)
    for corner in tl.static_range(len(entries)):
        shares = grads * share_of(corner, sides, uppers, rates, headings, 0)
        tl.atomic_add(dst + (entries[corner] * FEATURES + features), shares, mask=live & ~lost, sem="relaxed")


@triton.jit
def add_copies(spare: tl.tensor, dst: tl.tensor, COPIES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shares = load_float(spare + tl.arange(0, COPIES)[:, None] * SIZE + at[None, :], at[None, :] < SIZE)
    tl.atomic_add(dst + at, tl.sum(shares, 0), mask=at < SIZE, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def grid_input_gradient(
    x: tl.tensor, direction: tl.tensor, table: tl.tensor, grad: tl.tensor, dx: tl.tensor, count: tl.tensor,
    x_stride: tl.tensor, grad_stride: tl.tensor, dx_stride: tl.tensor,
    SCALES: tl.constexpr, STARTS: tl.constexpr, SIZES: tl.constexpr, STRIDES: tl.constexpr, PRIMES: tl.constexpr,
    INTERPOLATION: tl.constexpr, FEATURES: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, SIDES: tl.constexpr,
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    points, levels, sides = tile(count, POINTS, GROUP, SIDES)
    live, features = (points < count) & (levels < len(SCALES)), tl.arange(0, FEATURES)[None, :]
    entries, uppers, rates, bends, lost = locate(x + points * x_stride, live, levels, sides,
                                                 SCALES, STARTS, SIZES, STRIDES, PRIMES, INTERPOLATION)  # fmt: skip
    headings = headings_of(direction, points * x_stride, live, len(PRIMES))
    grads = load_float(grad + points * grad_stride + (levels * FEATURES + features), live)
    pulls = ()  # type: tuple[Any, ...]
    for corner in tl.static_range(len(entries)):
        values = load_float(table + (entries[corner] * FEATURES + features), live)
        pulls += (tl.sum(values * grads, 1, keep_dims=True),)
    rows = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    for axis in tl.static_range(len(PRIMES)):
        slope = tl.where(lost, float("nan"), 0.0)
        for corner in tl.static_range(len(entries)):
            slope += pulls[corner] * share_of(corner, sides, uppers, rates, headings, 1 << axis)
        slope *= rates[axis]
        if direction is not None and INTERPOLATION == "smoothstep":
            for corner in tl.static_range(len(entries)):
                slope += pulls[corner] * weight_of(corner, sides, uppers, 1 << axis) * (bends[axis] * headings[axis])
        total = tl.sum(tl.reshape(slope, (POINTS, GROUP * SIDES)), 1)
        store_gradient(dx + rows * dx_stride + axis, total, rows < count, ADD)


def features(grid: Grid, x: Rows, direction: Rows | None, table: torch.Tensor, out: Rows) -> None:
    programs, constants = _tiling(grid, gather_plan("triton", grid), x.length)
    launch(
        grid_forward,
        programs,
        x.data,
        direction and direction.data,
        table,
        out.data,
        x.length,
        x.stride,
        WIDTH=out.stride,
        **constants,
    )


def add_table_gradient(grid: Grid, x: Rows, direction: Rows | None, grad: Rows, dst: torch.Tensor) -> None:
    plan = scatter_plan("triton", grid, x.length)
    programs, constants = _tiling(grid, plan, x.length)
    copied = copied_entries(grid, plan)
    spare = new_output(dst, (plan.copies, copied * grid.features)).zero_() if copied else None
    launch(
        grid_table_gradient, programs, x.data, direction and direction.data, grad.data, dst, spare,
        x.length, x.stride, grad.stride, **constants, COPIES=plan.copies, COPIED=copied,
    )  # fmt: skip
    if spare is not None:
        size = spare.shape[1]
        launch(add_copies, ceil_div(size, 128), spare, dst, COPIES=plan.copies, SIZE=size, BLOCK=128)


def input_gradient(
    grid: Grid, x: Rows, direction: Rows | None, table: torch.Tensor, grad: Rows, dx: Rows, add: bool
) -> None:
    programs, constants = _tiling(
        grid, gather_plan("triton", grid)._replace(group=next_power_of_two(grid.levels)), x.length
    )
    launch(
        grid_input_gradient, programs, x.data, direction and direction.data, table, grad.data, dx.data,
        x.length, x.stride, grad.stride, dx.stride, **constants, ADD=add,
    )  # fmt: skip


def _tiling(grid: Grid, plan: Plan, count: int) -> tuple[int, dict[str, Any]]:
    sides = 1 if grid.interpolation == "nearest" else 2
    points = max(plan.steps * plan.threads // (plan.group * sides), 1)
    shape = {"POINTS": points, "GROUP": plan.group, "SIDES": sides, "num_warps": plan.threads // 32}
    return ceil_div(count, points) * ceil_div(grid.levels, plan.group), layout_of(grid) | shape
