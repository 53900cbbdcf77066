"""The encodings' cases and workloads."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops._common.case import EVERY_BACKEND, Case, Data, Layout, Workload, normal
from tilewright.ops.encoding import encode, encode_backward
from tilewright.ops.encoding.levels import levels_of, table_size
from tilewright.ops.encoding.parts import Encoding, Grid, Harmonics, Identity, Padding, Waves, width_of
from tilewright.spec import Shape, Tensor

_UNORDERED = ("dst", "the gradient of table")
_SHADERS = ("webgpu", "vulkan")
_ON_GPU = ("triton", *_SHADERS)
_REPLICAS = {f"{backend}.grid_scatter.replicated": 2 for backend in _ON_GPU}
_LARGE: dict[str, Any] = {"backends": _ON_GPU, "slow": _ON_GPU}

# Two levels of each are dense, and the rest hashed.
_PLANE = (Grid(2, levels=4, log2_size=6, base_resolution=4, scale=1.9),)
_VOLUME = (Grid(3, levels=5, log2_size=7, base_resolution=3, scale=1.5, interpolation="smoothstep"),)
_FOUR_AXES = (Grid(4, 2, 4, 7, 3, hash="prime"),)
_WAVES = (Waves(2, 5), Waves(2, 3, "triangle", first=1), Waves(1, 8, "one_blob", first=2))
_COMPOSITE = (*_PLANE, Harmonics(3, first=2), Identity(2, 2.0, -1.0, first=5), Padding(5))
_TWO_GRIDS = (Identity(1), Grid(1, 3, 1, 3, 5, storage="dense", first=3), replace(_PLANE[0], first=2), Padding(2, 0.0))
_IMAGE = (Grid(2, log2_size=15, scale=1.5),)
_SDF = (Grid(3, log2_size=19, scale=1.5),)


def _points(shape: Shape, dtype: str = "float32", layout: Layout = "contiguous", reach: float = 0.0) -> Data:
    return Data(shape, dtype, lambda rng: rng.uniform(-reach, 1 + reach, shape), layout)


def _inside_cells(count: int, grid: Grid, reach: float = 0.0) -> Data:
    """The derivative jumps at a cell's face, where float64 may find another cell, which would excuse any error."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        values = rng.uniform(-reach, 1 + reach, 2 * count * grid.dims)
        positions = values[:, None] * [level.scale for level in levels_of(grid)] + 0.5
        is_inside = (np.abs(positions - np.rint(positions)) > 0.004).all(axis=1)
        return values[is_inside][: count * grid.dims].reshape(count, grid.dims)

    return Data((count, grid.dims), "float32", draw)


def _pair(
    name: str,
    x: Data,
    encoding: Encoding,
    dtype: str = "float32",
    *,
    out_dtype: str | None = None,
    input_gradient: bool = True,
    all_zeros: tuple[bool, bool] = (False, False),
    **case: Any,
) -> list[Case]:
    """One encoding through both ops, each with its own `all_zeros`."""
    size = table_size(encoding)
    flat: Layout = "contiguous" if x.layout == "expanded" else x.layout
    table = normal((size,), dtype, layout=flat) if size else None
    given: dict[str, Any] = {"x": x, "table": table, "encoding": encoding}
    case.setdefault("backends", EVERY_BACKEND)
    forward = Case("encode", name, given | {"out_dtype": out_dtype}, unordered=_UNORDERED, **case)
    given |= {
        "grad_out": normal((*x.shape[:-1], width_of(encoding)), dtype, layout=x.layout),
        "dst": normal((size,), layout=flat) if size else None,
        "input_gradient": input_gradient,
    }
    # Under autograd the forward case has launched these kernels already.
    backward = replace(forward, op="encode_backward", arguments=given, gradients=False, compiled=False)
    return [replace(forward, all_zeros=all_zeros[0]), replace(backward, all_zeros=all_zeros[1])]


