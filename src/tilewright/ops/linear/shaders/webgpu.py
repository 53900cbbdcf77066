"""Launches linear's shaders: the mat-vec for a few rows. More go to the tiled product."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.shaders.webgpu_gemm import Epilogue, multiply_tiles
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.shaders.webgpu import normalize
from tilewright.quant.formats import GROUP
from tilewright.quant.shaders.webgpu import Part, Weight, bind
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_MATVEC = Path(__file__).with_name("matvec.wgsl")
_PACKED_MATVEC = Path(__file__).parents[2] / "quantized" / "shaders" / "matvec.wgsl"
_MATVEC_ROWS = 8
# On a GPU, the tiled product is no quicker up to these.
_PACKED_MATVEC_ROWS, _DENSE_MATVEC_ROWS = 24, 64


class MatvecPlan(NamedTuple):
    threads: int
    quads: int  # of four weight rows; a gate takes at least 2
    unroll: int
    x_rows: int = 1  # that share each load of the weight


class PackedMatvecPlan(NamedTuple):
    threads: int  # a multiple of 8
    quads: int  # of four weight rows; even
    batch: int  # quads that are loaded together; it divides `quads`
    ahead: bool  # a batch is loaded while the one before it is multiplied, and the first before x


@launch_rule("webgpu.matvec")
def matvec_plan(rows: int, weight_rows: int, depth: int, is_gpu: bool) -> MatvecPlan:
    if not is_gpu:
        # A processor gains nothing from more threads than its vectors have lanes, and pays for each barrier.
        return MatvecPlan(threads=8, quads=2, unroll=1)
    if rows > 2:
        # Sharing a load among 8 rows was no faster on an H200, and more threads were slower.
        return MatvecPlan(threads=32, quads=2, unroll=1, x_rows=4)
    if weight_rows >= 8192:
        # There are workgroups enough to fill the GPU, so each takes more rows, and shares its x among them.
        return MatvecPlan(threads=32 if depth <= 2048 else 128, quads=2, unroll=1)
    return MatvecPlan(threads=clamp(next_power_of_two(depth) // 16, 32, 128), quads=1, unroll=2)


@launch_rule("webgpu.packed_matvec")
def packed_matvec_plan(weight_rows: int, depth: int, gated: bool, is_gpu: bool) -> PackedMatvecPlan:
    if not is_gpu:
        return PackedMatvecPlan(threads=8, quads=8, batch=1, ahead=False)
    # A thread for each group of a row, in equal passes of at most 256.
    warps = max(ceil_div(depth // GROUP, 32), 1)
    threads = 32 * ceil_div(warps, ceil_div(warps, 8))
    if threads > 128 and weight_rows <= 4096 and not gated:
        # Few, deep rows: the most workgroups, and the least code.
        return PackedMatvecPlan(threads=128, quads=1, batch=1, ahead=False)
    if threads > 128:
        return PackedMatvecPlan(threads, quads=2, batch=2, ahead=False)
    return PackedMatvecPlan(threads, quads=4 if weight_rows > 4096 else 2, batch=1, ahead=True)


def _split_matvec(
    rows: int, weight_rows: int, depth: int, parts: tuple[Part, ...], gated: bool, is_gpu: bool
) -> dict[str, int]:
    """The constants that say how a mat-vec's work is shared out."""
    plan = (
        packed_matvec_plan(weight_rows, depth, gated, is_gpu)
        if parts
        else matvec_plan(rows, weight_rows, depth, is_gpu)
    )
    # With a gate, quads go in pairs: the gates, then their partners.
    quads = plan.quads + plan.quads % 2 if gated else plan.quads
    group_outputs = quads * (2 if gated else 4)
    shared = {"THREADS": plan.threads, "QUADS": quads, "GROUP_OUTPUTS": group_outputs}
    if isinstance(plan, MatvecPlan):
        return shared | {"UNROLL": plan.unroll, "X_ROWS": plan.x_rows}
    straddles = any(gated or part.first_row % group_outputs for part in parts[1:])
    return shared | {"BATCH": plan.batch, "STRADDLES": straddles, "AHEAD": plan.ahead, "X_ROWS": 1}


def multiply(
    x: Array,
    weight: Weight,
    bias: Array | None,
    norm: Norm | None,
    activation: str | None,
    gated: bool,
    scale: float,
    residual: Array | None,
    out_dtype: str,
) -> Array:
    y = new_output(x, result_shape(x, weight, gated), out_dtype)
    rows, depth, outputs = math.prod(x.shape[:-1]), x.shape[-1], y.shape[-1]
    gain, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    epilogue = Epilogue(bias, activation, gated, scale, residual)
    is_gpu = x.owner.traits().is_gpu
    gpu_rows = _PACKED_MATVEC_ROWS if isinstance(weight, Quantized) else _DENSE_MATVEC_ROWS
    if norm is not None and rows > _MATVEC_ROWS:
        # A mat-vec would repeat this in every workgroup, which with many rows costs more than a launch.
        x = normalize(x, gain, None, None, eps, offset, 1.0, False)[0]
        norm, gain, offset = None, None, 0.0
    if rows > (gpu_rows if is_gpu else _MATVEC_ROWS):
        multiply_tiles(x, weight, epilogue, y)
        return y

    matrix, parts = bind("weight", weight, 8)
    split = _split_matvec(rows, weight.shape[0], depth, parts, gated, is_gpu)
    prologue = {"NORMED": norm is not None, "OFFSET": offset != 0}
    launch(
        _PACKED_MATVEC if parts else _MATVEC,
        ceil_div(rows, split["X_ROWS"]) * ceil_div(outputs, split["GROUP_OUTPUTS"]),
        reads={"x": Operand(x, 8, depth), **matrix, "gain": Operand(gain, 8, depth)} | epilogue.reads(outputs),
        writes={"y": Operand(y, 4, outputs)},
        constants=epilogue.constants(outputs) | split | prologue | {"DEPTH": depth, "PARTS": parts},
        params={"rows": rows, "depth": depth, "eps": eps, "weight_offset": offset, "scale": scale},
    )
    return y
