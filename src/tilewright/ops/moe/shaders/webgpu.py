"""Launches the shaders of the layer's steps, and the layer as a run of them."""

import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.moe.contract import BAD_EXPERT, BAD_OFFSETS, BAD_SLOT
from tilewright.ops.moe.shaders import webgpu_few_tokens
from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_ROUTE, _DISPATCH, _TILE_TABLE, _GROUPED, _COMBINE = (
    Path(__file__).with_name(f"{name}.wgsl") for name in ("route", "dispatch", "tile_table", "grouped", "combine")
)


class Threads(NamedTuple):
    threads: int


class Unrolled(NamedTuple):
    threads: int
    unroll: int


class Tiling(NamedTuple):
    tile_rows: int  # 32, 64 or 128


class LayerPlan(NamedTuple):
    few_tokens: int  # up to this many skip the sort


@launch_rule("webgpu.moe_route")
def route_plan(num_experts: int) -> Threads:
    return Threads(clamp(next_power_of_two(num_experts), 32, 256))


@launch_rule("webgpu.moe_dispatch")
def dispatch_plan(many_routes: bool) -> Threads:
    return Threads(256 if many_routes else 64)


@launch_rule("webgpu.moe_product")
def product_plan(typical_rows: int) -> Tiling:
    # Half of each expert's last tile is wasted, on average.
    return Tiling(128 if typical_rows >= 384 else 64 if typical_rows >= 48 else 32)


@launch_rule("webgpu.moe_combine")
def combine_plan(top_k: int) -> Unrolled:
    return Unrolled(threads=256, unroll=clamp(top_k, 1, 8))


@launch_rule("webgpu.moe")
def layer_plan(num_experts: int, top_k: int) -> LayerPlan:
    # Without the sort an expert is read once for each route to it. With no matrix units, even a low tile costs more.
    return LayerPlan(few_tokens=2 * num_experts // max(top_k, 1))


def route(logits: Array, bias: Array | None, top_k: int, score: str, renormalize: bool) -> tuple[Array, Array]:
    num_experts, shape = logits.shape[-1], (*logits.shape[:-1], top_k)
    weights, experts = new_output(logits, shape, "float32"), new_output(logits, shape, "int32")
    options = {"EXPERTS": num_experts, "TOP_K": top_k, "SCORE": score, "RENORMALIZE": renormalize}
    launch(
        _ROUTE,
        logits.size // num_experts,
        reads={"logits": logits, "bias": bias},
        writes={"weights": weights, "experts": experts},
        constants=options | {"THREADS": route_plan(num_experts).threads},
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
        constants={"THREADS": dispatch_plan(count > 2048).threads, "EXPERTS": num_experts, "TOP_K": top_k},
        params={"route_count": count},
        fault=BAD_EXPERT,
    )
    return slots, tokens, offsets


class _Tiles(NamedTuple):
    table: Array
    height: int
    row_count: int


def _cut_tiles(offsets: Array, row_count: int) -> _Tiles:
    num_experts = offsets.size - 1
    height = product_plan(row_count // num_experts).tile_rows
    # Each expert may end in a part of a tile, as may the unowned rows on either side.
    tile_count = min(row_count, row_count // height + num_experts + 2)
    table = new_output(offsets, (tile_count, 4))
    launch(
        _TILE_TABLE,
        1,
        reads={"offsets": offsets},
        writes={"table": Operand(table, 4, 4)},
        constants={"THREADS": 64, "EXPERTS": num_experts, "TILE_ROWS": height},
        params={"row_count": row_count, "tile_count": tile_count},
        fault=BAD_OFFSETS,
    )
    return _Tiles(table, height, row_count)


def _multiply(
    x: Array, weight: Weight, tiles: _Tiles, tokens: Array | None = None, activation: str | None = None
) -> Array:
    """With `tokens`, this is the layer's first product: gathered and gated."""
    gated = tokens is not None
    _, weight_rows, depth = weight.shape
    # A tile multiplies by 128 rows of the weight. Gated, they are 64 of gate and their partners in up.
    outputs, tile_outputs = (weight_rows // 2, 64) if gated else (weight_rows, 128)
    out, column_tiles = new_output(x, (tiles.row_count, outputs)), ceil_div(outputs, tile_outputs)
    sizes = {"DEPTH": depth, "OUTPUTS": outputs, "TILE_OUTPUTS": tile_outputs, "COLUMN_TILES": column_tiles}
    matrix, parts = bind("weight", weight, 4)
    launch(
        _GROUPED,
        len(tiles.table) * column_tiles,
        reads={"x": Operand(x, 4, depth), **matrix, "tokens": Operand(tokens), "table": Operand(tiles.table, 4, 4)},
        writes={"out": Operand(out, 4, outputs)},
        constants={"THREADS": 2 * tiles.height, "TILE_ROWS": tiles.height, "GATED": gated, "ACTIVATION": activation}
        | {"PARTS": parts, **sizes},
    )
    return out


def multiply_groups(x: Array, weight: Weight, offsets: Array) -> Array:
    return _multiply(x, weight, _cut_tiles(offsets, len(x)))


def combine(rows: Array, slots: Array, weights: Array, residual: Array | None = None, scale: float = 1.0) -> Array:
    (row_count, width), top_k, token_count = rows.shape, slots.shape[-1], math.prod(slots.shape[:-1])
    out = new_output(rows if residual is None else residual, (*slots.shape[:-1], width))
    threads, unroll = combine_plan(top_k)
    # Slots are checked even where there are no rows or no columns.
    inputs = {"rows": Operand(rows if rows.size else None, 8, width), "residual": Operand(residual, 8, width)}
    launch(
        _COMBINE,
        ceil_div(token_count * max(ceil_div(width, 8), 1), threads),
        reads={"slots": slots, "weights": weights, **inputs},
        writes={"out": Operand(out, 8, width)},
        constants={"THREADS": threads, "WIDTH": width, "TOP_K": top_k, "UNROLL": unroll},
        params={"token_count": token_count, "row_count": row_count, "scale": scale},
        fault=BAD_SLOT,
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
    if math.prod(x.shape[:-1]) <= layer_plan(num_experts, experts.shape[-1]).few_tokens and has_work:
        return webgpu_few_tokens.mix(x, gate_up, down, experts, weights, residual, activation, scale)
    slots, tokens, offsets = dispatch(experts, num_experts)
    tiles = _cut_tiles(offsets, len(tokens))
    rows = _multiply(x, gate_up, tiles, tokens, activation)
    rows = _multiply(rows, down, tiles)
    return combine(rows, slots, weights, residual, scale)
