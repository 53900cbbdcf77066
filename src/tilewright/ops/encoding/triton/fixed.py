"""The parts with no parameters, by the formulas of reference.py.

A lane takes one feature, so the wide side, the features or their gradient, moves in whole rows. Given `dx`, a kernel
reads `features` as their gradient and sums it along the lanes. Otherwise it writes them.
"""

import math

import triton
import triton.language as tl

from tilewright.ops.encoding.harmonics import recurrences
from tilewright.ops.encoding.parts import Harmonics, Identity, Padding, Waves
from tilewright.ops.encoding.triton.rows import Rows, lookup, store_gradient
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two

_PI = tl.constexpr(math.pi)
_TILE = 1024


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def quartic(distance: tl.tensor, PERIOD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    mass, density = tl.zeros_like(distance), tl.zeros_like(distance)
    for copy in tl.static_range(-1, 2):
        u = distance + copy * PERIOD
        u = tl.where(u < -1, -1.0, tl.where(u > 1, 1.0, u))
        square = u * u
        mass += u * (15 / 16 + square * (-5 / 8 + square * (3 / 16)))
        density += 15 / 16 * (1 - square) * (1 - square)
    return mass, density


@triton.jit(do_not_specialize=["count"])
def columns_kernel(
    features: tl.tensor, x: tl.tensor, dx: tl.tensor, count: tl.tensor,
    stride: tl.tensor, x_stride: tl.tensor, dx_stride: tl.tensor, scale: float, offset: float,
    SHAPE: tl.constexpr, DIMS: tl.constexpr, EACH: tl.constexpr, BLOCK: tl.constexpr, ITEMS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    """EACH functions of every column on its own."""
    items = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None]
    rows, columns, lanes = items // DIMS, items % DIMS, tl.arange(0, BLOCK)[None, :]
    point = tl.zeros((ITEMS, 1), tl.float32) if x is None else load_float(x + rows * x_stride + columns, rows < count)
    if SHAPE == "frequency":
        turns = point * power_of_two(lanes // 2 - 1)
        angle = (turns - tl.floor(turns + 0.5)) * (2 * _PI)
        sine, cosine = tl.sin(angle), tl.cos(angle)
        value = tl.where(lanes % 2 == 0, sine, cosine)
        slope = tl.where(lanes % 2 == 0, cosine, -sine) * (power_of_two(lanes // 2) * _PI)
    elif SHAPE == "triangle":
        turns = point * power_of_two(lanes - 1) + lanes.to(tl.float32) * 0.25
        centred = turns - tl.floor(turns) - 0.5
        value = 4 * tl.abs(centred) - 1
        slope = tl.where(centred < 0, -2.0, 2.0) * power_of_two(lanes)
    elif SHAPE == "one_blob":
        mass_before, density_before = quartic(lanes.to(tl.float32) - point * EACH, EACH)
        mass, density = quartic((lanes + 1).to(tl.float32) - point * EACH, EACH)
        value, slope = mass - mass_before, (density_before - density) * EACH
    else:
        slope = tl.full((1, 1), scale, tl.float32)
        value = point * slope + tl.full((1, 1), offset, tl.float32)
    features += rows * stride + columns * EACH + lanes
    live = (rows < count) & (lanes < EACH)
    if dx is None:
        store_float(features, value, live)
    else:
        total = tl.sum(tl.where(live, load_float(features, live) * slope, 0.0), 1, keep_dims=True)
        store_gradient(dx + rows * dx_stride + columns, total, rows < count, ADD)


@triton.jit(do_not_specialize=["count"])
def harmonics_kernel(
    features: tl.tensor, x: tl.tensor, dx: tl.tensor, count: tl.tensor,
    stride: tl.tensor, x_stride: tl.tensor, dx_stride: tl.tensor,
    SECTORALS: tl.constexpr, RISES: tl.constexpr, FALLS: tl.constexpr, BLOCK: tl.constexpr, ITEMS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane runs the recurrences of harmonics.py, and stops at its own band and order."""
    rows = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    band = tl.sqrt(lanes.to(tl.float32) + 0.5).to(tl.int32)
    is_sine, order = lanes < band * band + band, tl.abs(lanes - band * band - band)
    x += rows * x_stride
    u = 2 * load_float(x, rows < count) - 1
    v = 2 * load_float(x + 1, rows < count) - 1
    z = 2 * load_float(x + 2, rows < count) - 1
    zero = tl.zeros((ITEMS, BLOCK), tl.float32)
    real, imaginary, real_slope, imaginary_slope = zero + 1, zero, zero, zero
    legendre = zero + lookup(order, SECTORALS, tl.float32, 0, len(SECTORALS))
    before, slope_before, slope = zero, zero, zero
    for step in tl.static_range(1, len(SECTORALS)):
        turns, rises = step <= order, (step > order) & (step <= band)
        real_slope = tl.where(turns, step * real, real_slope)
        imaginary_slope = tl.where(turns, step * imaginary, imaginary_slope)
        turned = tl.where(turns, u * real - v * imaginary, real)
        real, imaginary = turned, tl.where(turns, u * imaginary + v * real, imaginary)
        up = lookup(order, RISES, tl.float32, step * (step - 1) // 2, step)
        down = lookup(order, FALLS, tl.float32, step * (step - 1) // 2, step)
        slope_before, slope = slope, tl.where(rises, up * (legendre + z * slope) - down * slope_before, slope)
        before, legendre = legendre, tl.where(rises, up * z * legendre - down * before, legendre)
    around = tl.where(is_sine, imaginary, real)
    features += rows * stride + lanes
    live = (rows < count) & (band < len(SECTORALS))
    if dx is None:
        store_float(features, legendre * around, live)
    else:
        grad = 2 * load_float(features, live)
        for axis in tl.static_range(3):
            if axis == 0:
                rate = legendre * tl.where(is_sine, imaginary_slope, real_slope)
            elif axis == 1:
                rate = legendre * tl.where(is_sine, real_slope, -imaginary_slope)
            else:
                rate = slope * around
            total = tl.sum(tl.where(live, grad * rate, 0.0), 1, keep_dims=True)
            store_gradient(dx + rows * dx_stride + axis, total, rows < count, ADD)


def run(
    part: Waves | Harmonics | Identity | Padding, features: Rows, x: Rows, dx: Rows | None = None, add: bool = False
) -> None:
    points = None if isinstance(part, Padding) else x.data
    dx_data, dx_stride = (None, 0) if dx is None else (dx.data, dx.stride)
    arguments = features.data, points, dx_data, x.length, features.stride, x.stride, dx_stride
    if isinstance(part, Harmonics):
        block = next_power_of_two(part.width)
        items = min(_TILE // block, 128)
        constants = recurrences(part.degree)
        launch(harmonics_kernel, ceil_div(x.length, items), *arguments, **constants, BLOCK=block, ITEMS=items, ADD=add)
        return
    if isinstance(part, Waves):
        shape, dims, scale, offset = str(part.shape), part.dims, 0.0, 0.0
    elif isinstance(part, Identity):
        shape, dims, scale, offset = "line", part.dims, part.scale, part.offset
    else:
        shape, dims, scale, offset = "line", part.width, 0.0, part.value
    each = part.width // dims
    block = next_power_of_two(each)
    launch(
        columns_kernel, ceil_div(x.length * dims, _TILE // block), *arguments, float(scale), float(offset),
        SHAPE=shape, DIMS=dims, EACH=each, BLOCK=block, ITEMS=_TILE // block, ADD=add,
    )  # fmt: skip
