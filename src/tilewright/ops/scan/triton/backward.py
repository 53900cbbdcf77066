"""The backward pass. It keeps nothing from the forward one: it prepares the chunks again, and carries S and dS'.

A last kernel then takes every chunk at once. In the terms of prepare.py and carry.py, with B = D * dO Uᵀ and
N = -diag(beta) strictly_lower(D * W Uᵀ):

    dV = diag(beta) W
    dQ = diag(a) dO Sᵀ + B K
    dK = diag(b) U dS'ᵀ - diag(a beta) W Sᵀ + Bᵀ Q + (N + Nᵀ) K

A log decay's gradient is the sum of all the terms of the loss that pass over its token. With no correction,
as in Mamba-2, beta must be 1. Then T is the identity, and the terms of dK in W are 0.
"""

import torch
import triton
import triton.language as tl

from tilewright.ops.scan.triton.carry import carry_with_gradient
from tilewright.ops.scan.triton.config import Operands, by_token, describe, tiled
from tilewright.ops.scan.triton.prepare import prepare
from tilewright.ops.scan.triton.schedule import filler, find_chunk, make_schedule
from tilewright.ops.scan.triton.tiles import (
    LEAST_LOG,
    decays,
    fill,
    load_per_token,
    load_tile,
    load_unit,
    matmul,
    store_tile,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import dot, load_float, rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.runtime.triton.ptxas import always_constant_descriptors, edit_ptx
from tilewright.spec import ceil_div


@triton.jit
def _row_dots(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), axis=1)


@triton.jit
def _store_unit_gradient(
    dx: tl.tensor, gradient: tl.tensor, unit: tl.tuple, span: tl.tuple, head: tl.tensor, P: tl.constexpr
) -> None:
    """`gradient` is that of `load_unit`'s tile with its factors held fixed. A norm removes the part along each row."""
    tile, pending, applied = unit
    if P.NORMALIZE:
        along = _row_dots(gradient, tile) * pending * pending
        gradient = (gradient - along[:, None] * tile.to(tl.float32)) * applied[:, None]
    store_tile(dx, gradient, span, (head, 0), P.VALUE_HEADS * P.KEY_DIM, P.KEY_DIM)


