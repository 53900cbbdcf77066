"""`moe` for a few tokens, where few routes share an expert and the time is that of reading their weights. No sort:

  gated[t, k] = activation(gate[e] @ norm(x[t])) * (up[e] @ norm(x[t]))
  out[t] = residual[t] + scale * Σ_k weights[t, k] * down[e] @ gated[t, k], in a fixed order

`moe_gemv` multiplies each route by its expert's matrix, dense or quantised. Further programs of the same launch do so
for the shared expert, and find its weight. If `down` is dense, the second launch is `moe_down_gemv`, whose programs
each take the same few rows of all of a token's experts. Otherwise it is `moe_gemv` again, and then the combine.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import weight_row
from tilewright.ops.linear.triton.quantized_gemv import gemv_mainloop, gemv_settings
from tilewright.ops.moe.contract import BAD_EXPERT, SLOT_OF_BAD_EXPERT, Layer
from tilewright.ops.moe.triton import sides
from tilewright.ops.moe.triton.combine import Terms, sum_routes
from tilewright.ops.moe.triton.gate import Gate, store_gated
from tilewright.ops.moe.triton.gemv import Config, dense_mainloop, load_weights
from tilewright.ops.norm.contract import Norm
from tilewright.quant.triton.decode import Layout, codebook_for
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import Tensor, ceil_div, clamp, next_power_of_two

_BAD_EXPERT, _SLOT_OF_BAD_EXPERT = tl.constexpr(BAD_EXPERT.code), tl.constexpr(SLOT_OF_BAD_EXPERT)


@dataclass(frozen=True)
class Matrix:
    """An expert's matrix and its tiles, as a kernel's constant. A dense one has no layout."""

    n: int
    k: int
    layout: Layout | None
    block_n: int
    block_k: int  # in groups, if it is quantised


@launch_rule("triton.moe_gate_up_gemv")
def dense_config(k: int) -> Config:
    """Its `block_n` counts pairs of rows."""
    block_k = min(next_power_of_two(k), 2048)
    return Config(min(4096 // block_k, 32), block_k, warps=4)


@launch_rule("triton.moe_down_gemv")
def down_config(inner: int, block_routes: int) -> Config:
    block_k = min(next_power_of_two(inner), max(8192 // block_routes, 8))
    return Config(clamp(32768 // (block_routes * block_k), 1, 4 if block_k >= 512 else 32), block_k, warps=8)


@triton.jit
def _find_rows(program: tl.tensor, passes: tl.tensor, MATRIX: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A program's row of the result, and its first and end weight row."""
    span = MATRIX.block_n if MATRIX.layout is None else passes * MATRIX.block_n
    tiles = (MATRIX.n + span - 1) // span
    first_n = program % tiles * span
    return (program // tiles).to(tl.int64), first_n, tl.minimum(first_n + span, MATRIX.n)


@triton.jit
def _multiply(
    x_row: tl.tensor,
    norm: tl.tuple,
    weight: tl.tensor,
    codebook: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    first_n: tl.tensor,
    end_n: tl.tensor,
    MATRIX: tl.constexpr,
    GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """A tile of one row, in the interleaved order from `first_n`."""
    gain, eps, weight_offset = norm
    LAYOUT: tl.constexpr = MATRIX.layout
    if LAYOUT is None:
        n = first_n + tl.arange(0, MATRIX.block_n)[:, None]
        rows = weight + weight_row(n, MATRIX.n, GATED).to(tl.int64) * n_stride
        sums, squares = dense_mainloop(x_row, gain, weight_offset, rows, n < end_n, k_stride, MATRIX.k, MATRIX.block_k)
        acc = sums[None, :]
    else:
        acc, squares = gemv_mainloop(
            x_row, weight, gain, weight_offset, first_n, end_n,
            MATRIX.n, GATED, LAYOUT, MATRIX.block_n, MATRIX.block_k, USE_PDL, codebook,
        )  # fmt: skip
    if eps is not None:
        acc *= tl.rsqrt(tl.sum(squares) / MATRIX.k + eps)
    return acc


@triton.jit(do_not_specialize=["routed_programs", "passes", "shared_programs", "shared_passes"])
def moe_gemv(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    codebook: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    routed_programs: tl.tensor,
    passes: tl.tensor,
    shared_x: tl.tensor,
    shared_x_stride: tl.tensor,
    shared: tl.tensor,
    shared_codebook: tl.tensor,
    shared_out: tl.tensor,
    shared_programs: tl.tensor,
    shared_passes: tl.tensor,
    shared_gate: tl.tensor,
    shared_weights: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    fault: tl.tensor,
    EXPERTS: tl.constexpr,
    ROUTES_PER_ROW: tl.constexpr,
    MATRIX: tl.constexpr,
    SHARED: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_GATE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    program, norm, one_row = tl.program_id(0), (gain, eps, weight_offset), tl.zeros((1,), tl.int64)
    if SHARED is not None:  # noqa: SIM102 - the first test is made at compile time
        if program >= routed_programs:
            own = program - routed_programs
            wait_for_inputs(USE_PDL)
            if own < shared_programs:
                token, start, end = _find_rows(own, shared_passes, SHARED)
                x_row = shared_x + token * shared_x_stride
                sums = _multiply(
                    x_row, norm, shared, shared_codebook, SHARED.k, 1, start, end, SHARED, GATE.gated, USE_PDL
                )
                store_gated(sums, token + one_row, one_row == 0, start, end, 0, None, shared_out, None, SHARED.n, GATE)
            elif shared_gate is not None:
                gated_token = (own - shared_programs).to(tl.int64)
                _weigh_shared(x, x_stride, gated_token, norm, shared_gate, shared_weights, MATRIX.k, BLOCK_GATE)
            return

    route, first_n, end_n = _find_rows(program, passes, MATRIX)
    wait_for_inputs(USE_PDL)
    expert = tl.load(experts + route).to(tl.int64)
    is_bad = (expert < -1) | (expert >= EXPERTS)
    if fault is not None:
        tl.store(fault, _BAD_EXPERT, mask=is_bad)
    if slots is not None:
        tl.store(slots + route, tl.where(is_bad, _SLOT_OF_BAD_EXPERT, tl.where(expert < 0, -1, route)).to(tl.int32))
    if (expert < 0) | (expert >= EXPERTS):
        return
    own_x, own_weight = x + route // ROUTES_PER_ROW * x_stride, weight + expert * expert_stride
    acc = _multiply(own_x, norm, own_weight, codebook, n_stride, k_stride, first_n, end_n, MATRIX, GATE.gated, USE_PDL)
    store_gated(acc, route + one_row, one_row == 0, first_n, end_n, expert, bias, out, None, MATRIX.n, GATE)


@triton.jit
def _weigh_shared(
    x: tl.tensor,
    x_stride: tl.tensor,
    token: tl.tensor,
    norm: tl.tuple,
    gate: tl.tensor,
    weights: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    gain, eps, weight_offset = norm
    row = tl.zeros((1, 1), tl.int32)
    logit, squares = dense_mainloop(x + token * x_stride, gain, weight_offset, gate + row, row == 0, 1, K, BLOCK_K)
    if eps is not None:
        logit *= tl.rsqrt(tl.sum(squares) / K + eps)
    tl.store(weights + token + tl.arange(0, 1), tl.sigmoid(logit))


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """A row that holds each value TIMES times in turn."""
    row = tl.broadcast_to(values[:, None], (values.shape[0], TIMES)).reshape(values.shape[0] * TIMES)
    return tl.max_constancy(row, TIMES)[None, :]


@triton.jit
def moe_down_gemv(
    gated: tl.tensor,
    down: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared_gated: tl.tensor,
    shared_down: tl.tensor,
    shared_weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    residual_stride: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    SHARED_INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SHARED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (HIDDEN + BLOCK_N - 1) // BLOCK_N
    token = (tl.program_id(0) // TILES_N).to(tl.int64)
    n = tl.program_id(0) % TILES_N * BLOCK_N + tl.arange(0, BLOCK_N)
    own_n = tl.minimum(n, HIDDEN - 1).to(tl.int64)[:, None]
    choices = tl.arange(0, BLOCK_ROUTES)
    routes = token * TOP_K + choices
    wait_for_inputs(USE_PDL)

    chosen = tl.load(experts + routes, mask=choices < TOP_K, other=-1)
    shares = load_float(weights + routes, choices < TOP_K)
    weight, expert = _repeated(shares, BLOCK_K), _repeated(chosen, BLOCK_K).to(tl.int64)
    is_kept = (expert >= 0) & (expert < EXPERTS)
    # A bad expert weighs NaN, which reaches all of its token's outputs.
    weight = tl.where(is_kept, weight, tl.where(expert == -1, 0.0, float("nan")))
    weight_rows = down + expert * expert_stride + own_n * n_stride
    addend = tl.zeros((BLOCK_N,), tl.float32)
    if residual is not None:
        addend = load_float(residual + token * residual_stride + n, n < HIDDEN)
    # The experts' tiles lie side by side along K. Triton 3.9 would pass a 3-D tile through shared memory.
    columns = tl.arange(0, BLOCK_ROUTES * BLOCK_K)[None, :]
    vectors = gated + (token * TOP_K + columns // BLOCK_K) * INNER
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, INNER, BLOCK_K):
        k = start + columns % BLOCK_K
        mask = is_kept & (k < INNER)
        tile = load_weights(weight_rows, k, k_stride, mask)
        acc += tl.sum(tile * (weight * load_float(vectors + k, mask)), axis=1)
    if bias is not None:
        has_bias = ((chosen >= 0) & (chosen < EXPERTS))[None, :]
        biases = load_float(bias + chosen.to(tl.int64)[None, :] * HIDDEN + own_n, has_bias)
        acc += tl.sum(tl.where(has_bias, shares[None, :] * biases, 0.0), axis=1)
    if shared_down is not None:
        vector, shared_rows = shared_gated + token * SHARED_INNER, shared_down + own_n * SHARED_INNER
        term = dense_mainloop(vector, None, 0.0, shared_rows, own_n >= 0, 1, SHARED_INNER, BLOCK_SHARED)[0]
        acc += term if shared_weights is None else term * tl.load(shared_weights + token)
    store_float(out + token * HIDDEN + n, addend + scale * acc, n < HIDDEN)


class _Plan(NamedTuple):
    matrix: Matrix
    programs: int  # for each row of the result
    passes: int
    options: dict[str, Any]


def _plan(x: torch.Tensor, weight: Tensor, launch_weights: int, least_warps: int = 1) -> _Plan:
    """For one of the matrices of a launch that reads `launch_weights` weights in all."""
    n, k = weight.shape[-2:]
    if not isinstance(weight, Quantized):
        pairs, block_k, warps = dense_config(k)
        matrix = Matrix(n, k, None, 2 * pairs, block_k)
        return _Plan(matrix, ceil_div(n, 2 * pairs), 1, {"num_warps": max(warps, least_warps)})
    _, passes, constants = gemv_settings(x, ceil_div(launch_weights, n * k), n, weight.parts[0].format)
    # With more threads than groups, x would reach them through shared memory.
    warps = max(constants["BLOCK_GROUPS"] // 32, least_warps)
    block_n = constants["BLOCK_N"] * warps // constants["num_warps"]
    options = {"num_warps": warps} | ({"maxnreg": constants["maxnreg"]} if "maxnreg" in constants else {})
    matrix = Matrix(n, k, constants["LAYOUT"], block_n, constants["BLOCK_GROUPS"])
    return _Plan(matrix, ceil_div(n, block_n * passes), passes, options)


def _codebook(weight: Tensor) -> torch.Tensor | None:
    return codebook_for(*weight.parts[0]) if isinstance(weight, Quantized) else None


class _Rows(NamedTuple):
    """A row for each route, and with a shared expert, one for each token."""

    routed: torch.Tensor
    shared: torch.Tensor | None


def _multiply_routes(
    x: _Rows,
    stack: Tensor,
    shared: Tensor | None,
    experts: torch.Tensor,
    gate: Gate,
    *,
    is_first: bool,
    bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    shared_gate: torch.Tensor | None = None,
    shared_weights: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
) -> _Rows:
    """The first launch has a row of x for each token, and checks the experts. It gives route r the slot r."""
    (num_experts, n, k), routes, top_k = stack.shape, experts.numel(), experts.shape[-1]
    tokens, like = routes // top_k, x.routed
    launch_weights = routes * n * k + (0 if shared is None else tokens * math.prod(shared.shape))
    warps = 1 if shared is None or x.shared is None else _plan(x.shared, shared, launch_weights).options["num_warps"]
    plan, out = _plan(like, stack, launch_weights, warps), new_output(like, (routes, n // gate.sides))
    words = stored(stack)
    strides = (n * words.shape[1], words.shape[1], 1) if isinstance(stack, Quantized) else stack.stride()
    options, programs = plan.options, routes * plan.programs
    shared_matrix, shared_out = None, None
    shared_arguments: tuple[Any, ...] = (None, 0, None, None, None, 0, 0)
    if shared is not None and x.shared is not None:
        shared_matrix, each, passes, own = _plan(x.shared, shared, launch_weights, options["num_warps"])
        shared_out = new_output(like, (tokens, shared.shape[0] // gate.sides))
        shared_arguments = (*as_rows(x.shared), stored(shared), _codebook(shared), shared_out, tokens * each, passes)
        options = options | own
        programs += tokens * (each + (shared_gate is not None))
    launch(
        moe_gemv, programs,
        *as_rows(like), words, _codebook(stack), *strides, bias, out, routes * plan.programs, plan.passes,
        *shared_arguments, shared_gate, shared_weights, *(norm or (None, None, 0.0)),
        experts, slots, fault_flag(like) if is_first else None,
        EXPERTS=num_experts, ROUTES_PER_ROW=top_k if is_first else 1, MATRIX=plan.matrix, SHARED=shared_matrix,
        GATE=gate, BLOCK_GATE=min(next_power_of_two(k), 4096), **options, **with_pdl(like.device),
    )  # fmt: skip
    return _Rows(out, shared_out)


def layer(
    x: torch.Tensor,
    layer: Layer,
    gate: Gate,
    experts: torch.Tensor,
    weights: torch.Tensor,
    norm: Norm | None,
    residual: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    """No size is 0. All but x, the residual and the two stacks are contiguous."""
    shared_gate_up, shared_down, shared_gate = layer.shared or (None, None, None)
    is_dense = not any(isinstance(down, Quantized) for down in (layer.down, shared_down))
    slots = None if is_dense else new_output(x, experts.shape, torch.int32)
    shared_weights = None if shared_gate is None else new_output(x, x.shape[:-1], torch.float32)
    first = partial(
        _multiply_routes, _Rows(x, x), experts=experts, is_first=True, norm=norm, shared_gate=shared_gate,
        shared_weights=shared_weights, slots=slots,
    )  # fmt: skip
    if sides.is_mixed(layer.gate_up):
        each = zip(
            *map(sides.split, (layer.gate_up, shared_gate_up)), sides.split_bias(layer.gate_up_bias), strict=True
        )
        gates, ups = (first(stack, shared, gate=Gate(), bias=bias) for stack, shared, bias in each)
        own = None if gates.shared is None or ups.shared is None else sides.join(gates.shared, ups.shared, gate)
        gated = _Rows(sides.join(gates.routed, ups.routed, gate), own)
    else:
        gated = first(layer.gate_up, shared_gate_up, gate=gate, bias=layer.gate_up_bias)
    if slots is not None:
        rows = _multiply_routes(gated, layer.down, shared_down, experts, Gate(), is_first=False)
        terms = Terms(experts, layer.down_bias, rows.shared, shared_weights)
        return sum_routes(rows.routed, slots, weights, residual, scale, terms=terms)

    (num_experts, hidden, inner), top_k = layer.down.shape, experts.shape[-1]
    out = new_output(x if residual is None else residual, x.shape)
    residual, residual_stride = (None, 0) if residual is None else as_rows(residual)
    block_routes, shared_inner = next_power_of_two(top_k), 0 if shared_down is None else shared_down.shape[1]
    block_n, block_k, warps = down_config(inner, block_routes)
    launch(
        moe_down_gemv, experts.numel() // top_k * ceil_div(hidden, block_n),
        gated.routed, layer.down, layer.down_bias, experts, weights, gated.shared, shared_down, shared_weights,
        residual, out, *layer.down.stride(), residual_stride, scale,
        EXPERTS=num_experts, HIDDEN=hidden, INNER=inner, SHARED_INNER=shared_inner, TOP_K=top_k,
        BLOCK_ROUTES=block_routes, BLOCK_N=block_n, BLOCK_K=block_k,
        BLOCK_SHARED=min(next_power_of_two(shared_inner), block_routes * block_k), num_warps=warps,
        **with_pdl(x.device),
    )  # fmt: skip
    return out
