"""Encodings in plain array code. Under torch they have derivatives of any order."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from tilewright.ops._common.array_api import arange, as_matrix, cast, namespace, widened
from tilewright.ops.encoding import contract
from tilewright.ops.encoding.harmonics import fall, rise, sectoral
from tilewright.ops.encoding.levels import FARTHEST, levels_of, placed
from tilewright.ops.encoding.parts import Encoding, Grid, Harmonics, Identity, Padding, Waves
from tilewright.ops.encoding.tracing import as_constants
from tilewright.spec import Tensor, dtype_of

__all__ = ["encode", "encode_backward"]


def encode(x: Tensor, table: Tensor | None, encoding: Encoding, *, out_dtype: object = None) -> Tensor:
    encoding = as_constants(encoding)
    return forward(x, table, encoding, contract.check_forward(x, table, encoding, out_dtype))


def encode_backward(
    x: Tensor,
    table: Tensor | None,
    grad_out: Tensor,
    encoding: Encoding,
    *,
    dst: Tensor | None = None,
    input_gradient: bool = True,
) -> Tensor | None:
    encoding = as_constants(encoding)
    contract.check_backward(x, table, grad_out, encoding, dst)
    return backward(x, table, grad_out, encoding, dst, bool(input_gradient))


def forward(x: Tensor, table: Tensor | None, encoding: Encoding, out_dtype: str) -> Tensor:
    xp = namespace(x)
    points, values = widened(as_matrix(x), table)
    pieces = []
    with _quietly(x):
        for part, _, start, stop in placed(encoding):
            if isinstance(part, Padding):
                pieces.append(xp.full((points.shape[0], part.width), part.value, dtype=points.dtype, device=x.device))
                continue
            own = points[:, part.first : part.first + part.dims]
            if isinstance(part, Grid):
                pieces.append(_grid_features(own, values[start:stop], part))
            else:
                pieces.append(_fixed_features(own, part))
    features = xp.concat(pieces, axis=1)
    return cast(xp.reshape(features, (*x.shape[:-1], features.shape[1])), out_dtype)


def backward(
    x: Tensor, table: Tensor | None, grad_out: Tensor, encoding: Encoding, dst: Tensor | None, input_gradient: bool
) -> Tensor | None:
    if dst is not None:
        contract.require_own_memory(dst, x, table, grad_out)
    xp = namespace(x)
    points, values, grads = widened(as_matrix(x), table, as_matrix(grad_out))
    dx = xp.zeros_like(points)
    with _quietly(x):
        for part, column, start, stop in placed(encoding):
            if isinstance(part, Padding):
                continue
            columns = slice(part.first, part.first + part.dims)
            own, grad = points[:, columns], grads[:, column : column + part.width]
            if isinstance(part, Grid) and dst is not None:
                _add_table_gradient(own, grad, part, dst[start:stop])
            if input_gradient and isinstance(part, Grid):
                dx[:, columns] += _grid_input_gradient(own, values[start:stop], grad, part)
            elif input_gradient and not isinstance(part, Grid):
                dx[:, columns] += _fixed_input_gradient(own, grad, part)
    return cast(xp.reshape(dx, x.shape), dtype_of(x)) if input_gradient else None


class _Cells(NamedTuple):
    """Points come last in each array, so that inner loops are long."""

    # (points, 1): the point has a NaN.
    has_nan: Tensor
    # (features, corners, levels, points): where in the table the corners' values are.
    indices: Tensor
    # For each axis, (sides, levels, points): the weights of the cell's sides, and their derivatives.
    weights: list[Tensor]
    slopes: Callable[[int], Tensor]


def _grid_features(x: Tensor, table: Tensor, grid: Grid) -> Tensor:
    xp, cells = namespace(x), _locate(x, grid)
    interpolated = xp.sum(_gather(table, cells.indices) * _across(cells.weights, operator.mul), axis=1)
    rows = xp.reshape(xp.permute_dims(interpolated, (2, 1, 0)), (x.shape[0], grid.width))
    # So written, autograd gives a NaN point a gradient of NaN, and the table nothing from it.
    nans = xp.sum(xp.where(cells.has_nan, x, 0.0) * math.nan, axis=1, keepdims=True)
    return xp.where(cells.has_nan, nans, rows)


def _grid_input_gradient(x: Tensor, table: Tensor, grad: Tensor, grid: Grid) -> Tensor:
    xp, cells = namespace(x), _locate(x, grid)
    corner_dots = xp.sum(_gather(table, cells.indices) * _by_level(grad, cells, grid), axis=0)
    columns = []
    for axis in range(grid.dims):
        factors = [cells.slopes(axis) if other == axis else weight for other, weight in enumerate(cells.weights)]
        columns.append(xp.sum(corner_dots * _across(factors, operator.mul), axis=(0, 1)))
    return xp.where(cells.has_nan, math.nan, xp.stack(columns, axis=1))


def _add_table_gradient(x: Tensor, grad: Tensor, grid: Grid, dst: Tensor) -> None:
    cells = _locate(x, grid)
    terms = cast(_across(cells.weights, operator.mul) * _by_level(grad, cells, grid), dtype_of(dst))
    if isinstance(dst, np.ndarray):
        np.add.at(dst, cells.indices.reshape(-1), terms.reshape(-1))
    else:
        dst.index_add_(0, cells.indices.reshape(-1), terms.reshape(-1))


def _locate(x: Tensor, grid: Grid) -> _Cells:
    xp, levels = namespace(x), levels_of(grid)

    def by_level(values: Sequence[float], dtype: object = xp.int64) -> Tensor:
        # Filled on the device: an upload would wait for it.
        return xp.concat([xp.full((1, 1), value, dtype=dtype, device=x.device) for value in values])

    has_nan = xp.any(xp.isnan(x), axis=1, keepdims=True)
    scales = by_level([level.scale for level in levels], x.dtype)
    scaled = xp.stack([xp.where(has_nan[:, 0], 0.0, x[:, axis]) for axis in range(grid.dims)])[:, None, :]
    # An infinite point on a level of one vertex would give NaN.
    scaled = xp.where(scales == 0, 0.0, scaled) * scales
    # At the clamp, float32 rounds the half away. float64 must find the same cell and weights.
    clamped = scaled.clip(-FARTHEST, FARTHEST)
    position = xp.where(xp.abs(clamped) < FARTHEST, clamped + 0.5, clamped)
    corner = xp.floor(position)
    fraction = position - corner
    is_nearest, is_smooth = grid.interpolation == "nearest", grid.interpolation == "smoothstep"

    sides = arange(1 if is_nearest else 2, x)[:, None, None]
    terms = [
        (cast(corner[axis], "int64") + sides) * by_level([level.multipliers[axis] for level in levels])
        for axis in range(grid.dims)
    ]
    is_hashed = by_level([level.hashed for level in levels], xp.bool)
    keys = xp.where(is_hashed, _across(terms, operator.xor), _across(terms, operator.add)) & 0xFFFFFFFF
    entries = keys % by_level([level.size for level in levels]) + by_level([level.start for level in levels])
    indices = entries * grid.features + arange(grid.features, x)[:, None, None, None]

    def slopes(axis: int) -> Tensor:
        rate = xp.where(xp.abs(scaled[axis]) <= FARTHEST, scales, 0.0)
        rate = rate * (6 * fraction[axis] * (1 - fraction[axis])) if is_smooth else rate
        return xp.zeros_like(rate)[None] if is_nearest else xp.stack([-rate, rate])

    uppers = fraction * fraction * (3 - 2 * fraction) if is_smooth else fraction
    weights = [xp.ones_like(upper)[None] if is_nearest else xp.stack([1 - upper, upper]) for upper in uppers]
    return _Cells(has_nan, indices, weights, slopes)


def _across(axes: Sequence[Tensor], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combines one side from each axis, for each corner."""
    corners = axes[0]
    for sides in axes[1:]:
        pairs = combine(corners[None], sides[:, None])
        corners = pairs.reshape(pairs.shape[0] * pairs.shape[1], *pairs.shape[2:])
    return corners


