"""`moe` for a few tokens, where few routes share an expert and the time is that of reading their weights. No sort:

  gated[t, k] = activation(gate[e] @ norm(x[t])) * (up[e] @ norm(x[t]))
  out[t] = residual[t] + scale * Σ_k weights[t, k] * down[e] @ gated[t, k], in a fixed order

`moe_gemv` multiplies each route by its expert's `gate_up`, dense or quantised. Further programs of the same launch do
so for the shared expert, and find its weight. The programs of `moe_down_gemv` each take the same few rows of all of a
token's experts, so there is nothing left to combine. With PDL they load quantised weights while `moe_gemv` runs.

Given logits, each program of `moe_gemv` finds its own expert, and one more for each token writes the routes.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from tilewright.ops.linear.triton.epilogue import weight_row
from tilewright.ops.linear.triton.quantized_gemv import for_each_row, pass_rows
from tilewright.ops.moe.contract import BAD_EXPERT, Layer, Logits
from tilewright.ops.moe.triton import sides
from tilewright.ops.moe.triton.gate import Gate, store_gated
from tilewright.ops.moe.triton.gemv import Config, dense_mainloop, load_weights
from tilewright.ops.moe.triton.quantized_gemv import prepare_inputs, tile_dots
from tilewright.ops.moe.triton.route import Rule, expert_of_rank, sort_keys, store_routes
from tilewright.ops.norm.contract import Norm
from tilewright.quant.triton.decode import Layout, codebook_for, layout_of, load_tile
from tilewright.quant.weight import Quantized, stored
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import Target, fault_flag, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import Tensor, ceil_div, clamp, next_power_of_two

_BAD_EXPERT = tl.constexpr(BAD_EXPERT.code)


@dataclass(frozen=True)
class Matrix:
    """An expert's matrix and its tiles, as a kernel's constant. A dense one has no layout."""

    n: int
    k: int
    layout: Layout | None
    block_n: int
    block_k: int  # in groups, if it is quantised
    takes_integers: bool = False


@launch_rule("triton.moe_gate_up_gemv")
def dense_config(k: int) -> Config:
    """Its `block_n` counts pairs of rows."""
    block_k = min(next_power_of_two(k), 2048)
    return Config(min(4096 // block_k, 32), block_k, warps=4)


@launch_rule("triton.moe_down_gemv")
def down_config(inner: int, block_routes: int) -> Config:
    block_k = min(next_power_of_two(inner), max(8192 // block_routes, 8))
    return Config(clamp(32768 // (block_routes * block_k), 1, 4 if block_k >= 512 else 32), block_k, warps=8)


class QuantizedConfig(NamedTuple):
    block_n: int
    block_groups: int  # with a thread for each
    takes_integers: bool
    registers: int  # few enough that a token's programs are one wave


def _quantized_config(groups: int, least: int, layout: Layout, itemsize: int, target: Target) -> QuantizedConfig:
    """Takes the widest block, from `least`, that leaves nearly as few threads idle as any does."""
    padded = {block: ceil_div(groups, block) * block for block in (256, 128, 64, 32) if block >= least}
    block_groups = next(block for block in padded if padded[block] <= 1.15 * min(padded.values()))
    takes_integers = layout.has_integer_codes and itemsize == 2 and target.capability > 0
    # The interpreter's time goes by the number of programs.
    return QuantizedConfig(64 if target.name == "interpreter" else 8, block_groups, takes_integers, registers=128)


@launch_rule("triton.moe_quantized_gate_up_gemv")
def quantized_gate_up_config(groups: int, layout: Layout, itemsize: int, target: Target) -> QuantizedConfig:
    config = _quantized_config(groups, 32, layout, itemsize, target)._replace(registers=168)
    is_light = config.takes_integers and layout.bits <= 4 and groups <= config.block_groups
    return config._replace(block_n=16) if is_light else config


@launch_rule("triton.moe_quantized_down_gemv")
def quantized_down_config(groups: int, layout: Layout, itemsize: int, target: Target) -> QuantizedConfig:
    """Only the first block is loaded early, so one block is best."""
    return _quantized_config(groups, next_power_of_two(groups) if groups <= 256 else 128, layout, itemsize, target)


@triton.jit
def _find_rows(program: tl.tensor, MATRIX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's row of the result, and its first weight row."""
    TILES: tl.constexpr = (MATRIX.n + MATRIX.block_n - 1) // MATRIX.block_n
    return (program // TILES).to(tl.int64), program % TILES * MATRIX.block_n


@triton.jit
def _first_inputs(x_row: tl.tensor, norm: tl.tuple, MATRIX: tl.constexpr) -> tl.tuple:
    """What a quantised matrix needs of x for its first tile. It does not depend on the expert."""
    loaded: tl.tuple = ()
    if MATRIX.layout is not None:
        loaded = prepare_inputs(x_row, norm[0], norm[2], tl.arange(0, MATRIX.block_k), MATRIX)
    return loaded


@triton.jit
def _multiply(
    x_row: tl.tensor,
    loaded: tl.tuple,
    norm: tl.tuple,
    weight: tl.tensor,
    codebook: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    first_n: tl.tensor,
    MATRIX: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """A tile of one row, in the interleaved order from `first_n`."""
    gain, eps, weight_offset = norm
    LAYOUT: tl.constexpr = MATRIX.layout
    BLOCK_N: tl.constexpr = MATRIX.block_n
    BLOCK_K: tl.constexpr = MATRIX.block_k
    if LAYOUT is None:
        n = first_n + tl.arange(0, BLOCK_N)[:, None]
        rows = weight + weight_row(n, MATRIX.n, GATED).to(tl.int64) * n_stride
        sums, squares = dense_mainloop(x_row, gain, weight_offset, rows, n < MATRIX.n, k_stride, MATRIX.k, BLOCK_K)
    else:
        flat = tl.arange(0, BLOCK_N * BLOCK_K)
        rows = pass_rows(weight, first_n, flat // BLOCK_K, BLOCK_N, MATRIX.n, GATED, LAYOUT)
        acc, squares = tl.zeros((BLOCK_N, BLOCK_K), tl.float32), tl.zeros((BLOCK_K,), tl.float32)
        for start in tl.range(0, LAYOUT.groups, BLOCK_K, num_stages=1):
            groups = start + flat % BLOCK_K
            tile = load_tile(rows, groups, LAYOUT)
            # Without a barrier and a branch, ptxas sinks each load to its use, and few are in flight.
            tl.debug_barrier()
            if LAYOUT.groups > BLOCK_K and start > 0:
                loaded = prepare_inputs(x_row, gain, weight_offset, start + tl.arange(0, BLOCK_K), MATRIX)
            if tl.program_id(1) == 0:
                acc += tile_dots(tile, codebook, loaded, groups, MATRIX)
            squares += loaded[2]
        sums = tl.sum(acc, axis=1)
    if eps is not None:
        sums *= tl.rsqrt(tl.sum(squares) / MATRIX.k + eps)
    return sums[None, :]


@triton.jit
def _copies(WARPS: tl.constexpr) -> tl.tensor:
    """A column of zeros. With a row for each warp, reductions along a row need no barrier."""
    return tl.arange(0, WARPS)[:, None] // WARPS


@triton.jit(do_not_specialize=["tokens"])
def moe_gemv(
    x: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    codebook: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    shared: tl.tensor,
    shared_codebook: tl.tensor,
    shared_out: tl.tensor,
    shared_gate: tl.tensor,
    shared_weights: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    experts: tl.tensor,
    fault: tl.tensor,
    logits: tl.tensor,
    logit_bias: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    RULE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    MATRIX: tl.constexpr,
    SHARED: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_GATE: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The programs are, in order, those of the RULE, of the routes, of the shared expert and of its gate."""
    program, norm, one_row = tl.program_id(0), (gain, eps, weight_offset), tl.zeros((1,), tl.int64)
    if RULE is not None:
        if program < tokens:
            _write_routes(program, logits, logit_bias, scales, weights, experts, RULE, WARPS, USE_PDL)
            return
        program -= tokens
    if SHARED is not None:
        own = program - tokens * (TOP_K * tl.cdiv(MATRIX.n, MATRIX.block_n))
        if own >= 0:
            token, start = _find_rows(own, SHARED)
            wait_for_inputs(USE_PDL)
            if token < tokens:
                x_row, N = x + token * x_stride, SHARED.n
                first = _first_inputs(x_row, norm, SHARED)
                sums = _multiply(x_row, first, norm, shared, shared_codebook, SHARED.k, 1, start, SHARED, GATE.gated)
                store_gated(sums, token + one_row, one_row == 0, start, N, 0, None, shared_out, None, SHARED.n, GATE)
            elif shared_gate is not None:
                token = (own - tokens * tl.cdiv(SHARED.n, SHARED.block_n)).to(tl.int64)
                _weigh_shared(x, x_stride, token, norm, shared_gate, shared_weights, MATRIX.k, BLOCK_GATE)
            return

    route, first_n = _find_rows(program, MATRIX)
    wait_for_inputs(USE_PDL)
    if RULE is None:
        expert = tl.load(experts + route).to(tl.int64)
    else:
        copies = _copies(WARPS)
        keys = sort_keys(logits + (route // TOP_K + copies) * EXPERTS, copies == 0, logit_bias, RULE)[3]
    own_x = x + route // TOP_K * x_stride
    loaded = _first_inputs(own_x, norm, MATRIX)
    if RULE is not None:
        expert = tl.max(expert_of_rank(keys, (route % TOP_K).to(tl.int32), RULE)).to(tl.int64)
    elif (expert < 0) | (expert >= EXPERTS):
        tl.store(fault, _BAD_EXPERT, mask=expert != -1)
        return
    acc = _multiply(
        own_x, loaded, norm, weight + expert * expert_stride, codebook, n_stride, k_stride, first_n, MATRIX, GATE.gated
    )
    store_gated(acc, route + one_row, one_row == 0, first_n, MATRIX.n, expert, bias, out, None, MATRIX.n, GATE)


@triton.jit
def _write_routes(
    token: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    RULE: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`moe_down_gemv` reads them before its wait. So it may start only once this has fenced them, and ended."""
    if USE_PDL:
        cuda.gdc_wait()
    is_first, row = tl.arange(0, WARPS)[:, None] == 0, token.to(tl.int64) + _copies(WARPS)
    routes = row * RULE.top_k
    store_routes(logits + row * RULE.experts, is_first, bias, scales, weights + routes, experts + routes, RULE)
    if USE_PDL:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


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
def _dense_terms(
    gated: tl.tensor,
    down: tl.tensor,
    strides: tl.tuple,
    chosen: tl.tensor,
    shares: tl.tensor,
    own_n: tl.tensor,
    EXPERTS: tl.constexpr,
    DOWN: tl.constexpr,
) -> tl.tensor:
    """The experts' tiles lie side by side along K. Triton 3.9 would pass a 3-D tile through shared memory."""
    BLOCK_K: tl.constexpr = DOWN.block_k
    expert_stride, n_stride, k_stride = strides
    weight, expert = _repeated(shares, BLOCK_K), _repeated(chosen, BLOCK_K).to(tl.int64)
    is_kept = (expert >= 0) & (expert < EXPERTS)
    weight = tl.where(is_kept, weight, 0.0)
    weight_rows = down + expert * expert_stride + own_n * n_stride
    columns = tl.arange(0, chosen.shape[0] * BLOCK_K)[None, :]
    vectors = gated + columns // BLOCK_K * DOWN.k
    acc = tl.zeros((own_n.shape[0],), tl.float32)
    for start in range(0, DOWN.k, BLOCK_K):
        k = start + columns % BLOCK_K
        mask = is_kept & (k < DOWN.k)
        tile = load_weights(weight_rows, k, k_stride, mask)
        acc += tl.sum(tile * (weight * load_float(vectors + k, mask)), axis=1)
    return acc


@triton.jit
def _quantized_terms(
    gated: tl.tensor,
    words: tl.tensor,
    codebook: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    first_n: tl.tensor,
    EXPERTS: tl.constexpr,
    ROUTES: tl.constexpr,
    DOWN: tl.constexpr,
    WAITS: tl.constexpr,
) -> tl.tensor:
    """The routes' groups lie end to end. A thread takes one of them, in each of the rows."""
    LAYOUT: tl.constexpr = DOWN.layout
    GROUPS: tl.constexpr = ROUTES * LAYOUT.groups
    BLOCK: tl.constexpr = DOWN.block_k
    BLOCK_N: tl.constexpr = DOWN.block_n
    flat = tl.arange(0, BLOCK_N * BLOCK)
    n = first_n + flat // BLOCK
    if DOWN.n % DOWN.block_n != 0:
        n = tl.minimum(n, DOWN.n - 1)
    acc = tl.zeros((BLOCK_N, BLOCK), tl.float32)
    for start in tl.range(0, GROUPS, BLOCK, num_stages=1):
        # A place past the end repeats the last, and a route that is not kept reads expert 0. Neither is added.
        places = tl.minimum(start + tl.arange(0, BLOCK), GROUPS - 1)
        routes, is_kept, row = places // LAYOUT.groups, start + tl.arange(0, BLOCK) < GROUPS, n.to(tl.int64)
        if experts is not None:
            expert = tl.load(experts + routes, cache_modifier=".cg").to(tl.int64)
            is_kept &= (expert >= 0) & (expert < EXPERTS)
            row += for_each_row(tl.where((expert >= 0) & (expert < EXPERTS), expert, 0) * DOWN.n, flat)
        groups = for_each_row(places % LAYOUT.groups, flat)
        tile = load_tile(words + row * LAYOUT.row_words, groups, LAYOUT)
        shares = 1.0 if weights is None else tl.load(weights + routes, cache_modifier=".cg").to(tl.float32)[None, :]
        wait_for_inputs(WAITS)
        loaded = prepare_inputs((gated + routes * DOWN.k)[:, None], None, 0.0, places % LAYOUT.groups, DOWN)
        acc += tl.where(is_kept[None, :], tile_dots(tile, codebook, loaded, groups, DOWN) * shares, 0.0)
    return tl.sum(acc, axis=1)


@triton.jit
def moe_down_gemv(
    gated: tl.tensor,
    down: tl.tensor,
    codebook: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared_gated: tl.tensor,
    shared_down: tl.tensor,
    shared_codebook: tl.tensor,
    shared_weights: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_ROUTES: tl.constexpr,
    DOWN: tl.constexpr,
    SHARED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """It follows `moe_gemv`, which has waited for all earlier kernels. So only what that one writes is not ready."""
    HIDDEN: tl.constexpr = DOWN.n
    token, first_n = _find_rows(tl.program_id(0), DOWN)
    n, choices = first_n + tl.arange(0, DOWN.block_n), tl.arange(0, BLOCK_ROUTES)
    own_n = tl.minimum(n, HIDDEN - 1).to(tl.int64)[:, None]
    experts, weights, gated = experts + token * TOP_K, weights + token * TOP_K, gated + token * TOP_K * DOWN.k
    chosen = tl.load(experts + choices, mask=choices < TOP_K, other=-1, cache_modifier=".cg")
    shares = tl.load(weights + choices, mask=choices < TOP_K, other=0.0, cache_modifier=".cg").to(tl.float32)
    # A bad expert makes all of its token's outputs NaN.
    addend = tl.zeros(n.shape, tl.float32) + tl.sum(tl.where((chosen < -1) | (chosen >= EXPERTS), float("nan"), 0.0))
    if DOWN.layout is None:
        wait_for_inputs(USE_PDL)
        acc = _dense_terms(gated, down, (expert_stride, n_stride, k_stride), chosen, shares, own_n, EXPERTS, DOWN)
    else:
        acc = _quantized_terms(gated, down, codebook, experts, weights, first_n, EXPERTS, TOP_K, DOWN, USE_PDL)
    if residual is not None:
        addend += load_float(residual + token * residual_stride + n, n < HIDDEN)
    if bias is not None:
        has_bias = ((chosen >= 0) & (chosen < EXPERTS))[None, :]
        biases = load_float(bias + chosen.to(tl.int64)[None, :] * HIDDEN + own_n, has_bias)
        acc += tl.sum(tl.where(has_bias, shares[None, :] * biases, 0.0), axis=1)
    if SHARED is not None:
        vector = shared_gated + token * SHARED.k
        if SHARED.layout is None:
            rows = shared_down + own_n * SHARED.k
            term = dense_mainloop(vector, None, 0.0, rows, own_n >= 0, 1, SHARED.k, SHARED.block_k)[0]
        else:
            term = _quantized_terms(vector, shared_down, shared_codebook, None, None, first_n, 1, 1, SHARED, False)
        acc += term if shared_weights is None else term * tl.load(shared_weights + token)
    store_float(out + token * HIDDEN + n, addend + scale * acc, n < HIDDEN)


class _Plan(NamedTuple):
    matrix: Matrix
    shared: Matrix | None
    options: dict[str, Any]


def _quantized_plan(x: torch.Tensor, weight: Quantized, rule: Any, routes: int = 1) -> _Plan:
    """For programs that each take rows of `routes` matrices."""
    (n, k), target = weight.shape[-2:], target_of(x.device)
    layout = layout_of(weight.parts[0].format, k)
    *tile, registers = rule(routes * layout.groups, layout, x.element_size(), target)
    matrix = Matrix(n, k, layout, *tile)
    limit = {"maxnreg": registers} if target.capability else {}
    return _Plan(matrix, None, {"num_warps": matrix.block_k // 32} | limit)


def _for_warps(matrix: Matrix, warps: int) -> Matrix:
    """With more threads than groups, x would reach them through shared memory."""
    return matrix if matrix.layout is None else replace(matrix, block_k=32 * warps)


def _gate_up_plan(x: torch.Tensor, weight: Tensor, shared: Tensor | None) -> _Plan:
    if isinstance(weight, Quantized):
        plan = _quantized_plan(x, weight, quantized_gate_up_config)
    else:
        n, k = weight.shape[-2:]
        pairs, block_k, warps = dense_config(k)
        plan = _Plan(Matrix(n, k, None, 2 * pairs, block_k), None, {"num_warps": warps})
    if shared is None:
        return plan
    own = _gate_up_plan(x, shared, None)
    warps = max(plan.options["num_warps"], own.options["num_warps"])
    return _Plan(_for_warps(plan.matrix, warps), _for_warps(own.matrix, warps), plan.options | {"num_warps": warps})


def _down_plan(x: torch.Tensor, down: Tensor, shared: Tensor | None, top_k: int) -> _Plan:
    """The shared expert's tiles have the same rows as the others."""
    if isinstance(down, Quantized):
        plan = _quantized_plan(x, down, quantized_down_config, top_k)
    else:
        _, hidden, inner = down.shape
        block_n, block_k, warps = down_config(inner, next_power_of_two(top_k))
        plan = _Plan(Matrix(hidden, inner, None, block_n, block_k), None, {"num_warps": warps})
    if shared is None:
        return plan
    (hidden, inner), block_n = shared.shape, plan.matrix.block_n
    if isinstance(shared, Quantized):
        own = _for_warps(_quantized_plan(x, shared, quantized_down_config).matrix, plan.options["num_warps"])
        return plan._replace(shared=replace(own, block_n=block_n))
    return plan._replace(shared=Matrix(hidden, inner, None, block_n, min(next_power_of_two(inner), 16384 // block_n)))


def _codebook(weight: Tensor) -> torch.Tensor | None:
    return codebook_for(*weight.parts[0]) if isinstance(weight, Quantized) else None


class _Rows(NamedTuple):
    """A row for each route, and with a shared expert, one for each token."""

    routed: torch.Tensor
    shared: torch.Tensor | None


def _strides(stack: Tensor) -> tuple[int, ...]:
    width = stored(stack).shape[1]
    return (stack.shape[1] * width, width, 1) if isinstance(stack, Quantized) else stack.stride()


def _multiply_gate_up(
    x: torch.Tensor,
    stack: Tensor,
    shared: Tensor | None,
    bias: torch.Tensor | None,
    gate: Gate,
    *,
    experts: torch.Tensor,
    norm: Norm | None,
    shared_gate: torch.Tensor | None,
    shared_weights: torch.Tensor | None,
    logits: Logits | None,
    weights: torch.Tensor,
) -> _Rows:
    """With `logits`, this also fills `experts` and `weights`."""
    routes, top_k = experts.numel(), experts.shape[-1]
    tokens, (matrix, shared_matrix, options) = routes // top_k, _gate_up_plan(x, stack, shared)
    out, shared_out = new_output(x, (routes, matrix.n // gate.sides)), None
    programs = (logits is not None) + top_k * ceil_div(matrix.n, matrix.block_n)
    if shared_matrix is not None:
        shared_out = new_output(x, (tokens, shared_matrix.n // gate.sides))
        programs += ceil_div(shared_matrix.n, shared_matrix.block_n) + (shared_gate is not None)
    launch(
        moe_gemv, tokens * programs,
        *as_rows(x), tokens, stored(stack), _codebook(stack), *_strides(stack), bias, out,
        stored(shared), _codebook(shared), shared_out, shared_gate, shared_weights, *(norm or (None, None, 0.0)),
        experts, fault_flag(x), *((None,) * 4 if logits is None else (*logits[:3], weights)),
        RULE=logits and Rule(stack.shape[0], *logits.routing), EXPERTS=stack.shape[0], TOP_K=top_k,
        MATRIX=matrix, SHARED=shared_matrix, GATE=gate, BLOCK_GATE=min(next_power_of_two(matrix.k), 4096),
        WARPS=options["num_warps"], **options, **with_pdl(x.device),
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
    logits: Logits | None = None,
) -> torch.Tensor:
    """No size is 0. All but x, the residual and the two stacks are contiguous. `logits` overwrite the routes."""
    shared_gate_up, shared_down, shared_gate = layer.shared or (None, None, None)
    shared_weights = None if shared_gate is None else new_output(x, x.shape[:-1], torch.float32)
    first = partial(
        _multiply_gate_up, x, experts=experts, norm=norm, shared_gate=shared_gate, shared_weights=shared_weights,
        logits=logits, weights=weights,
    )  # fmt: skip
    if sides.is_mixed(layer.gate_up):
        each = zip(
            *map(sides.split, (layer.gate_up, shared_gate_up)), sides.split_bias(layer.gate_up_bias), strict=True
        )
        gates, ups = (first(stack, shared, bias, Gate()) for stack, shared, bias in each)
        own = None if gates.shared is None or ups.shared is None else sides.join(gates.shared, ups.shared, gate)
        gated = _Rows(sides.join(gates.routed, ups.routed, gate), own)
    else:
        gated = first(layer.gate_up, shared_gate_up, layer.gate_up_bias, gate)

    down, top_k = layer.down, experts.shape[-1]
    matrix, shared_matrix, options = _down_plan(x, down, shared_down, top_k)
    out = new_output(x if residual is None else residual, x.shape)
    launch(
        moe_down_gemv, experts.numel() // top_k * ceil_div(matrix.n, matrix.block_n),
        gated.routed, stored(down), _codebook(down), *_strides(down), layer.down_bias, experts, weights,
        gated.shared, stored(shared_down), _codebook(shared_down), shared_weights,
        *((None, 0) if residual is None else as_rows(residual)), out, scale,
        EXPERTS=down.shape[0], TOP_K=top_k, BLOCK_ROUTES=next_power_of_two(top_k), DOWN=matrix, SHARED=shared_matrix,
        **options, **with_pdl(x.device),
    )  # fmt: skip
    return out
