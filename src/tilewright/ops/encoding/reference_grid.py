"""A grid in plain array code. Work arrays have shape (corners, levels, points), so that loops over them are long."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.ops._common.array_api import arange, cast, namespace
from tilewright.ops.encoding.levels import FARTHEST, levels_of
from tilewright.ops.encoding.parts import Grid
from tilewright.spec import Tensor, dtype_of


class _Cells(NamedTuple):
    # (points, 1): the point has a NaN.
    lost: Tensor
    # (features, corners, levels, points): where in the table the corners' values are.
    indices: Tensor
    # For each axis, (sides, levels, points): the weights of the cell's sides, and their derivatives.
    weights: list[Tensor]
    slopes: Callable[[int], Tensor]


def features(x: Tensor, table: Tensor, grid: Grid) -> Tensor:
    xp, cells = namespace(x), _locate(x, grid)
    mixed = xp.sum(_gather(table, cells.indices) * _across(cells.weights, operator.mul), axis=1)
    rows = xp.reshape(xp.permute_dims(mixed, (2, 1, 0)), (x.shape[0], grid.width))
    # So written, autograd gives a lost point a gradient of NaN, and the table nothing from it.
    spoilt = xp.sum(xp.where(cells.lost, x, 0.0) * math.nan, axis=1, keepdims=True)
    return xp.where(cells.lost, spoilt, rows)


def input_gradient(x: Tensor, table: Tensor, grad: Tensor, grid: Grid) -> Tensor:
    xp, cells = namespace(x), _locate(x, grid)
    pulls = xp.sum(_gather(table, cells.indices) * _by_level(grad, cells, grid), axis=0)
    columns = []
    for axis in range(grid.dims):
        factors = [cells.slopes(axis) if other == axis else weight for other, weight in enumerate(cells.weights)]
        columns.append(xp.sum(pulls * _across(factors, operator.mul), axis=(0, 1)))
    return xp.where(cells.lost, math.nan, xp.stack(columns, axis=1))


def add_table_gradient(x: Tensor, grad: Tensor, grid: Grid, dst: Tensor) -> None:
    cells = _locate(x, grid)
    shares = cast(_across(cells.weights, operator.mul) * _by_level(grad, cells, grid), dtype_of(dst))
    if isinstance(dst, np.ndarray):
        np.add.at(dst, cells.indices.reshape(-1), shares.reshape(-1))
    else:
        dst.index_add_(0, cells.indices.reshape(-1), shares.reshape(-1))


def _locate(x: Tensor, grid: Grid) -> _Cells:
    xp, levels = namespace(x), levels_of(grid)

    def by_level(values: Sequence[float], dtype: object = xp.int64) -> Tensor:
        # Filled on the device: an upload would wait for it.
        return xp.concat([xp.full((1, 1), value, dtype=dtype, device=x.device) for value in values])

    lost = xp.any(xp.isnan(x), axis=1, keepdims=True)
    scales = by_level([level.scale for level in levels], x.dtype)
    scaled = xp.stack([xp.where(lost[:, 0], 0.0, x[:, axis]) for axis in range(grid.dims)])[:, None, :]
    # An infinite point on a level of one vertex would give NaN.
    scaled = xp.where(scales == 0, 0.0, scaled) * scales
    position = scaled.clip(-FARTHEST, FARTHEST) + 0.5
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
    return _Cells(lost, indices, weights, slopes)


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
    """`grad` as (features, 1, levels, points), without the lost points."""
    xp = namespace(grad)
    kept = xp.reshape(xp.where(cells.lost, 0.0, grad), (grad.shape[0], grid.levels, grid.features))
    return xp.stack([kept[:, :, feature].T for feature in range(grid.features)])[:, None]