def _gather(table: Tensor, indices: Tensor) -> Tensor:
    if isinstance(table, np.ndarray):
        return table.take(indices)
    return table.index_select(0, indices.reshape(-1)).reshape(indices.shape)


def _by_level(grad: Tensor, cells: _Cells, grid: Grid) -> Tensor:
    """`grad` as (features, 1, levels, points), without the NaN points."""
    xp = namespace(grad)
    kept = xp.reshape(xp.where(cells.has_nan, 0.0, grad), (grad.shape[0], grid.levels, grid.features))
    return xp.stack([kept[:, :, feature].T for feature in range(grid.features)])[:, None]


def _quietly(x: Tensor) -> AbstractContextManager[object]:
    """A block in which NumPy does not warn of infinite points."""
    return np.errstate(all="ignore") if isinstance(x, np.ndarray) else nullcontext()


def _fixed_features(x: Tensor, part: Waves | Harmonics | Identity) -> Tensor:
    xp = namespace(x)
    if isinstance(part, Identity):
        return x * part.scale + part.offset
    if isinstance(part, Waves):
        return xp.reshape(_waves(x, part)[0], (x.shape[0], part.width))
    values = {index: value for index, value, _ in _harmonics(x, part.degree)}
    return xp.stack([values[index] for index in range(part.width)], axis=1)


