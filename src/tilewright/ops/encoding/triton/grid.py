"""Multiresolution grids: features[point, level] = Σ weight(corner) * table[entry(corner)], and both gradients.

Time goes with the count of 32-byte sectors touched. A program takes POINTS points and a GROUP of levels that fits in
L2. Its tile has a column for each feature, and a row for each point, level and side along x. So adjacent lanes take a
cell's two sides, whose entries mostly share a sector, and a thread loops over its side's corners. levels.py has the
indexing rule.

The table's gradient is added by relaxed atomics, vectorised where the GPU can. The first REPLICATED entries, which are
heavily contended, go to one of several `replicas`. The point's gradient is summed over all levels in one program, so it
is deterministic. Given a `direction`, laid out like x, each kernel gives its result's directional derivative (JVP).
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for them.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.encoding.config import Config, gather_config, replicated_entries, scatter_config
from tilewright.ops.encoding.levels import FARTHEST, PRIMES, levels_of
from tilewright.ops.encoding.parts import Grid
from tilewright.ops.encoding.triton.rows import Rows, lookup, store_gradient
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two

_FARTHEST = tl.constexpr(FARTHEST)


# A constexpr. It is a dataclass because Triton would unpack a tuple.
@dataclass(frozen=True)
class Layout:
    """A grid, as kernels see it. The first four have an entry for each level."""

    scales: tuple[float, ...]
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    primes: tuple[int, ...]
    interpolation: str
    features: int
    sides: int


class Cells(NamedTuple):
    """What a program knows of its tile. The tuples have an entry for each axis, but `entries` for each corner."""

    points: tl.tensor
    columns: tl.tensor  # among a point's features
    sides: tl.tensor
    live: tl.tensor
    has_nan: tl.tensor  # the point has a NaN
    entries: tl.tuple
    uppers: tl.tuple  # the weight of the upper side
    slopes: tl.tuple  # its first derivative
    curvatures: tl.tuple  # its second
    tangents: tl.tuple  # empty with no direction


@functools.lru_cache(maxsize=256)
def layout_of(grid: Grid) -> Layout:
    levels = [(level.scale, level.start, level.size, level.stride) for level in levels_of(grid)]
    scales, starts, sizes, strides = zip(*levels, strict=True)
    primes, sides = PRIMES[grid.hash][: grid.dims], 1 if grid.interpolation == "nearest" else 2
    return Layout(scales, starts, sizes, strides, primes, grid.interpolation, grid.features, sides)


@triton.jit
def cells_of(
    x: tl.tensor,
    direction: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    GRID: tl.constexpr,
    POINTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> Cells:
    """This program's tile. All points see one group of levels before the next."""
    SIDES: tl.constexpr = GRID.sides
    FEATURES: tl.constexpr = GRID.features
    tiles = tl.cdiv(count, POINTS)
    rows = tl.arange(0, POINTS * GROUP * SIDES)[:, None]
    points = (tl.program_id(0) % tiles).to(tl.int64) * POINTS + rows // (GROUP * SIDES)
    levels, sides = (tl.program_id(0) // tiles).to(tl.int32) * GROUP + rows // SIDES % GROUP, rows % SIDES
    live = (points < count) & (levels < len(GRID.scales))
    entries, uppers, slopes, curvatures, has_nan = _locate(x + points * x_stride, live, levels, sides, GRID)
    tangents = ()
    if direction is not None:
        for axis in tl.static_range(len(GRID.primes)):
            tangents += (load_float(direction + points * x_stride + axis, live),)
    columns = levels * FEATURES + tl.arange(0, FEATURES)[None, :]
    return Cells(points, columns, sides, live, has_nan, entries, uppers, slopes, curvatures, tangents)


@triton.jit
def _locate(point: tl.tensor, live: tl.tensor, levels: tl.tensor, sides: tl.tensor, GRID: tl.constexpr) -> tl.tuple:
    LEVELS: tl.constexpr = len(GRID.scales)
    SIDES: tl.constexpr = GRID.sides
    INTERPOLATION: tl.constexpr = GRID.interpolation
    scale = lookup(levels, tl.constexpr(GRID.scales), tl.float32, 0, LEVELS)
    stride = lookup(levels, tl.constexpr(GRID.strides), tl.int32, 0, LEVELS)
    hashed, step = stride < 0, (stride > 0).to(tl.uint32)
    has_nan = tl.zeros(levels.shape, tl.int1)
    uppers, slopes, curvatures = (), (), ()
    for axis in tl.static_range(len(GRID.primes)):
        x = load_float(point + axis, live)
        has_nan |= x != x
        # A NaN, from the point or from infinity times 0, stands for 0.
        scaled = x * scale
        scaled = tl.where(scaled == scaled, scaled, 0.0)
        position = tl.minimum(tl.maximum(scaled, -_FARTHEST), _FARTHEST) + 0.5
        cell = tl.floor(position)
        upper, rate = position - cell, tl.where(tl.abs(scaled) <= _FARTHEST, scale, 0.0)
        curvature = tl.zeros_like(rate)
        if INTERPOLATION == "smoothstep":
            curvature = rate * rate * (6 - 12 * upper)
            upper, rate = upper * upper * (3 - 2 * upper), rate * 6 * upper * (1 - upper)
        elif INTERPOLATION == "nearest":
            upper, rate = tl.zeros_like(upper), tl.zeros_like(rate)
        uppers += (upper,)
        slopes += (rate,)
        curvatures += (curvature,)

        multiplier = tl.where(hashed, tl.full(step.shape, GRID.primes[axis], tl.uint32), step)
        step *= stride.to(tl.uint32)
        if axis == 0:
            keys = ((cell.to(tl.int32) + sides).to(tl.uint32) * multiplier,)
        else:
            term = cell.to(tl.int32).to(tl.uint32) * multiplier
            lower_keys, keys = keys, ()
            for _ in tl.static_range(SIDES):
                for corner in tl.static_range(len(lower_keys)):
                    keys += (tl.where(hashed, lower_keys[corner] ^ term, lower_keys[corner] + term),)
                term += multiplier

    start = lookup(levels, tl.constexpr(GRID.starts), tl.int32, 0, LEVELS)
    size = lookup(levels, tl.constexpr(GRID.sizes), tl.int32, 0, LEVELS).to(tl.uint32)
    reciprocal = tl.full(size.shape, 0xFFFFFFFF, tl.uint32) // size
    entries = ()
    for corner in tl.static_range(len(keys)):
        # The quotient is at most 1 short, and a remainder below `size` wraps to a larger number.
        rest = keys[corner] - tl.umulhi(keys[corner], reciprocal) * size
        entries += (start + tl.minimum(rest, rest - size).to(tl.int32),)
    return entries, uppers, slopes, curvatures, has_nan


@triton.jit
def values_at(table: tl.tensor, cells: Cells, CORNER: tl.constexpr) -> tl.tensor:
    """Pointers to the features of a corner's entry."""
    FEATURES: tl.constexpr = cells.columns.shape[1]
    return table + (cells.entries[CORNER] * FEATURES + tl.arange(0, FEATURES)[None, :])


@triton.jit
def weight_of(cells: Cells, CORNER: tl.constexpr, SKIPPED: tl.constexpr) -> tl.tensor:
    """A corner's weight. In place of its factor, an axis with its bit in SKIPPED gives that derivative's sign."""
    weight = tl.full(cells.sides.shape, 1.0, tl.float32)
    for axis in tl.static_range(len(cells.uppers)):
        is_upper = (((2 * CORNER + cells.sides) >> axis) & 1) == 1
        if (SKIPPED >> axis) & 1:
            weight = tl.where(is_upper, weight, -weight)
        else:
            weight *= tl.where(is_upper, cells.uppers[axis], 1 - cells.uppers[axis])
    return weight


@triton.jit
def weight_or_jvp(cells: Cells, CORNER: tl.constexpr, SKIPPED: tl.constexpr) -> tl.tensor:
    """`weight_of`, or with any tangents its derivative along them."""
    if len(cells.tangents) == 0:
        result = weight_of(cells, CORNER, SKIPPED)
    else:
        result = tl.zeros(cells.sides.shape, tl.float32)
        for axis in tl.static_range(len(cells.tangents)):
            if ((SKIPPED >> axis) & 1) == 0:
                result += cells.tangents[axis] * cells.slopes[axis] * weight_of(cells, CORNER, SKIPPED | (1 << axis))
    return result


@triton.jit(do_not_specialize=["count"])
def grid_forward(
    x: tl.tensor, direction: tl.tensor, table: tl.tensor, out: tl.tensor, count: tl.tensor, x_stride: tl.tensor,
    WIDTH: tl.constexpr, GRID: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    cells = cells_of(x, direction, count, x_stride, GRID, POINTS, GROUP)
    interpolated = tl.where(cells.has_nan, float("nan"), tl.zeros(cells.columns.shape, tl.float32))
    for corner in tl.static_range(len(cells.entries)):
        interpolated += tl.load(values_at(table, cells, corner)).to(tl.float32) * weight_or_jvp(cells, corner, 0)
    SIDES: tl.constexpr = GRID.sides
    pairs = tl.reshape(interpolated, (POINTS * GROUP, SIDES, interpolated.shape[1]))
    interpolated = tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), interpolated.shape)
    store_float(out + cells.points * WIDTH + cells.columns, interpolated, cells.live & (cells.sides == 0))