@triton.jit
def _load_state(
    states: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    span = tl.program_id(0).to(tl.int64) * P.VALUE_DIM + start, P.VALUE_DIM - start, tl.arange(0, BLOCK_V)
    return load_tile(states, span, (0, 0), BLOCK_K, P.KEY_DIM, P.KEY_DIM)


@triton.jit
def _passing_over(pairs: tl.tensor, rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For each token t, the sum of `pairs[i, j]` with j < t <= i.

    A running sum of each row's total less its column's is cheaper, but its rounding swamps what a strong decay leaves.
    """
    ones = tl.where(rows[:, None] <= rows[None, :], 1.0, 0.0)
    if dtype == tl.float32:
        sums = dot(ones, pairs, None, "ieee")
    else:
        high, ones = rounded(pairs, tl.bfloat16), rounded(ones, tl.bfloat16)
        sums = dot(ones, high, None, "ieee")
        if dtype == tl.float16:
            sums = dot(ones, rounded(pairs - high.to(tl.float32), tl.bfloat16), sums, "ieee")
    return tl.sum(tl.where(rows[:, None] > rows[None, :], sums, 0.0), axis=1)


@edit_ptx(always_constant_descriptors)
@triton.jit(do_not_specialize=["length", "tokens"])
def chunk_gradients(
    log_decay: tl.tensor,
    beta: tl.tensor,
    dlog_decay: tl.tensor,
    dbeta: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    v: tl.tensor,
    dv: tl.tensor,
    dout: tl.tensor,
    states: tl.tensor,
    written: tl.tensor,
    dstates: tl.tensor,
    dright: tl.tensor,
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
    """`dq` and `dk` have a head for each value head. In this order, registers hold at most two wide sums."""
    V: tl.constexpr = P.VALUE_DIM
    head, rows = tl.program_id(0) % P.VALUE_HEADS, tl.arange(0, P.CHUNK)
    wait_for_inputs(USE_PDL)
    first, count, status = find_chunk(chunks, tl.program_id(0) // P.VALUE_HEADS, length, P.CHUNK)
    span, own = (first, count, rows), (head.to(tl.int64) * tokens + first, count, rows)
    per_token = (first + rows) * P.VALUE_HEADS + head
    if count == 0:
        return
    if chunks is not None and status != 1:
        fill(dq, filler(status), span, head, BLOCK_K, P.KEY_DIM, P)
        fill(dk, filler(status), span, head, BLOCK_K, P.KEY_DIM, P)
        fill(dv, filler(status), span, head, BLOCK_V, V, P)
        store_float(dlog_decay + per_token, tl.full((P.CHUNK,), filler(status), tl.float32), rows < count)
        store_float(dbeta + per_token, tl.full((P.CHUNK,), filler(status), tl.float32), rows < count)
        return

    logs = load_per_token(log_decay + head, span, P.VALUE_HEADS)
    betas = load_per_token(beta + head, span, P.VALUE_HEADS)
    dscores, dlower = tl.full((P.CHUNK, P.CHUNK), 0.0, tl.float32), tl.full((P.CHUNK, P.CHUNK), 0.0, tl.float32)
    dbetas = tl.full((P.CHUNK,), 0.0, tl.float32)
    for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        u, w = load_tile(written, own, (0, start), BLOCK_V, V, V), load_tile(dright, own, (0, start), BLOCK_V, V, V)
        dscores = matmul(load_tile(dout, span, (head, start), BLOCK_V, P.VALUE_HEADS * V, V), tl.trans(u), dscores, P)
        if P.CORRECTS:
            dlower = matmul(w, tl.trans(u), dlower, P)
        dbetas += _row_dots(w, load_tile(v, span, (head, start), BLOCK_V, P.V_STRIDE, V))
        store_tile(dv, w.to(tl.float32) * betas[:, None], span, (head, start), P.VALUE_HEADS * V, V)

    unit_keys = load_unit(k, span, head, BLOCK_K, P.K_STRIDE, P)
    unit_queries = load_unit(q, span, head, BLOCK_K, P.Q_STRIDE, P)
    keys, key_factor, queries, query_factor = unit_keys[0], unit_keys[1], unit_queries[0], unit_queries[1] * scale
    between, from_start, to_end, whole = decays(logs, rows, dscores, keys.dtype)
    between *= key_factor[None, :]
    dscores *= between * query_factor[:, None]
    if P.CORRECTS:
        dlower = tl.where(rows[:, None] > rows[None, :], -dlower * between * key_factor[:, None], 0.0)
        pairs = dlower * matmul(keys, tl.trans(keys), None, P)
        dbetas += tl.sum(pairs, axis=1)
        dlower = rounded(dlower * betas[:, None], keys.dtype)
        pairs = pairs * betas[:, None] + dscores * matmul(queries, tl.trans(keys), None, P)
    else:
        pairs = dscores * matmul(queries, tl.trans(keys), None, P)
    dscores = rounded(dscores, keys.dtype)
    dlogs = _passing_over(pairs, rows, keys.dtype)

    dqueries, overlap = tl.full((P.CHUNK, BLOCK_K), 0.0, tl.float32), tl.zeros((BLOCK_V, BLOCK_K // 8), tl.float32)
    for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        state = _load_state(states, start, BLOCK_K, BLOCK_V, P)
        dqueries = matmul(load_tile(dout, span, (head, start), BLOCK_V, P.VALUE_HEADS * V, V), state, dqueries, P)
        products = state.to(tl.float32) * _load_state(dstates, start, BLOCK_K, BLOCK_V, P).to(tl.float32)
        # A thread holds eight neighbours.
        overlap += tl.sum(products.reshape(BLOCK_V, BLOCK_K // 8, 8), axis=2)
    dlogs += whole * tl.sum(overlap)
    dqueries *= (from_start * query_factor)[:, None]
    ending = _row_dots(dqueries, queries)
    _store_unit_gradient(dq, matmul(dscores, keys, dqueries, P), unit_queries, span, head, P)

    dkeys = tl.full((P.CHUNK, BLOCK_K), 0.0, tl.float32)
    if P.CORRECTS:
        for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
            w = load_tile(dright, own, (0, start), BLOCK_V, V, V)
            dkeys = matmul(w, _load_state(states, start, BLOCK_K, BLOCK_V, P), dkeys, P)
        erased = _row_dots(dkeys, keys) * (-from_start * key_factor)
        dkeys = matmul(dlower, keys, dkeys * (-from_start * key_factor * betas)[:, None], P)
        dkeys = matmul(tl.trans(dlower), keys, dkeys, P)
        dbetas += erased
        ending += erased * betas
    dkeys = matmul(tl.trans(dscores), queries, dkeys, P)
    store_float(dbeta + per_token, dbetas, rows < count)

    dwrite = tl.full((P.CHUNK, BLOCK_K), 0.0, tl.float32)
    for start in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        u = load_tile(written, own, (0, start), BLOCK_V, V, V)
        dwrite = matmul(u, _load_state(dstates, start, BLOCK_K, BLOCK_V, P), dwrite, P)
    leaving = _row_dots(dwrite, keys) * (to_end * key_factor)
    _store_unit_gradient(dk, dkeys + dwrite * (to_end * key_factor)[:, None], unit_keys, span, head, P)
    dlogs += tl.sum(tl.where(rows[:, None] < rows[None, :], leaving[:, None], ending[:, None]), axis=0)
    store_float(dlog_decay + per_token, tl.where(logs < LEAST_LOG, 0.0, dlogs), rows < count)


@triton.jit(do_not_specialize=["count"])
def sum_groups(
    dq_parts: tl.tensor,
    dk_parts: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    count: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Over the value heads that share a head of q and k. torch's sum takes three times as long."""
    rows, channels = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_K)[None, :]
    mask = (rows < count) & (channels < DIM)
    dqueries, dkeys = tl.zeros((ROWS, BLOCK_K), tl.float32), tl.zeros((ROWS, BLOCK_K), tl.float32)
    wait_for_inputs(USE_PDL)
    for member in range(GROUP):
        dqueries += load_float(dq_parts + (rows * GROUP + member) * DIM + channels, mask)
        dkeys += load_float(dk_parts + (rows * GROUP + member) * DIM + channels, mask)
    store_float(dq + rows * DIM + channels, dqueries, mask)
    store_float(dk + rows * DIM + channels, dkeys, mask)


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
    corrects: bool,
) -> list[torch.Tensor]:
    """The gradients of the first five, and of `initial_state` if there is one."""
    operands, problem, tiles = describe(Operands(q, k, v, log_decay, beta), normalize_qk, corrects, False)
    schedule = make_schedule(log_decay, offsets, tiles.chunk, shortest=0)
    dout = by_token(dout.contiguous())
    initial, dfinal = (None if x is None else x.contiguous() for x in (initial_state, dfinal))
    dinitial = None if initial is None else new_output(initial, initial.shape)
    prepared = prepare(operands, problem, tiles, schedule, scale, None)
    carried = carry_with_gradient(operands, problem, tiles, schedule, prepared, dout, (initial, dfinal, dinitial))
    del prepared

    dv, dlog_decay, dbeta = (new_output(x, x.shape) for x in (v, log_decay, beta))
    dq, dk = (new_output(q, (*v.shape[:-1], problem.KEY_DIM)) for _ in range(2))
    block_v = tiles.gradient_block_v
    launch(
        chunk_gradients, schedule.max_chunks * problem.VALUE_HEADS, *operands[3:], dlog_decay, dbeta,
        *(tiled(by_token(x), tiles.chunk, tiles.block_k, tiles) for x in (operands.q, operands.k, dq, dk)),
        *(tiled(by_token(x), tiles.chunk, block_v, tiles) for x in (operands.v, dv, dout)),
        *carried.tiled(block_v, tiles), schedule.chunks, schedule.length, schedule.tokens, scale, P=problem,
        BLOCK_K=tiles.block_k, BLOCK_V=block_v, STAGES=tiles.gradient_stages, num_stages=tiles.gradient_stages,
        **with_pdl(q.device),
    )  # fmt: skip
    del carried
    if problem.VALUE_HEADS != problem.HEADS:
        parts, count, rows = (dq, dk), schedule.tokens * problem.HEADS, 2048 // tiles.block_k
        dq, dk = new_output(q, q.shape), new_output(k, k.shape)
        launch(
            sum_groups, ceil_div(count, rows), *parts, dq, dk, count, GROUP=problem.VALUE_HEADS // problem.HEADS,
            DIM=problem.KEY_DIM, ROWS=rows, BLOCK_K=tiles.block_k, **with_pdl(q.device),
        )  # fmt: skip
    return [x for x in (dq, dk, dv, dlog_decay, dbeta, dinitial) if x is not None]
