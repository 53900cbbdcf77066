"""Finds the corners of the cells that hold a tile of points, by the rule in levels.py.

A tile has a column for each feature, and a row for each point, level and side along x. So adjacent lanes take the two
sides, whose entries mostly share a 32-byte sector and one request. A thread takes its side's corners in turn.
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for them.
# mypy: disable-error-code="assignment"

import functools
from typing import Any

import triton
import triton.language as tl

from tilewright.ops.encoding.levels import FARTHEST, PRIMES, levels_of
from tilewright.ops.encoding.parts import Grid
from tilewright.runtime.triton.numerics import load_float

_FARTHEST = tl.constexpr(FARTHEST)


@functools.lru_cache(maxsize=256)
def layout_of(grid: Grid) -> dict[str, Any]:
    """The constants that describe a grid to a kernel."""
    levels = levels_of(grid)
    return {
        "SCALES": tuple(level.scale for level in levels),
        "STARTS": tuple(level.start for level in levels),
        "SIZES": tuple(level.size for level in levels),
        "STRIDES": tuple(level.stride for level in levels),
        "PRIMES": PRIMES[grid.hash][: grid.dims],
        "INTERPOLATION": grid.interpolation,
        "FEATURES": grid.features,
    }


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
def tile(count: tl.tensor, POINTS: tl.constexpr, GROUP: tl.constexpr, SIDES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The point, level and side of each row of this program. All points see one group of levels before the next."""
    tiles = tl.cdiv(count, POINTS)
    rows = tl.arange(0, POINTS * GROUP * SIDES)[:, None]
    points = (tl.program_id(0) % tiles).to(tl.int64) * POINTS + rows // (GROUP * SIDES)
    return points, (tl.program_id(0) // tiles).to(tl.int32) * GROUP + rows // SIDES % GROUP, rows % SIDES


@triton.jit
def locate(
    point: tl.tensor, live: tl.tensor, levels: tl.tensor, sides: tl.tensor,
    SCALES: tl.constexpr, STARTS: tl.constexpr, SIZES: tl.constexpr, STRIDES: tl.constexpr, PRIMES: tl.constexpr,
    INTERPOLATION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each corner's entry; each axis's upper weight, with its first and second derivatives; whether x has a NaN."""
    scale = looked_up(levels, SCALES, tl.float32, 0, len(SCALES))
    stride = looked_up(levels, STRIDES, tl.int32, 0, len(SCALES))
    hashed, step = stride < 0, (stride > 0).to(tl.uint32)
    lost = tl.zeros(levels.shape, tl.int1)
    uppers, rates, bends = (), (), ()
    for axis in tl.static_range(len(PRIMES)):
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

        multiplier = tl.where(hashed, tl.full(step.shape, PRIMES[axis], tl.uint32), step)
        step *= stride.to(tl.uint32)
        if axis == 0:
            keys = ((cell.to(tl.int32) + sides).to(tl.uint32) * multiplier,)
        else:
            term = cell.to(tl.int32).to(tl.uint32) * multiplier
            lower_keys, keys = keys, ()
            for _ in tl.static_range(1 if INTERPOLATION == "nearest" else 2):
                for corner in tl.static_range(len(lower_keys)):
                    keys += (tl.where(hashed, lower_keys[corner] ^ term, lower_keys[corner] + term),)
                term += multiplier

    start = looked_up(levels, STARTS, tl.int32, 0, len(SCALES))
    size = looked_up(levels, SIZES, tl.int32, 0, len(SCALES)).to(tl.uint32)
    reciprocal = tl.full(size.shape, 0xFFFFFFFF, tl.uint32) // size
    entries = ()
    for corner in tl.static_range(len(keys)):
        # The quotient is at most 1 short, and a remainder below `size` wraps to a larger number.
        rest = keys[corner] - tl.umulhi(keys[corner], reciprocal) * size
        entries += (start + tl.minimum(rest, rest - size).to(tl.int32),)
    return entries, uppers, rates, bends, lost


@triton.jit
def weight_of(CORNER: tl.constexpr, sides: tl.tensor, uppers: tl.tuple, SKIPPED: tl.constexpr) -> tl.tensor:
    """A corner's weight. In place of its factor, an axis with its bit in SKIPPED gives that derivative's sign."""
    weight = tl.full(sides.shape, 1.0, tl.float32)
    for axis in tl.static_range(len(uppers)):
        is_upper = (((2 * CORNER + sides) >> axis) & 1) == 1
        if (SKIPPED >> axis) & 1:
            weight = tl.where(is_upper, weight, -weight)
        else:
            weight *= tl.where(is_upper, uppers[axis], 1 - uppers[axis])
    return weight


@triton.jit
def headings_of(direction: tl.tensor, offsets: tl.tensor, live: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    headings = ()
    if direction is not None:
        for axis in tl.static_range(DIMS):
            headings += (load_float(direction + offsets + axis, live),)
    return headings


@triton.jit
def share_of(
    CORNER: tl.constexpr, sides: tl.tensor, uppers: tl.tuple, rates: tl.tuple, headings: tl.tuple, SKIPPED: tl.constexpr
) -> tl.tensor:
    """`weight_of`, or with any `headings` its derivative along them."""
    if len(headings) == 0:
        share = weight_of(CORNER, sides, uppers, SKIPPED)
    else:
        share = tl.zeros(sides.shape, tl.float32)
        for axis in tl.static_range(len(headings)):
            if ((SKIPPED >> axis) & 1) == 0:
                share += headings[axis] * rates[axis] * weight_of(CORNER, sides, uppers, SKIPPED | (1 << axis))
    return share
