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
from tilewright.ops.encoding.triton.cells import cells_of, layout_of, share_of, values_at, weight_of
from tilewright.ops.encoding.triton.rows import Rows, store_gradient
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two


@triton.jit(do_not_specialize=["count"])
def grid_forward(
    x: tl.tensor, direction: tl.tensor, table: tl.tensor, out: tl.tensor, count: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, GRID: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    cells = cells_of(x, direction, count, x_stride, GRID, POINTS, GROUP)
    mixed = tl.where(cells.lost, float("nan"), tl.zeros(cells.columns.shape, tl.float32))
    for corner in tl.static_range(len(cells.entries)):
        mixed += tl.load(values_at(table, cells, corner)).to(tl.float32) * share_of(cells, corner, 0)
    SIDES: tl.constexpr = GRID.sides
    pairs = tl.reshape(mixed, (POINTS * GROUP, SIDES, mixed.shape[1]))
    mixed = tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), mixed.shape)
    store_float(out + cells.points * WIDTH + cells.columns, mixed, cells.live & (cells.sides == 0))


@triton.jit(do_not_specialize=["count"])
def grid_table_gradient(
    x: tl.tensor, direction: tl.tensor, grad: tl.tensor, dst: tl.tensor, spare: tl.tensor, count: tl.tensor,
    x_stride: tl.tensor, grad_stride: tl.tensor,
    GRID: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, COPIES: tl.constexpr, COPIED: tl.constexpr,
) -> None:  # fmt: skip
    cells = cells_of(x, direction, count, x_stride, GRID, POINTS, GROUP)
    grads = load_float(grad + cells.points * grad_stride + cells.columns, cells.live)
    if spare is not None:
        dst = tl.where(cells.entries[0] < COPIED, spare + tl.program_id(0) % COPIES * (COPIED * GRID.features), dst)
    for corner in tl.static_range(len(cells.entries)):
        shares = grads * share_of(cells, corner, 0)
        tl.atomic_add(values_at(dst, cells, corner), shares, mask=cells.live & ~cells.lost, sem="relaxed")


@triton.jit
def add_copies(spare: tl.tensor, dst: tl.tensor, COPIES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shares = load_float(spare + tl.arange(0, COPIES)[:, None] * SIZE + at[None, :], at[None, :] < SIZE)
    tl.atomic_add(dst + at, tl.sum(shares, 0), mask=at < SIZE, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def grid_input_gradient(
    x: tl.tensor, direction: tl.tensor, table: tl.tensor, grad: tl.tensor, dx: tl.tensor, count: tl.tensor,
    x_stride: tl.tensor, grad_stride: tl.tensor, dx_stride: tl.tensor,
    GRID: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    cells = cells_of(x, direction, count, x_stride, GRID, POINTS, GROUP)
    grads = load_float(grad + cells.points * grad_stride + cells.columns, cells.live)
    pulls = ()  # type: tuple[Any, ...]
    for corner in tl.static_range(len(cells.entries)):
        pulls += (tl.sum(load_float(values_at(table, cells, corner), cells.live) * grads, 1, keep_dims=True),)
    rows = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    for axis in tl.static_range(len(GRID.primes)):
        slope = tl.where(cells.lost, float("nan"), 0.0)
        for corner in tl.static_range(len(pulls)):
            slope += pulls[corner] * share_of(cells, corner, 1 << axis)
        slope *= cells.rates[axis]
        if direction is not None and GRID.interpolation == "smoothstep":
            bend = cells.bends[axis] * cells.headings[axis]
            for corner in tl.static_range(len(pulls)):
                slope += pulls[corner] * weight_of(cells, corner, 1 << axis) * bend
        total = tl.sum(tl.reshape(slope, (POINTS, slope.numel // POINTS)), 1)
        store_gradient(dx + rows * dx_stride + axis, total, rows < count, ADD)


def features(grid: Grid, x: Rows, direction: Rows | None, table: torch.Tensor, out: Rows) -> None:
    programs, constants = _tiling(grid, gather_plan("triton", grid), x.length)
    launch(
        grid_forward, programs, x.data, direction and direction.data, table, out.data, x.length, x.stride,
        WIDTH=out.stride, **constants,
    )  # fmt: skip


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
    layout = layout_of(grid)
    points = max(plan.steps * plan.threads // (plan.group * layout.sides), 1)
    constants = {"GRID": layout, "POINTS": points, "GROUP": plan.group, "num_warps": plan.threads // 32}
    return ceil_div(count, points) * ceil_div(grid.levels, plan.group), constants
