"""Launches the shaders of the layer's steps, and the layer as a run of them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.ops._common.shaders.limits import launch_within_limits
from tilewright.ops.linear.shaders.teams import Teams, quantized_teams, takes_bytes
from tilewright.ops.linear.shaders.tiles import Arithmetic, arithmetic, tallest_tile, tile_operands
from tilewright.ops.linear.shaders.webgpu import multiply as linear
from tilewright.ops.moe.contract import (
    BAD_EXPERT,
    BAD_OFFSETS,
    BAD_SLOT,
    Activation,
    ClampedSwiGLU,
    Layer,
    Logits,
    Routing,
    shared_weights,
)
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.shaders.webgpu import normalize
from tilewright.quant.shaders.webgpu import Weight, bind
from tilewright.quant.weight import Quantized
from tilewright.runtime.faults import Fault
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.device import Traits
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, dtype_of, next_power_of_two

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


class Picking(NamedTuple):
    most_groups: int  # up to this many workgroups of the first GEMV route their token themselves


@launch_rule("webgpu.moe_picking")
def picking_config(routing_bytes: int, traits: Traits) -> Picking:
    """With few bindings, operands would be copied into one, which takes launches too."""
    has_room = routing_bytes <= 6 * 1024 and traits.binding_count >= 16
    return Picking(0 if not has_room else 1024 if traits.is_gpu else 64)


@launch_rule("webgpu.moe_route")
def route_config(num_experts: int) -> Threads:
    return Threads(clamp(next_power_of_two(num_experts), 32, 256))


@launch_rule("webgpu.moe_dispatch")
def dispatch_config(many_routes: bool) -> Threads:
    return Threads(256 if many_routes else 64)


@launch_rule("webgpu.moe_gemm")
def gemm_config(typical_rows: int, tallest: int) -> Tiling:
    # Half of each expert's last tile is wasted, on average.
    return Tiling(min(tallest, 128 if typical_rows >= 384 else 64 if typical_rows >= 48 else 32))


@launch_rule("webgpu.moe_combine")
def combine_config(top_k: int) -> Unrolled:
    return Unrolled(threads=256, unroll=clamp(top_k, 1, 8))


@launch_rule("webgpu.moe")
def layer_config(num_experts: int, top_k: int, is_quantized: bool, are_tiles_slow: bool) -> LayerConfig:
    # Without the sort an expert is read once for each route to it. With no tensor cores, even a low tile costs more.
    routes_per_expert = (8 if is_quantized else 4) if are_tiles_slow else 2
    return LayerConfig(few_tokens=routes_per_expert * num_experts // max(top_k, 1))


def _dense_teams(k: int, quads: int, traits: Traits) -> Teams:
    """Enough threads for each to take 16 values of a row."""
    return Teams(clamp(next_power_of_two(k) // 16, 32, 256 // quads) if traits.is_gpu else _CPU_THREADS, quads)


@launch_rule("webgpu.moe_gate_up_gemv")
def gate_up_config(rows: int, hidden: int, is_quantized: bool, in_bytes: bool, traits: Traits) -> Teams:
    """`rows` are those that a token reads."""
    return quantized_teams(1, rows, hidden, in_bytes, traits) if is_quantized else _dense_teams(hidden, 2, traits)


@launch_rule("webgpu.moe_down_gemv")
def down_config(hidden: int, k: int, is_quantized: bool, in_bytes: bool, traits: Traits) -> Teams:
    return quantized_teams(1, hidden, k, in_bytes, traits) if is_quantized else _dense_teams(k, 1, traits)


def _routing_arguments(logits: Logits) -> tuple[dict[str, Array | None], dict[str, Array], dict[str, object]]:
    """The reads, writes and constants of `routing.wgsl`."""
    values, bias, scales, routing = logits
    shape = (*values.shape[:-1], routing.top_k)
    return (
        {"logits": values, "choice_bias": bias, "scales": scales},
        {"weights": new_output(values, shape, "float32"), "experts": new_output(values, shape, "int32")},
        {"EXPERTS": values.shape[-1], **{name.upper(): value for name, value in routing._asdict().items()}},
    )


def route(logits: Array, bias: Array | None, scales: Array | None, routing: Routing) -> tuple[Array, Array]:
    reads, routes, constants = _routing_arguments(Logits(logits, bias, scales, routing))
    constants["THREADS"] = route_config(logits.shape[-1]).threads
    launch(_ROUTE, logits.size // logits.shape[-1], reads=reads, writes=routes, constants=constants)
    return routes["weights"], routes["experts"]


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


def _cut_tiles(offsets: Array, row_count: int, x: Array, *weights: Weight) -> _Tiles:
    num_experts = offsets.size - 1
    tallest = min(tallest_tile(x.owner.traits(), arithmetic(x, weight, dtype_of(x))) for weight in weights)
    block_m = gemm_config(row_count // num_experts, tallest).block_m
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


def _gate(activation: Activation, gated: bool) -> dict[str, object]:
    """The constants of `gate.wgsl`."""
    if isinstance(activation, ClampedSwiGLU):
        return {"ACTIVATION": None, "GATED": gated, "LIMIT": activation.limit, "ALPHA": activation.alpha}
    return {"ACTIVATION": activation, "GATED": gated, "LIMIT": None}


def _multiply(
    x: Array,
    weight: Weight,
    tiles: _Tiles,
    tokens: Array | None = None,
    bias: Array | None = None,
    activation: Activation = None,
    gated: bool = False,
) -> Array:
    _, n, k = weight.shape
    # A tile multiplies by 128 rows of the weight. Gated, they are 64 of gate and 64 of up.
    outputs, block_outputs = (n // 2, 64) if gated else (n, 128)
    out, tiles_n = new_output(x, (tiles.row_count, outputs)), ceil_div(outputs, block_outputs)
    sizes = {"OUTPUTS": outputs, "BLOCK_OUTPUTS": block_outputs, "TILES_N": tiles_n}
    reads, constants = tile_operands(x, weight, None, arithmetic(x, weight, dtype_of(x)), tiles.block_m)
    launch_within_limits(
        _GROUPED,
        len(tiles.table) * tiles_n,
        reads={**reads, "tokens": Operand(tokens), "table": Operand(tiles.table, 4, 4)}
        | {"bias": Operand(bias, 4, outputs)},
        writes={"out": Operand(out, 4, outputs)},
        constants=constants | sizes | _gate(activation, gated),
        params={"x_rows": math.prod(x.shape[:-1])},
        group_flops=2 * tiles.block_m * 128 * k,
    )
    return out


def multiply_groups(x: Array, weight: Weight, offsets: Array) -> Array:
    return _multiply(x, weight, _cut_tiles(offsets, len(x), x, weight))


class _Terms(NamedTuple):
    """More terms of the sum: a bias for each route's expert, and a row for each token, weighted."""

    experts: Array | None = None
    bias: Array | None = None
    shared_rows: Array | None = None
    shared_weights: Array | None = None