def _extreme_points(dims: int) -> Data:
    x = _points((24, dims), reach=2.0)
    values = (math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**32), 0.0, 1.0)
    for row, value in enumerate(values):
        x = x.with_value((2 * row, row % dims), value)
    return x


CASES = [
    *_pair("a composite", _points((2, 19, 7)), _COMPOSITE, gradients=True, compiled=True),
    *_pair("a plane", _points((150, 2)), _PLANE, out_dtype="float16"),
    *_pair("a smooth volume", _points((70, 3)), _VOLUME, gradients=True),
    *_pair("a plane, with non-finite and huge points", _extreme_points(2), _PLANE),
    *_pair("a smooth volume, with non-finite and huge points", _extreme_points(3), _VOLUME),
    *_pair("waves", _points((45, 3), reach=1.0), _WAVES, gradients=True),
    *_pair("harmonics of degree 8", _points((21, 3)), (Harmonics(8),), slow=_SHADERS),
    *_pair("two grids that share a column", _points((33, 5), "float16"), _TWO_GRIDS, "float16", gradients=True),
    *_pair("four dimensions", _points((20, 4), "bfloat16", reach=0.5), _FOUR_AXES, "bfloat16"),
    *_pair("tiled, nearest", _points((40, 2)), (Grid(2, 3, 8, 0, 3, 2.0, "nearest", "tiled"),), gradients=True),
    *_pair("shifted", _points((33, 2), layout="shifted"), _PLANE, "float16"),
    *(
        case
        for layout in ("transposed", "padded", "strided", "expanded")
        for case in _pair(layout, _points((9, 2), layout=layout), _PLANE, slow=_SHADERS)
    ),
    *_pair("replicas of two levels, no dx", _points((300, 2)), _PLANE, input_gradient=False, force=_REPLICAS)[1:],
    *_pair("no points", _points((0, 2)), _PLANE, gradients=True, all_zeros=(True, False)),
    *_pair("one point", _points((2,)), _PLANE),
    *_pair("only padding", _points((5, 2)), (Padding(3), Padding(0)), all_zeros=(False, True), slow=_SHADERS),
    *_pair("many points", _points((1 << 15, 5)), _TWO_GRIDS, gradients=True, compiled=True, **_LARGE),
    *_pair("an image field", _inside_cells(40011, *_IMAGE), _IMAGE, out_dtype="float16", **_LARGE),
    *_pair("a distance field", _inside_cells(5003, *_SDF, reach=0.1), _SDF, out_dtype="float16", **_LARGE),
    *_pair("40 levels", _points((300, 3)), (Grid(3, 40, 8, 10, 2, 1.1, hash="reversed_prime"),), slow=_ON_GPU),
    *_pair("many waves", _points((300, 2)), (Waves(2, 32), Waves(2, 256, "one_blob")), slow=_ON_GPU),
]  # fmt: skip


def _with_table_gradient(x: Tensor, table: Tensor, encoding: Encoding, grad_out: Tensor, dst: Tensor) -> Tensor:
    features = encode(x, table, encoding, out_dtype="float16")
    encode_backward(x, table, grad_out, encoding, dst=dst, input_gradient=False)
    return features


def _workloads(name: str, encoding: Encoding, dims: int, points: int = 1 << 18) -> list[Workload]:
    size, width = table_size(encoding), width_of(encoding)
    name = f"{name}, {points:,} points"
    given = {"x": _points((points, dims)), "table": normal((size,)), "encoding": encoding}
    moved = points * (4 * dims + 2 * width) + 4 * size
    return [
        Workload("encode", name, given | {"out_dtype": "float16"}, moved),
        Workload(
            "encode", f"{name}, with the table's gradient",
            given | {"grad_out": normal((points, width)), "dst": normal((size,))},
            moved + points * (4 * dims + 4 * width) + 8 * size, call=_with_table_gradient,
        ),
    ]  # fmt: skip


WORKLOADS = [*_workloads("2-D hash grid, 2^15 entries", _IMAGE, 2), *_workloads("3-D hash grid, 2^19 entries", _SDF, 3)]