def _fixed_input_gradient(x: Tensor, grad: Tensor, part: Waves | Harmonics | Identity) -> Tensor:
    xp = namespace(x)
    if isinstance(part, Identity):
        return grad * part.scale
    if isinstance(part, Waves):
        slopes = _waves(x, part)[1]
        return xp.sum(xp.reshape(grad, slopes.shape) * slopes, axis=2)
    return 2 * sum(grad[:, index, None] * xp.stack(slope, axis=1) for index, _, slope in _harmonics(x, part.degree))


def _waves(x: Tensor, part: Waves) -> tuple[Tensor, Tensor]:
    """The values and their derivatives, both (points, dims, features of a column)."""
    xp, x = namespace(x), x[:, :, None]
    if part.shape == "one_blob":
        edges = cast(arange(part.count + 1, x), dtype_of(x)) / part.count
        mass, density = _quartic((edges - x) * part.count, part.count)
        return mass[..., 1:] - mass[..., :-1], (density[..., :-1] - density[..., 1:]) * part.count
    octaves = arange(part.count, x)
    frequencies = cast(2**octaves, dtype_of(x))
    if part.shape == "triangle":
        turns = x * (frequencies / 2) + cast(octaves, dtype_of(x)) / 4
        centred = turns - xp.floor(turns) - 0.5
        signs = xp.where(centred < 0, -xp.ones_like(centred), 1.0)
        return 4 * signs * centred - 1, 2 * signs * frequencies
    # Whole turns leave exactly, before π brings its rounding.
    turns = x * (frequencies / 2)
    angles = (turns - xp.round(turns)) * (2 * math.pi)
    sines, cosines, rates = xp.sin(angles), xp.cos(angles), frequencies * math.pi
    shape = (*x.shape[:2], 2 * part.count)
    values, slopes = xp.stack([sines, cosines], axis=3), xp.stack([cosines * rates, -sines * rates], axis=3)
    return xp.reshape(values, shape), xp.reshape(slopes, shape)


def _quartic(distance: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """The integral and the value of the kernel 15/16 (1 - u²)², with a copy one period to each side."""
    xp = namespace(distance)
    u = xp.clip(xp.stack([distance - period, distance, distance + period]), -1.0, 1.0)
    square = u * u
    mass = u * (15 / 16 + square * (-5 / 8 + square * (3 / 16)))
    return xp.sum(mass, axis=0), xp.sum(15 / 16 * (1 - square) * (1 - square), axis=0)


def _harmonics(points: Tensor, degree: int) -> Iterator[tuple[int, Tensor, list[Tensor]]]:
    """Each feature's index, its value, and its derivatives by the direction."""
    x, y, z = 2 * points[:, 0] - 1, 2 * points[:, 1] - 1, 2 * points[:, 2] - 1
    zero = namespace(x).zeros_like(x)
    real, imaginary, real_slope, imaginary_slope = zero + 1, zero, zero, zero
    for order in range(degree):
        before, legendre, slope_before, slope = zero, zero + sectoral(order), zero, zero
        for band in range(order, degree):
            if band > order:
                up, down = rise(band, order), fall(band, order)
                slope_before, slope = slope, up * (legendre + z * slope) - down * slope_before
                before, legendre = legendre, up * z * legendre - down * before
            centre, along, across = band * band + band, legendre * real_slope, legendre * imaginary_slope
            yield centre + order, legendre * real, [along, -across, slope * real]
            if order:
                yield centre - order, legendre * imaginary, [across, along, slope * imaginary]
        real_slope, imaginary_slope = (order + 1) * real, (order + 1) * imaginary
        real, imaginary = x * real - y * imaginary, x * imaginary + y * real
