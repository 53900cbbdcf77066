"""Launches the tiled product, for many rows: whole, or split along its depth and then joined."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp

_GEMM, _JOIN = (Path(__file__).with_name(name) for name in ("gemm.wgsl", "join.wgsl"))
_TILE_COLUMNS, _SLICE_DEPTH, _JOIN_THREADS = 128, 16, 128
# By a tile's rows. WebGPU does not say how large a GPU is: these fill an H100, and keep the splits' sums under 17 MB.
_BUSY_THREADS = {128: 1 << 16, 64: 1 << 15, 32: 1 << 15}
_LEAST_SPLIT_DEPTH = 128


class Epilogue(NamedTuple):
    bias: Array | None = None
    activation: str | None = None
    gated: bool = False
    scale: float = 1.0
    residual: Array | None = None

    def reads(self, outputs: int) -> dict[str, Operand]:
        return {"bias": Operand(self.bias, 4, outputs), "residual": Operand(self.residual, 4, outputs)}

    def constants(self, outputs: int) -> dict[str, object]:
        return {"OUTPUTS": outputs, "GATED": self.gated, "ACTIVATION": self.activation}


class GemmPlan(NamedTuple):
    tile_rows: int
    splits: int


@launch_rule("webgpu.gemm")
def gemm_plan(rows: int, weight_rows: int, depth: int, is_gpu: bool) -> GemmPlan:
    """The tallest tile that the rows mostly fill, and as many splits as a large GPU has room for."""
    tall = next((tall for tall in (128, 64) if ceil_div(rows, tall) * tall <= rows * 4 // 3), 32)
    threads = 2 * tall * ceil_div(rows, tall) * ceil_div(weight_rows, _TILE_COLUMNS)
    most = max(depth // _LEAST_SPLIT_DEPTH, 1) if is_gpu else 1
    return GemmPlan(tall, clamp(_BUSY_THREADS[tall] // max(threads, 1), 1, most))


def multiply_tiles(x: Array, weight: Weight, epilogue: Epilogue, y: Array) -> None:
    rows, outputs = math.prod(x.shape[:-1]), y.shape[-1]
    plan = gemm_plan(rows, weight.shape[0], x.shape[-1], x.owner.traits().is_gpu)
    if plan.splits == 1:
        _launch_tiles(x, weight, epilogue, y, plan)
        return
    sums = new_output(x, (plan.splits, rows, weight.shape[0]), "float32")
    _launch_tiles(x, weight, Epilogue(), sums, plan)
    launch(
        _JOIN,
        ceil_div(rows * ceil_div(outputs, 4), _JOIN_THREADS),
        reads={"sums": Operand(sums, 4, outputs)} | epilogue.reads(outputs),
        writes={"y": Operand(y, 4, outputs)},
        constants=epilogue.constants(outputs) | {"THREADS": _JOIN_THREADS},
        params={"rows": rows, "splits": plan.splits, "scale": epilogue.scale},
    )


def _launch_tiles(x: Array, weight: Weight, epilogue: Epilogue, y: Array, plan: GemmPlan) -> None:
    rows, depth, outputs = math.prod(x.shape[:-1]), x.shape[-1], y.shape[-1]
    tile_outputs, row_tiles = _TILE_COLUMNS // (2 if epilogue.gated else 1), ceil_div(rows, plan.tile_rows)
    tiles = row_tiles * ceil_div(outputs, tile_outputs)
    matrix, parts = bind("weight", weight, 4)
    tiling = {"THREADS": 2 * plan.tile_rows, "TILE_ROWS": plan.tile_rows, "TILE_OUTPUTS": tile_outputs}
    launch(
        _GEMM,
        tiles * plan.splits,
        reads={"x": Operand(x, 4, depth), **matrix} | epilogue.reads(outputs),
        writes={"y": Operand(y, 4, outputs)},
        constants=epilogue.constants(outputs) | tiling | {"DEPTH": depth, "PARTS": parts},
        params={
            "rows": plan.splits * rows,
            "x_rows": rows,
            "tiles": tiles,
            "row_tiles": row_tiles,
            "split_depth": ceil_div(depth, plan.splits * _SLICE_DEPTH) * _SLICE_DEPTH,
            "scale": epilogue.scale,
        },
    )
