"""The backward pass. It keeps nothing from the forward one: it prepares the chunks again, and carries S and dS'.

A last kernel then takes every chunk at once. In the terms of prepare.py and carry.py, with B = D * dO Uᵀ and
N = -diag(beta) strictly_lower(D * W Uᵀ):

    dV = diag(beta) W
    dQ = diag(a) dO Sᵀ + B K
    dK = diag(b) U dS'ᵀ - diag(a beta) W Sᵀ + Bᵀ Q + (N + Nᵀ) K

A log decay's gradient is the sum of all the terms of the loss that pass over its token.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.scan.triton.carry import carry_with_gradient
from tilewright.ops.scan.triton.config import Operands, describe
from tilewright.ops.scan.triton.prepare import prepare
from tilewright.ops.scan.triton.schedule import filler, find_chunk, make_schedule
from tilewright.ops.scan.triton.tiles import (
    LEAST_LOG,
    decays,
    key_head_of,
    load_per_token,
    load_tile,
    load_unit,
    matmul,
    store_tile,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import dot, rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.runtime.triton.ptxas import always_constant_descriptors, edit_ptx


@triton.jit
def _row_dots(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), axis=1)


@triton.jit
def _store_unit_gradient(
    dx: tl.tensor, gradient: tl.tensor, unit: tl.tuple, span: tl.tuple, channels: tl.tensor, P: tl.constexpr
) -> None:
    """`gradient` is that of `load_unit`'s tile with its factors held fixed. A norm removes the part along each row."""
    tile, pending, applied = unit
    if P.NORMALIZE:
        along = _row_dots(gradient, tile) * pending * pending
        gradient = (gradient - along[:, None] * tile.to(tl.float32)) * applied[:, None]
    store_tile(dx, gradient, span, channels, P.VALUE_HEADS * P.KEY_DIM, P.KEY_DIM)


@triton.jit
def _passing_over(pairs: tl.tensor, rows: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For each token t, the sum of `pairs[i, j]` with j < t <= i.

    A running sum of each row's total less its column's is cheaper, but its rounding swamps what a strong decay leaves.
    """
    is_before = rows[:, None] < rows[None, :]
    ones = tl.where(is_before, 1.0, 0.0)
    if DTYPE == tl.float32:
        sums = dot(pairs, ones, None, "ieee")
    else:
        high, ones = rounded(pairs, tl.bfloat16), rounded(ones, tl.bfloat16)
        sums = dot(high, ones, None, "ieee")
        if DTYPE == tl.float16:
            sums = dot(rounded(pairs - high.to(tl.float32), tl.bfloat16), ones, sums, "ieee")
    return tl.sum(tl.where(is_before, 0.0, sums), axis=0)


@triton.jit
def _fill(x: tl.tensor, value: tl.tensor, span: tl.tuple, P: tl.constexpr, DIM: tl.constexpr) -> None:
    for start in range(0, DIM, 16):
        tile = tl.full((P.CHUNK, 16), value, tl.float32)
        store_tile(x, tile, span, start + tl.arange(0, 16), P.VALUE_HEADS * DIM, DIM)


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["length", "tokens"])
def chunk_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    dout: tl.tensor,
    states: tl.tensor,
    written: tl.tensor,
    dstates: tl.tensor,
    dright: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    dlog_decay: tl.tensor,
    dbeta: tl.tensor,
    chunks: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    P: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`dq` and `dk` have a head for each value head."""
    DTYPE: tl.constexpr = v.dtype.element_ty
    V: tl.constexpr = P.VALUE_DIM
    head, rows, channels = tl.program_id(0) % P.VALUE_HEADS, tl.arange(0, P.CHUNK), tl.arange(0, BLOCK_K)
    wait_for_inputs(USE_PDL)
    first, count, status = find_chunk(chunks, tl.program_id(0) // P.VALUE_HEADS, length, P.CHUNK)
    span, own = (first, count, rows), (head.to(tl.int64) * tokens + first, count, rows)
    per_token, first_row = (first + rows) * P.VALUE_HEADS + head, tl.program_id(0).to(tl.int64) * V
    dq, dk = dq + head * P.KEY_DIM, dk + head * P.KEY_DIM
    v, dv, dout = v + head * V, dv + head * V, dout + head * V
    if count == 0:
        return
    if chunks is not None and status != 1:
        _fill(dq, filler(status), span, P, P.KEY_DIM)
        _fill(dk, filler(status), span, P, P.KEY_DIM)
        _fill(dv, filler(status), span, P, V)
        store_float(dlog_decay + per_token, tl.full((P.CHUNK,), filler(status), tl.float32), rows < count)
        store_float(dbeta + per_token, tl.full((P.CHUNK,), filler(status), tl.float32), rows < count)
        return

    logs, betas = (
        load_per_token(log_decay + head, span, P.VALUE_HEADS),
        load_per_token(beta + head, span, P.VALUE_HEADS),
    )
    dscores, dlower = tl.full((P.CHUNK, P.CHUNK), 0.0, tl.float32), tl.full((P.CHUNK, P.CHUNK), 0.0, tl.float32)
    dbetas = tl.full((P.CHUNK,), 0.0, tl.float32)
    for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_V)
        u, w = tl.trans(load_tile(written, own, columns, V, V)), load_tile(dright, own, columns, V, V)
        dscores = matmul(load_tile(dout, span, columns, P.VALUE_HEADS * V, V), u, dscores, P)
        dlower = matmul(w, u, dlower, P)
        dbetas += _row_dots(w, load_tile(v, span, columns, P.V_STRIDE, V))
        store_tile(dv, w.to(tl.float32) * betas[:, None], span, columns, P.VALUE_HEADS * V, V)

    key_start = key_head_of(head, P.HEADS, P.VALUE_HEADS, P.TILED) * P.KEY_DIM
    unit_keys = load_unit(k + key_start, span, channels, P.K_STRIDE, P)
    unit_queries = load_unit(q + key_start, span, channels, P.Q_STRIDE, P)
    keys, key_factor, queries, query_factor = unit_keys[0], unit_keys[1], unit_queries[0], unit_queries[1] * scale
    between, from_start, to_end, whole = decays(logs, rows)
    between *= key_factor[None, :]
    is_earlier = rows[:, None] > rows[None, :]
    dscores *= between * query_factor[:, None]
    dlower = tl.where(is_earlier, -dlower * between * key_factor[:, None], 0.0)
    pairs = dlower * matmul(keys, tl.trans(keys), None, P)
    dbetas += tl.sum(pairs, axis=1)
    dlower = rounded(dlower * betas[:, None], DTYPE)
    pairs = pairs * betas[:, None] + tl.where(is_earlier, dscores * matmul(queries, tl.trans(keys), None, P), 0.0)
    dscores = rounded(dscores, DTYPE)
    dlogs = _passing_over(pairs, rows, DTYPE)

    dqueries = tl.full((P.CHUNK, BLOCK_K), 0.0, tl.float32)
    for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_V)
        state = load_tile(states, (first_row, V, columns), channels, P.KEY_DIM, P.KEY_DIM)
        dqueries = matmul(load_tile(dout, span, columns, P.VALUE_HEADS * V, V), state, dqueries, P)
    dqueries *= (from_start * query_factor)[:, None]
    ending = _row_dots(dqueries, queries)
    _store_unit_gradient(dq, matmul(dscores, keys, dqueries, P), unit_queries, span, channels, P)

    dread, dkeys = tl.full((P.CHUNK, BLOCK_K), 0.0, tl.float32), tl.full((P.CHUNK, BLOCK_K), 0.0, tl.float32)
    overlap = tl.zeros((BLOCK_V,), tl.float32)
    for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_V)
        state = load_tile(states, (first_row, V, columns), channels, P.KEY_DIM, P.KEY_DIM)
        dstate = load_tile(dstates, (first_row, V, columns), channels, P.KEY_DIM, P.KEY_DIM)
        dread = matmul(load_tile(dright, own, columns, V, V), state, dread, P)
        dkeys = matmul(load_tile(written, own, columns, V, V), dstate, dkeys, P)
        overlap += _row_dots(state, dstate)
    dread *= (-from_start * key_factor)[:, None]
    dkeys *= (to_end * key_factor)[:, None]
    erased, leaving = _row_dots(dread, keys), _row_dots(dkeys, keys)
    dkeys = matmul(dlower, keys, dkeys + dread * betas[:, None], P)
    dkeys = matmul(tl.trans(dlower), keys, dkeys, P)
    _store_unit_gradient(dk, matmul(tl.trans(dscores), queries, dkeys, P), unit_keys, span, channels, P)

    store_float(dbeta + per_token, dbetas + erased, rows < count)
    ending += erased * betas
    dlogs += tl.sum(tl.where(is_earlier, leaving[None, :], ending[None, :]), axis=1) + whole * tl.sum(overlap)
    store_float(dlog_decay + per_token, tl.where(logs < LEAST_LOG, 0.0, dlogs), rows < count)


def backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None,
    offsets: torch.Tensor | None,
    dout: torch.Tensor,
    dfinal: torch.Tensor | None,
    scale: float,
    normalize_qk: bool,
) -> list[torch.Tensor]:
    """The gradients of the first five, and of `initial_state` if there is one."""
    operands, problem, tiles = describe(Operands(q, k, v, log_decay, beta), normalize_qk, True, False)
    schedule = make_schedule(log_decay, offsets, tiles.chunk, shortest=0)
    dout = dout.contiguous()
    initial, dfinal = (None if x is None else x.contiguous() for x in (initial_state, dfinal))
    dinitial = None if initial is None else new_output(initial, initial.shape)
    prepared = prepare(operands, problem, tiles, schedule, scale, None)
    carried = carry_with_gradient(operands, problem, tiles, schedule, prepared, dout, (initial, dfinal, dinitial))
    del prepared

    rest = [new_output(x, x.shape) for x in (v, log_decay, beta)]
    dq, dk = (new_output(q, (*v.shape[:-1], problem.KEY_DIM)) for _ in range(2))
    launch(
        chunk_gradients, schedule.max_chunks * problem.VALUE_HEADS, *operands, dout, *carried, dq, dk, *rest,
        schedule.chunks, schedule.length, schedule.tokens, scale, P=problem, BLOCK_K=tiles.block_k,
        BLOCK_V=tiles.gradient_block_v, STAGES=tiles.gradient_stages, num_stages=tiles.gradient_stages,
        **with_pdl(q.device),
    )  # fmt: skip
    del carried
    if problem.VALUE_HEADS != problem.HEADS:
        dq, dk = (x.unflatten(-2, (problem.HEADS, problem.VALUE_HEADS // problem.HEADS)).sum(-2) for x in (dq, dk))
    return [dq, dk, *rest] if dinitial is None else [dq, dk, *rest, dinitial]