def combine(rows: Array, slots: Array, weights: Array) -> Array:
    return _sum_routes(rows, slots, weights, None, 1.0, BAD_SLOT, _Terms())


def _sum_routes(
    rows: Array, slots: Array, weights: Array, residual: Array | None, scale: float, fault: Fault | None, terms: _Terms
) -> Array:
    """Slots from our own sort need no `fault`: it has reported any bad expert."""
    (row_count, width), top_k, token_count = rows.shape, slots.shape[-1], math.prod(slots.shape[:-1])
    out = new_output(rows if residual is None else residual, (*slots.shape[:-1], width))
    threads, unroll = combine_config(top_k)
    # Slots are checked even where there are no rows or no columns.
    inputs = {"rows": Operand(rows if rows.size else None, 8, width), "residual": Operand(residual, 8, width)}
    terms = terms if width else _Terms()
    inputs |= {"bias": Operand(terms.bias, 8, width), "shared_rows": Operand(terms.shared_rows, 8, width)}
    inputs |= {"experts": Operand(terms.experts), "shared_weights": Operand(terms.shared_weights)}
    launch_within_limits(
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


def _takes_gemvs(x: Array, layer: Layer, top_k: int) -> bool:
    gate_up, down, shared, tokens = layer.gate_up, layer.down, layer.shared, math.prod(x.shape[:-1])
    is_quantized = isinstance(gate_up, Quantized) and isinstance(down, Quantized)
    are_tiles_slow = x.owner.traits().is_gpu and arithmetic(x, gate_up, dtype_of(x)) is not Arithmetic.TENSOR_CORES
    has_work = 0 not in (*down.shape, tokens * top_k, *(shared.down.shape if shared else ()))
    return tokens <= layer_config(down.shape[0], top_k, is_quantized, are_tiles_slow).few_tokens and has_work


def mix_logits(
    x: Array, layer: Layer, logits: Logits, norm: Norm | None, residual: Array | None, scale: float
) -> Array:
    if _takes_gemvs(x, layer, logits.routing.top_k):
        return _down_gemv(x, layer, residual, scale, *_gate_up_gemv(x, layer, logits, norm))
    weights, experts = route(*logits)
    return mix(x, layer, experts, weights, norm, residual, scale)


def mix(
    x: Array, layer: Layer, experts: Array, weights: Array, norm: Norm | None, residual: Array | None, scale: float
) -> Array:
    gate_up, down, gate_up_bias, down_bias, shared, activation, gated = layer
    if _takes_gemvs(x, layer, experts.shape[-1]):
        return _down_gemv(x, layer, residual, scale, *_gate_up_gemv(x, layer, (weights, experts), norm))
    if norm is not None:
        x = normalize(x, norm.weight, None, None, float(norm.eps), float(norm.weight_offset), 1.0, False)[0]
    slots, tokens, offsets = dispatch(experts, down.shape[0])
    tiles = _cut_tiles(offsets, len(tokens), x, gate_up, down)
    rows = _multiply(x, gate_up, tiles, tokens, gate_up_bias, activation, gated)
    rows = _multiply(rows, down, tiles)
    terms = _Terms(experts, down_bias) if down_bias is not None and experts.size else _Terms()
    if shared is not None:
        assert not isinstance(activation, ClampedSwiGLU)
        inner = linear(x, shared.gate_up, None, None, activation, gated, 1.0, None, dtype_of(x))
        terms = terms._replace(shared_rows=linear(inner, shared.down, None, None, None, False, 1.0, None, dtype_of(x)))
    if shared is not None and shared.gate is not None:
        shares = linear(x, shared.gate, None, None, "sigmoid", False, 1.0, None, "float32")
        terms = terms._replace(shared_weights=shares)
    return _sum_routes(rows, slots, weights, residual, scale, None, terms)


def _bind_both(
    x: Array,
    name: str,
    stack: Weight,
    shared: Weight | None,
    rule: Callable[..., Teams],
    n: int,
    k: int,
    taken: int = 0,
) -> tuple[dict[str, Operand], dict[str, Any]]:
    """A GEMV's operands and constants for the routed experts' matrices, and the shared one's.

    The shader has `taken` so many bytes of workgroup memory for other work.
    """
    traits = x.owner.traits()
    traits = traits._replace(shared_bytes=traits.shared_bytes - taken)
    reads, parts = bind(name, stack, 8)
    shared_reads, shared_parts = ({}, ()) if shared is None else bind(f"shared_{name}", shared, 8)
    in_bytes = takes_bytes(x, parts + shared_parts)
    tiling = rule(n, k, bool(parts + shared_parts), in_bytes, traits).constants(in_bytes)
    return reads | shared_reads, {"PARTS": parts, "SHARED_PARTS": shared_parts, "STRADDLES": False, **tiling}


def _sizes(layer: Layer, top_k: int) -> dict[str, int]:
    sizes = *layer.down.shape, layer.shared.down.shape[1] if layer.shared else 0, top_k
    return dict(zip(("EXPERTS", "HIDDEN", "INNER", "SHARED_INNER", "TOP_K"), sizes, strict=True))


def _gate_up_gemv(
    x: Array, layer: Layer, routes: Logits | tuple[Array, Array], norm: Norm | None
) -> tuple[Array, Array, Array, Array | None, Array | None]:
    """The routes' weights and experts, the inputs of their `down` and of the shared expert's, and its weights."""
    top_k = routes.routing.top_k if isinstance(routes, Logits) else routes[1].shape[-1]
    sizes, (shared_gate_up, _, shared_gate) = _sizes(layer, top_k), shared_weights(layer.shared)
    num_experts, hidden, inner, shared_inner, _ = sizes.values()
    tokens, (gain, eps, offset), traits = x.size // hidden, norm or Norm(None), x.owner.traits()
    gated = new_output(x, (tokens * top_k, inner))
    shared_gated = new_output(x, (tokens, shared_inner)) if shared_inner else None
    shares = None if shared_gate is None else new_output(x, (tokens,), "float32")
    routing_bytes = 512 + 8 * num_experts + 12 * top_k
    most_groups = picking_config(routing_bytes, traits).most_groups if isinstance(routes, Logits) else 0
    rows, taken = top_k * layer.gate_up.shape[1], routing_bytes if most_groups else 0
    matrices, tiling = _bind_both(x, "gate_up", layer.gate_up, shared_gate_up, gate_up_config, rows, hidden, taken)
    block = tiling["QUADS"] * (2 if layer.gated else 4)
    routed_groups = tokens * top_k * ceil_div(inner, block)
    if isinstance(routes, Logits) and routed_groups <= most_groups:
        route_reads, route_writes, routing = _routing_arguments(routes)
        weights, experts = route_writes.values()
    else:
        weights, experts = route(*routes) if isinstance(routes, Logits) else routes
        route_reads, route_writes, routing = {"logits": None, "experts": experts}, {}, {}
    vectors = {
        name: Operand(each, 8, hidden) for name, each in (("x", x), ("gain", gain), ("shared_gate", shared_gate))
    }
    launch_within_limits(
        _GATE_UP,
        routed_groups + tokens * (ceil_div(shared_inner, block) + (shares is not None)),
        reads={**vectors, **matrices, "bias": Operand(layer.gate_up_bias, 4, inner), **route_reads},
        writes={"gated": Operand(gated, 4, inner), "shared_gated": Operand(shared_gated, 4, shared_inner)}
        | {"shared_weights": shares, **route_writes},
        constants={"UNROLL": 2 if traits.is_gpu else 1, "NORMED": norm is not None, **tiling, **sizes, **routing}
        | _gate(layer.activation, layer.gated),
        params={"tokens": tokens, "hidden": hidden, "eps": float(eps), "weight_offset": float(offset)},
        fault=BAD_EXPERT,
    )
    return weights, experts, gated, shared_gated, shares


def _down_gemv(
    x: Array,
    layer: Layer,
    residual: Array | None,
    scale: float,
    weights: Array,
    experts: Array,
    gated: Array,
    shared_gated: Array | None,
    shares: Array | None,
) -> Array:
    sizes, out = _sizes(layer, experts.shape[-1]), new_output(x if residual is None else residual, x.shape)
    _, hidden, inner, shared_inner, top_k = sizes.values()
    shared_down = shared_weights(layer.shared)[1]
    matrices, tiling = _bind_both(gated, "down", layer.down, shared_down, down_config, hidden, top_k * inner)
    inputs = {"gated": Operand(gated, 8, inner), "shared_gated": Operand(shared_gated, 8, shared_inner), **matrices}
    inputs |= {"bias": Operand(layer.down_bias, 4, hidden), "residual": Operand(residual, 4, hidden)}
    launch_within_limits(
        _DOWN,
        experts.size // top_k * ceil_div(hidden, 4 * tiling["QUADS"]),
        reads={"experts": experts, "weights": weights, "shared_weights": shares, **inputs},
        writes={"out": Operand(out, 4, hidden)},
        constants=tiling | sizes,
        params={"scale": scale, "down_k": top_k * inner, "shared_down_k": shared_inner},
    )
    return out