@triton.jit(do_not_specialize=["count"])
def grid_table_gradient(
    x: tl.tensor, direction: tl.tensor, grad: tl.tensor, dst: tl.tensor, replicas: tl.tensor, count: tl.tensor,
    x_stride: tl.tensor, grad_stride: tl.tensor,
    GRID: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, REPLICAS: tl.constexpr, REPLICATED: tl.constexpr,
) -> None:  # fmt: skip
    cells = cells_of(x, direction, count, x_stride, GRID, POINTS, GROUP)
    grads = load_float(grad + cells.points * grad_stride + cells.columns, cells.live)
    if replicas is not None:
        dst = tl.where(
            cells.entries[0] < REPLICATED, replicas + tl.program_id(0) % REPLICAS * (REPLICATED * GRID.features), dst
        )
    for corner in tl.static_range(len(cells.entries)):
        terms = grads * weight_or_jvp(cells, corner, 0)
        tl.atomic_add(values_at(dst, cells, corner), terms, mask=cells.live & ~cells.has_nan, sem="relaxed")


@triton.jit
def sum_replicas(
    replicas: tl.tensor, dst: tl.tensor, REPLICAS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    terms = load_float(replicas + tl.arange(0, REPLICAS)[:, None] * SIZE + at[None, :], at[None, :] < SIZE)
    tl.atomic_add(dst + at, tl.sum(terms, 0), mask=at < SIZE, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def grid_input_gradient(
    x: tl.tensor, direction: tl.tensor, table: tl.tensor, grad: tl.tensor, dx: tl.tensor, count: tl.tensor,
    x_stride: tl.tensor, grad_stride: tl.tensor, dx_stride: tl.tensor,
    GRID: tl.constexpr, POINTS: tl.constexpr, GROUP: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    cells = cells_of(x, direction, count, x_stride, GRID, POINTS, GROUP)
    grads = load_float(grad + cells.points * grad_stride + cells.columns, cells.live)
    corner_dots = ()
    for corner in tl.static_range(len(cells.entries)):
        corner_dots += (tl.sum(load_float(values_at(table, cells, corner), cells.live) * grads, 1, keep_dims=True),)
    rows = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    for axis in tl.static_range(len(GRID.primes)):
        slope = tl.where(cells.has_nan, float("nan"), 0.0)
        for corner in tl.static_range(len(corner_dots)):
            slope += corner_dots[corner] * weight_or_jvp(cells, corner, 1 << axis)
        slope *= cells.slopes[axis]
        if direction is not None and GRID.interpolation == "smoothstep":
            curvature = cells.curvatures[axis] * cells.tangents[axis]
            for corner in tl.static_range(len(corner_dots)):
                slope += corner_dots[corner] * weight_of(cells, corner, 1 << axis) * curvature
        total = tl.sum(tl.reshape(slope, (POINTS, slope.numel // POINTS)), 1)
        store_gradient(dx + rows * dx_stride + axis, total, rows < count, ADD)


def features(grid: Grid, x: Rows, direction: Rows | None, table: torch.Tensor, out: Rows) -> None:
    programs, constants = _tiling(grid, gather_config("triton", grid), x.length)
    launch(
        grid_forward, programs, x.data, direction and direction.data, table, out.data, x.length, x.stride,
        WIDTH=out.stride, **constants,
    )  # fmt: skip


def add_table_gradient(grid: Grid, x: Rows, direction: Rows | None, grad: Rows, dst: torch.Tensor) -> None:
    config = scatter_config("triton", grid, x.length)
    programs, constants = _tiling(grid, config, x.length)
    replicated = replicated_entries(grid, config)
    replicas = new_output(dst, (config.replicas, replicated * grid.features)).zero_() if replicated else None
    launch(
        grid_table_gradient, programs, x.data, direction and direction.data, grad.data, dst, replicas,
        x.length, x.stride, grad.stride, **constants, REPLICAS=config.replicas, REPLICATED=replicated,
    )  # fmt: skip
    if replicas is not None:
        size = replicas.shape[1]
        launch(sum_replicas, ceil_div(size, 128), replicas, dst, REPLICAS=config.replicas, SIZE=size, BLOCK=128)


def input_gradient(
    grid: Grid, x: Rows, direction: Rows | None, table: torch.Tensor, grad: Rows, dx: Rows, add: bool
) -> None:
    programs, constants = _tiling(
        grid, gather_config("triton", grid)._replace(group=next_power_of_two(grid.levels)), x.length
    )
    launch(
        grid_input_gradient, programs, x.data, direction and direction.data, table, grad.data, dx.data,
        x.length, x.stride, grad.stride, dx.stride, **constants, ADD=add,
    )  # fmt: skip


def _tiling(grid: Grid, config: Config, count: int) -> tuple[int, dict[str, Any]]:
    layout = layout_of(grid)
    points = max(config.steps * config.threads // (config.group * layout.sides), 1)
    constants = {"GRID": layout, "POINTS": points, "GROUP": config.group, "num_warps": config.threads // 32}
    return ceil_div(count, points) * ceil_div(grid.levels, config.group), constants
