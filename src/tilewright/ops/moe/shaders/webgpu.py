"""Launches the shaders of the layer's steps, and the layer as a run of them."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.moe.contract import BAD_EXPERT, BAD_OFFSETS, BAD_SLOT
from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_ROUTE, _DISPATCH, _TILE_TABLE, _GROUPED, _COMBINE = (
    Path(__file__).with_name(f"{name}.wgsl") for name in ("route", "dispatch", "tile_table", "grouped_gemm", "combine")
)
_GATE_UP, _DOWN = (Path(__file__).with_name(f"{name}_gemv.wgsl") for name in ("gate_up", "down"))
# A CPU gains nothing from more threads than its vectors have lanes, and pays for each barrier.
_CPU_THREADS = 8


class Threads(NamedTuple):
    threads: int


class Unrolled(NamedTuple):
    threads: int
    unroll: int


class Tiling(NamedTuple):
    block_m: int  # 32, 64 or 128


class LayerConfig(NamedTuple):
    few_tokens: int  # up to this many take GEMVs, and skip the sort


@launch_rule("webgpu.moe_route")
def route_config(num_experts: int) -> Threads:
    return Threads(clamp(next_power_of_two(num_experts), 32, 256))


@launch_rule("webgpu.moe_dispatch")
def dispatch_config(many_routes: bool) -> Threads:
    return Threads(256 if many_routes else 64)


@launch_rule("webgpu.moe_gemm")
def gemm_config(typical_rows: int) -> Tiling:
    # Half of each expert's last tile is wasted, on average.
    return Tiling(128 if typical_rows >= 384 else 64 if typical_rows >= 48 else 32)


@launch_rule("webgpu.moe_combine")
def combine_config(top_k: int) -> Unrolled:
    return Unrolled(threads=256, unroll=clamp(top_k, 1, 8))


@launch_rule("webgpu.moe")
def layer_config(num_experts: int, top_k: int) -> LayerConfig:
    # Without the sort an expert is read once for each route to it. With no tensor cores, even a low tile costs more.
    return LayerConfig(few_tokens=2 * num_experts // max(top_k, 1))


def _threads(k: int, is_quantized: bool, is_gpu: bool, most: int) -> int:
    """Enough for each to take two chunks of a row. A chunk is 8 dense weights, or 32 quantised ones."""
    return clamp(next_power_of_two(k) // (64 if is_quantized else 16), 32, most) if is_gpu else _CPU_THREADS


@launch_rule("webgpu.moe_gate_up_gemv")
def gate_up_config(hidden: int, is_quantized: bool, is_gpu: bool) -> Unrolled:
    return Unrolled(_threads(hidden, is_quantized, is_gpu, 128), unroll=2 if is_gpu else 1)


@launch_rule("webgpu.moe_down_gemv")
def down_config(k: int, is_quantized: bool, is_gpu: bool) -> Threads:
    return Threads(_threads(k, is_quantized, is_gpu, 256))


def route(logits: Array, bias: Array | None, top_k: int, score: str, renormalize: bool) -> tuple[Array, Array]:
    num_experts, shape = logits.shape[-1], (*logits.shape[:-1], top_k)
    weights, experts = new_output(logits, shape, "float32"), new_output(logits, shape, "int32")
    options = {"EXPERTS": num_experts, "TOP_K": top_k, "SCORE": score, "RENORMALIZE": renormalize}
    launch(
        _ROUTE,
        logits.size // num_experts,
        reads={"logits": logits, "bias": bias},
        writes={"weights": weights, "experts": experts},
        constants=options | {"THREADS": route_config(num_experts).threads},
    )
    return weights, experts


def dispatch(experts: Array, num_experts: int) -> tuple[Array, Array, Array]:
    count, top_k = experts.size, max(experts.shape[-1], 1)
    slots, tokens, offsets = (new_output(experts, shape) for shape in (experts.shape, (count,), (num_experts + 1,)))
    launch(
        _DISPATCH,
        num_experts + 1,
        reads={"experts": experts},
        writes={"slots": slots, "tokens": tokens, "offsets": offsets},
        constants={"THREADS": dispatch_config(count > 2048).threads, "EXPERTS": num_experts, "TOP_K": top_k},
        params={"route_count": count},
        fault=BAD_EXPERT,
    )
    return slots, tokens, offsets


class _Tiles(NamedTuple):
    table: Array
    block_m: int
    row_count: int


def _cut_tiles(offsets: Array, row_count: int) -> _Tiles:
    num_experts = offsets.size - 1
    block_m = gemm_config(row_count // num_experts).block_m
    # Each expert may end in a part of a tile, as may the unowned rows on either side.
    tile_count = min(row_count, row_count // block_m + num_experts + 2)
    table = new_output(offsets, (tile_count, 4))
    launch(
        _TILE_TABLE,
        1,
        reads={"offsets": offsets},
        writes={"table": Operand(table, 4, 4)},
        constants={"THREADS": 64, "EXPERTS": num_experts, "BLOCK_M": block_m},
        params={"row_count": row_count, "tile_count": tile_count},
        fault=BAD_OFFSETS,
    )
    return _Tiles(table, block_m, row_count)


def _multiply(
    x: Array, weight: Weight, tiles: _Tiles, tokens: Array | None = None, activation: str | None = None
) -> Array:
    """With `tokens`, this is the layer's first GEMM: gathered and gated."""
    gated = tokens is not None
    _, n, k = weight.shape
    # A tile multiplies by 128 rows of the weight. Gated, they are 64 of gate and 64 of up.
    outputs, block_outputs = (n // 2, 64) if gated else (n, 128)
    out, tiles_n = new_output(x, (tiles.row_count, outputs)), ceil_div(outputs, block_outputs)
    sizes = {"K": k, "OUTPUTS": outputs, "BLOCK_OUTPUTS": block_outputs, "TILES_N": tiles_n}
    matrix, parts = bind("weight", weight, 4)
    launch(
        _GROUPED,
        len(tiles.table) * tiles_n,
        reads={"x": Operand(x, 4, k), **matrix, "tokens": Operand(tokens), "table": Operand(tiles.table, 4, 4)},
        writes={"out": Operand(out, 4, outputs)},
        constants={"THREADS": 2 * tiles.block_m, "BLOCK_M": tiles.block_m, "GATED": gated, "ACTIVATION": activation}
        | {"PARTS": parts, **sizes},
    )
    return out


def multiply_groups(x: Array, weight: Weight, offsets: Array) -> Array:
    return _multiply(x, weight, _cut_tiles(offsets, len(x)))


def combine(rows: Array, slots: Array, weights: Array) -> Array:
    return _sum_routes(rows, slots, weights, None, 1.0, BAD_SLOT)


def _sum_routes(
    rows: Array, slots: Array, weights: Array, residual: Array | None, scale: float, fault: Fault | None
) -> Array:
    """Slots from our own sort need no `fault`: it has reported any bad expert."""
    (row_count, width), top_k, token_count = rows.shape, slots.shape[-1], math.prod(slots.shape[:-1])
    out = new_output(rows if residual is None else residual, (*slots.shape[:-1], width))
    threads, unroll = combine_config(top_k)
    # Slots are checked even where there are no rows or no columns.
    inputs = {"rows": Operand(rows if rows.size else None, 8, width), "residual": Operand(residual, 8, width)}
    launch(
        _COMBINE,
        ceil_div(token_count * max(ceil_div(width, 8), 1), threads),
        reads={"slots": slots, "weights": weights, **inputs},
        writes={"out": Operand(out, 8, width)},
        constants={
            "THREADS": threads,
            "WIDTH": width,
            "TOP_K": top_k,
            "UNROLL": unroll,
            "FLAGS_FAULT": fault is not None,
        },
        params={"token_count": token_count, "row_count": row_count, "scale": scale},
        fault=fault,
    )
    return out


def mix(
    x: Array,
    gate_up: Weight,
    down: Weight,
    experts: Array,
    weights: Array,
    residual: Array | None,
    activation: str | None,
    scale: float,
) -> Array:
    num_experts, has_work = down.shape[0], math.prod(down.shape) and experts.size
    if math.prod(x.shape[:-1]) <= layer_config(num_experts, experts.shape[-1]).few_tokens and has_work:
        return _gemv_layer(x, gate_up, down, experts, weights, residual, activation, scale)
    slots, tokens, offsets = dispatch(experts, num_experts)
    tiles = _cut_tiles(offsets, len(tokens))
    rows = _multiply(x, gate_up, tiles, tokens, activation)
    rows = _multiply(rows, down, tiles)
    return _sum_routes(rows, slots, weights, residual, scale, None)


def _gemv_layer(
    x: Array,
    gate_up: Weight,
    down: Weight,
    experts: Array,
    weights: Array,
    residual: Array | None,
    activation: str | None,
    scale: float,
) -> Array:
    (num_experts, hidden, inner), top_k, is_gpu = down.shape, experts.shape[-1], x.owner.traits().is_gpu
    sizes = {"EXPERTS": num_experts, "HIDDEN": hidden, "INNER": inner, "TOP_K": top_k}
    gated = new_output(x, (experts.size, inner))
    matrix, parts = bind("gate_up", gate_up, 8)
    threads, unroll = gate_up_config(hidden, bool(parts), is_gpu)
    launch(
        _GATE_UP,
        experts.size * ceil_div(inner, 4),
        reads={"x": Operand(x, 8, hidden), **matrix, "experts": experts},
        writes={"gated": Operand(gated, 4, inner)},
        constants={"THREADS": threads, "UNROLL": unroll, "ACTIVATION": activation, "PARTS": parts, **sizes},
        fault=BAD_EXPERT,
    )
    out = new_output(x if residual is None else residual, x.shape)
    matrix, parts = bind("down", down, 8)
    inputs = {"gated": Operand(gated, 8, inner), **matrix}
    launch(
        _DOWN,
        experts.size // top_k * ceil_div(hidden, 4),
        reads={"experts": experts, "weights": weights, "residual": Operand(residual, 4, hidden), **inputs},
        writes={"out": Operand(out, 4, hidden)},
        constants={"THREADS": down_config(top_k * inner, bool(parts), is_gpu).threads, "PARTS": parts, **sizes},
        params={"scale": scale},
    )
    return out
