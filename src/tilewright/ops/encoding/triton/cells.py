"""Finds the corners of the cells that hold a tile of points, by the rule in levels.py.

A tile has a column for each feature, and a row for each point, level and side along x. So adjacent lanes take the two
sides, whose entries mostly share a 32-byte sector and one request. A thread takes its side's corners in turn.
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for them.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.encoding.levels import FARTHEST, PRIMES, levels_of
from tilewright.ops.encoding.parts import Grid
from tilewright.runtime.triton.numerics import load_float

_FARTHEST = tl.constexpr(FARTHEST)


# It is compiled in. It is not a tuple, which Triton would take apart.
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
    lost: tl.tensor  # the point has a NaN
    entries: tl.tuple
    uppers: tl.tuple  # the weight of the upper side
    rates: tl.tuple  # its first derivative
    bends: tl.tuple  # its second
    headings: tl.tuple  # empty with no direction


@functools.lru_cache(maxsize=256)
def layout_of(grid: Grid) -> Layout:
    levels = [(level.scale, level.start, level.size, level.stride) for level in levels_of(grid)]
    scales, starts, sizes, strides = zip(*levels, strict=True)
    primes, sides = PRIMES[grid.hash][: grid.dims], 1 if grid.interpolation == "nearest" else 2
    return Layout(scales, starts, sizes, strides, primes, grid.interpolation, grid.features, sides)


@triton.jit
def looked_up(
    index: tl.tensor, VALUES: tl.constexpr, dtype: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """VALUES[FIRST + index], from constants. An index from COUNT on stands for 0."""
    result = tl.full(index.shape, VALUES[FIRST], dtype)
    for at in tl.static_range(1, COUNT):
        result = tl.where(index == at, VALUES[FIRST + at], result)
    return result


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
    entries, uppers, rates, bends, lost = _locate(x + points * x_stride, live, levels, sides, GRID)
    headings = ()
    if direction is not None:
        for axis in tl.static_range(len(GRID.primes)):
            headings += (load_float(direction + points * x_stride + axis, live),)
    columns = levels * FEATURES + tl.arange(0, FEATURES)[None, :]
    return Cells(points, columns, sides, live, lost, entries, uppers, rates, bends, headings)


@triton.jit
def _locate(point: tl.tensor, live: tl.tensor, levels: tl.tensor, sides: tl.tensor, GRID: tl.constexpr) -> tl.tuple:
    LEVELS: tl.constexpr = len(GRID.scales)
    SIDES: tl.constexpr = GRID.sides
    INTERPOLATION: tl.constexpr = GRID.interpolation
    scale = looked_up(levels, tl.constexpr(GRID.scales), tl.float32, 0, LEVELS)
    stride = looked_up(levels, tl.constexpr(GRID.strides), tl.int32, 0, LEVELS)
    hashed, step = stride < 0, (stride > 0).to(tl.uint32)
    lost = tl.zeros(levels.shape, tl.int1)
    uppers, rates, bends = (), (), ()
    for axis in tl.static_range(len(GRID.primes)):
        x = load_float(point + axis, live)
        lost |= x != x
        # A NaN, from the point or from infinity times 0, stands for 0.
        scaled = x * scale
        scaled = tl.where(scaled == scaled, scaled, 0.0)
        position = tl.minimum(tl.maximum(scaled, -_FARTHEST), _FARTHEST) + 0.5
        cell = tl.floor(position)
        upper, rate = position - cell, tl.where(tl.abs(scaled) <= _FARTHEST, scale, 0.0)
        bend = tl.zeros_like(rate)
        if INTERPOLATION == "smoothstep":
            bend = rate * rate * (6 - 12 * upper)
            upper, rate = upper * upper * (3 - 2 * upper), rate * 6 * upper * (1 - upper)
        elif INTERPOLATION == "nearest":
            upper, rate = tl.zeros_like(upper), tl.zeros_like(rate)
        uppers += (upper,)
        rates += (rate,)
        bends += (bend,)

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

    start = looked_up(levels, tl.constexpr(GRID.starts), tl.int32, 0, LEVELS)
    size = looked_up(levels, tl.constexpr(GRID.sizes), tl.int32, 0, LEVELS).to(tl.uint32)
    reciprocal = tl.full(size.shape, 0xFFFFFFFF, tl.uint32) // size
    entries = ()
    for corner in tl.static_range(len(keys)):
        # The quotient is at most 1 short, and a remainder below `size` wraps to a larger number.
        rest = keys[corner] - tl.umulhi(keys[corner], reciprocal) * size
        entries += (start + tl.minimum(rest, rest - size).to(tl.int32),)
    return entries, uppers, rates, bends, lost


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
def share_of(cells: Cells, CORNER: tl.constexpr, SKIPPED: tl.constexpr) -> tl.tensor:
    """`weight_of`, or with any headings its derivative along them."""
    if len(cells.headings) == 0:
        share = weight_of(cells, CORNER, SKIPPED)
    else:
        share = tl.zeros(cells.sides.shape, tl.float32)
        for axis in tl.static_range(len(cells.headings)):
            if ((SKIPPED >> axis) & 1) == 0:
                share += cells.headings[axis] * cells.rates[axis] * weight_of(cells, CORNER, SKIPPED | (1 << axis))
    return share
