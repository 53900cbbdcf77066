"""Launches linear's WGSL shaders: a GEMV for a few rows, and for more a GEMM, perhaps with split-K."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.linear.contract import result_shape
from tilewright.ops.linear.shaders.teams import Teams, quantized_teams, takes_bytes
from tilewright.ops.linear.shaders.tiles import BLOCK_N, Arithmetic, arithmetic, tallest_tile, tile_operands
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.shaders.webgpu import normalize
from tilewright.quant.shaders.webgpu import Part, Weight, bind
from tilewright.quant.weight import Quantized
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_GEMV, _QUANTIZED_GEMV, _GEMM, _REDUCE = (
    Path(__file__).with_name(f"{name}.wgsl") for name in ("gemv", "quantized_gemv", "gemm", "split_k_reduce")
)
_GEMV_ROWS = 8
# Dense, then quantised.
_GPU_GEMV_ROWS = {Arithmetic.FLOAT32: (64, 24), Arithmetic.PAIRS: (64, 16), Arithmetic.TENSOR_CORES: (8, 4)}
_REDUCE_THREADS = 128
# WebGPU does not say how large a GPU is: so many workgroups fill an H100, and keep the partial sums under 17 MB.
_BUSY_GROUPS = 256
_MIN_K_PER_SPLIT = 128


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


class GemvConfig(NamedTuple):
    threads: int
    quads: int  # of four weight rows; a gate takes at least 2
    unroll: int
    block_m: int = 1  # rows of x that share each load of the weight


class GemmConfig(NamedTuple):
    block_m: int
    split_k: int


class GemvLimit(NamedTuple):
    rows: int  # up to which the GEMM is no quicker


@launch_rule("webgpu.linear")
def gemv_limit(is_quantized: bool, is_gpu: bool, kind: Arithmetic) -> GemvLimit:
    return GemvLimit(_GPU_GEMV_ROWS[kind][is_quantized] if is_gpu else _GEMV_ROWS)


@launch_rule("webgpu.gemv")
def gemv_config(m: int, n: int, k: int, is_gpu: bool) -> GemvConfig:
    if not is_gpu:
        # A CPU gains nothing from more threads than its vectors have lanes, and pays for each barrier.
        return GemvConfig(threads=8, quads=2, unroll=1)
    if m > 2:
        # Sharing a load among 8 rows was no faster on an H200, and more threads were slower.
        return GemvConfig(threads=32, quads=2, unroll=1, block_m=4)
    if n >= 8192:
        # There are workgroups enough to fill the GPU, so each takes more rows, and shares its x among them.
        return GemvConfig(threads=32 if k <= 2048 else 128, quads=2, unroll=1)
    return GemvConfig(threads=clamp(next_power_of_two(k) // 16, 32, 128), quads=1, unroll=2)


@launch_rule("webgpu.quantized_gemv")
def quantized_gemv_config(m: int, n: int, k: int, in_bytes: bool, traits: Traits) -> Teams:
    return quantized_teams(min(next_power_of_two(m), 4), n, k, in_bytes, traits)


@launch_rule("webgpu.gemm")
def gemm_config(m: int, n: int, k: int, is_gpu: bool, tallest: int, kind: Arithmetic) -> GemmConfig:
    """The tallest tile that the rows mostly fill, and as many splits as a large GPU has room for."""
    block_m = next((size for size in (128, 64) if size <= tallest and ceil_div(m, size) * size <= m * 4 // 3), 32)
    is_small = kind is not Arithmetic.TENSOR_CORES and block_m == 32
    busy = _BUSY_GROUPS * (2 if is_small else 1)
    tiles = ceil_div(m, block_m) * ceil_div(n, BLOCK_N)
    most = max(k // _MIN_K_PER_SPLIT, 1) if is_gpu else 1
    return GemmConfig(block_m, clamp(busy // max(tiles, 1), 1, most))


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
    m, k, outputs = math.prod(x.shape[:-1]), x.shape[-1], y.shape[-1]
    gain, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
    epilogue = Epilogue(bias, activation, gated, scale, residual)
    is_gpu, kind = x.owner.traits().is_gpu, arithmetic(x, weight, out_dtype)
    if m > gemv_limit(isinstance(weight, Quantized), is_gpu, kind).rows:
        _gemm(x, weight, norm, kind, epilogue, y)
        return y
    if norm is not None and m > _GEMV_ROWS:
        # A GEMV would repeat this in every workgroup, which with many rows costs more than a launch.
        x = normalize(x, gain, None, None, eps, offset, 1.0, False)[0]
        norm, gain, offset = None, None, 0.0

    matrix, parts = bind("weight", weight, 8)
    tiling = _gemv_tiling(x, m, weight.shape[0], parts, gated)
    prologue = {"NORMED": norm is not None, "OFFSET": offset != 0}
    launch_within_limits(
        _QUANTIZED_GEMV if parts else _GEMV,
        ceil_div(m, tiling["BLOCK_M"]) * ceil_div(outputs, tiling["BLOCK_OUTPUTS"]),
        reads={"x": Operand(x, 8, k), **matrix, "gain": Operand(gain, 8, k)} | epilogue.reads(outputs),
        writes={"y": Operand(y, 4, outputs)},
        constants=epilogue.constants(outputs) | tiling | prologue | {"K": k, "PARTS": parts},
        params={"rows": m, "k": k, "eps": eps, "weight_offset": offset, "scale": scale},
    )
    return y


def _gemv_tiling(x: Array, m: int, n: int, parts: tuple[Part, ...], gated: bool) -> dict[str, int]:
    k, traits, in_bytes = x.shape[-1], x.owner.traits(), takes_bytes(x, parts)
    config = quantized_gemv_config(m, n, k, in_bytes, traits) if parts else gemv_config(m, n, k, traits.is_gpu)
    # With a gate, quads go in pairs: one of gate, then one of up.
    config = config._replace(quads=config.quads + config.quads % 2 * gated)
    outputs = {"BLOCK_OUTPUTS": config.quads * (2 if gated else 4)}
    if isinstance(config, GemvConfig):
        return {name.upper(): value for name, value in config._asdict().items()} | outputs
    # Up's quads start where gate ends.
    straddles = any(part.first_row % 4 or (gated and n % 8) for part in parts[1:])
    return config.constants(in_bytes) | outputs | {"STRADDLES": straddles}


def _gemm(x: Array, weight: Weight, norm: Norm | None, kind: Arithmetic, epilogue: Epilogue, y: Array) -> None:
    m, n, k, outputs = math.prod(x.shape[:-1]), weight.shape[0], x.shape[-1], y.shape[-1]
    traits = x.owner.traits()
    config = gemm_config(m, n, k, traits.is_gpu, tallest_tile(traits, kind), kind)
    reads, constants = tile_operands(x, weight, norm, kind, config.block_m)
    out, own = (y, epilogue) if config.split_k == 1 else (new_output(x, (config.split_k, m, n), "float32"), Epilogue())
    columns, block_outputs, tiles_m = out.shape[-1], BLOCK_N // (2 if own.gated else 1), ceil_div(m, config.block_m)
    tiles = tiles_m * ceil_div(columns, block_outputs)
    launch_within_limits(
        _GEMM,
        tiles * config.split_k,
        reads=reads | own.reads(columns),
        writes={"y": Operand(out, 4, columns)},
        constants=constants | own.constants(columns) | {"BLOCK_OUTPUTS": block_outputs},
        params={
            "rows": config.split_k * m,
            "x_rows": m,
            "tiles": tiles,
            "tiles_m": tiles_m,
            "k_per_split": ceil_div(k, config.split_k * constants["BLOCK_K"]) * constants["BLOCK_K"],
            "scale": own.scale,
        },
        group_flops=2 * config.block_m * BLOCK_N * ceil_div(k, config.split_k),
    )
    if config.split_k > 1:
        launch(
            _REDUCE,
            ceil_div(m * ceil_div(outputs, 4), _REDUCE_THREADS),
            reads={"partials": Operand(out, 4, outputs)} | epilogue.reads(outputs),
            writes={"y": Operand(y, 4, outputs)},
            constants=epilogue.constants(outputs) | {"THREADS": _REDUCE_THREADS},
            params={"rows": m, "split_k": config.split_k, "scale": epilogue.scale},
        )
