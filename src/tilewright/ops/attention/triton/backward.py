"""FlashAttention's backward pass, as two deterministic kernels: dq first, then dk and dv.

P = e^(S - lse);  delta = dout·out - dlse;  dS = P (dout Vᵀ - delta)
dq = scale * dS K;  dk = scale * dSᵀ Q;  dv = Pᵀ dout

Each kernel recomputes P, which makes seven matmuls where one kernel with atomics would need five. In return the bits
repeat, and the only scratch is lse and delta for each row. A pipelined mainloop takes the full tiles, and masks only
those on an edge. A NaN-safe loop takes the rest, or everything if a NaN turned up, since that may have come through a
mask as 0 × NaN. A head too wide for shared memory is cut into slices of BLOCK_D channels. With too few blocks to fill
the device, each block's loop is split, and `sum_partials` adds the float32 partial sums in a fixed order.

On Hopper, hopper_backward.py takes the large calls. These kernels then follow it, and work only if `redo` is set.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton.config import (
    BackwardConfig,
    backward_splits,
    compiler_options,
    dkdv_config,
    dq_config,
    dv_config,
    hopper_backward_config,
    precision,
)
from tilewright.ops.attention.triton.operands import can_use_tma, operands, stride_names, tile_widths, tma_descriptors
from tilewright.ops.attention.triton.schedule import count_waves, locate, make_schedule, nan_if_bad, valid_keys
from tilewright.ops.attention.triton.tiles import (
    LOG2_E,
    addresses,
    apply_softcap,
    count_full_tiles,
    dot_sliced,
    finite_part,
    has_nan,
    in_bounds,
    in_registers,
    load_rows,
    load_tile,
    operand,
    query_rows,
    softmax_backward,
    split_of,
    visible_keys,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.numerics import dot, rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.runtime.triton.ptxas import constant_descriptors, drop_operand_copies, edit_ptx
from tilewright.spec import ceil_div

_SPLITS, _ELEMENTS = tl.constexpr(4), tl.constexpr(512)


@triton.jit
def _count_waves(schedule: tl.tensor, redo: tl.tensor, dense_blocks: tl.tensor, per_block: tl.tensor) -> tl.tensor:
    if schedule is not None:
        waves = count_waves(tl.load(schedule) * per_block)
    elif redo is not None:
        waves = count_waves(tl.load(redo) * dense_blocks * per_block)
    else:
        waves = 1
    return waves


@triton.jit
def _store_partial(
    gradient: tl.tensor, partials: tl.tensor, splits: tl.tensor, at: tl.tensor, tile: tl.tensor, mask: tl.tensor
) -> None:
    """With one split, the partial sum is the gradient."""
    if splits == 1:
        store_float(gradient + at, tile, mask)
    else:
        tl.store(partials + at, tile, mask=mask)


@triton.jit
def _store_keys(
    gradient: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    target: tl.tuple,
    tile: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    first_row, first_channel, exists = target
    channels = first_channel + tl.arange(0, tile.shape[1])[None, :]
    # A scalar and offsets that are constants. As 64 bits for each element, they would spill.
    at, lanes = first_row * DIM, tl.arange(0, tile.shape[0]).to(tl.int64)[:, None] * (KV_HEADS * DIM) + channels
    _store_partial(gradient + at, partials + at, splits, lanes, tile, exists[:, None] & (channels < DIM))


@triton.jit(do_not_specialize=["splits", "rows"])
def sum_partials(
    partials: tl.tensor,
    gradient: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    at, count = tl.program_id(0).to(tl.int64) * _ELEMENTS + tl.arange(0, _ELEMENTS), rows.to(tl.int64) * DIM
    acc = tl.zeros((_ELEMENTS,), tl.float32)
    wait_for_inputs(USE_PDL)
    for first in range(0, splits, _SPLITS):
        for offset in tl.static_range(_SPLITS):
            split = first + offset
            acc += tl.load(partials + split * count + at, mask=at < tl.where(split < splits, count, 0), other=0.0)
    store_float(gradient + at, acc, at < count)


def _new_partials(gradient: torch.Tensor, splits: int, stand_in: torch.Tensor) -> torch.Tensor:
    """For one split, any float32 `stand_in`, so that a kernel's types do not depend on the length."""
    return stand_in if splits == 1 else new_output(stand_in, (splits, *gradient.shape))


def _reduce_partials(gradient: torch.Tensor, splits: int, partials: torch.Tensor) -> None:
    if splits > 1:
        launch(
            sum_partials, ceil_div(gradient.numel(), _ELEMENTS.value), partials, gradient, splits,
            gradient.shape[:-1].numel(), DIM=gradient.shape[-1], **with_pdl(gradient.device),
        )  # fmt: skip


@edit_ptx(drop_operand_copies, bf16x6=constant_descriptors)
@triton.jit(do_not_specialize=[*stride_names(*"qkv", "dout"), "batch", "tokens", "capacity", "window", "splits"])
def attention_dq(
    dq_partials: tl.tensor,
    dq: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    schedule: tl.tensor,
    redo: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    q_batch_stride: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    dout_batch_stride: tl.tensor,
    dout_stride: tl.tensor,
    dout_head_stride: tl.tensor,
    row_stats: tl.tensor,
    kv_start: tl.tensor,
    kv_len: tl.tensor,
    q_start: tl.tensor,
    flag: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QK_DIM: tl.constexpr,  # DIM without its padding
    OUT_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SLICES: tl.constexpr,  # if there are several, BLOCK_V is BLOCK_D
    HAS_MAINLOOP: tl.constexpr,
    SWIZZLE: tl.constexpr,
    REG_TILES: tl.constexpr,
) -> None:
    """A program owns BLOCK_M rows. It also leaves their base-2 lse and delta, head by head, for `attention_dkdv`."""
    CAN_FAULT: tl.constexpr = flag is not None or schedule is not None
    q = operand(q, q_batch_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_batch_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_batch_stride, v_stride, v_head_stride, ALIGN)
    dout = operand(dout, dout_batch_stride, dout_stride, dout_head_stride, ALIGN)
    waves = _count_waves(schedule, redo, batch * tl.cdiv(tokens * GROUP, BLOCK_M), KV_HEADS * splits * SLICES)
    for wave in tl.range(waves, num_stages=1, disable_licm=True):
        program = tl.program_id(0) + wave * tl.num_programs(0)
        first_channel, kv_head = program % SLICES * BLOCK_D, program // SLICES % KV_HEADS
        split = program // (SLICES * KV_HEADS) % splits
        place = locate(
            program // (SLICES * KV_HEADS) // splits, schedule, (batch, tokens, capacity),
            tl.cdiv(tokens * GROUP, BLOCK_M), SWIZZLE,
        )  # fmt: skip
        batch_idx, rank, q_first, q_len, kv_first, _kv_capacity, _status = place
        start, length, position, status = valid_keys(place, kv_start, kv_len, q_start, flag)
        query, head, in_rows, ends = query_rows(rank, q_len, kv_head, tl.arange(0, BLOCK_M), GROUP, BLOCK_M)
        bounds, span, unmasked = visible_keys(query, ends, position, start, length, window, CAUSAL, q_start is not None)
        span = split_of(span, split, splits, BLOCK_N)
        token, has_keys = q_first + query, bounds[0] < bounds[1]
        at = (batch_idx.to(tl.int64) * tokens + token) * (KV_HEADS * GROUP) + head
        q_rows = addresses(q, batch_idx, token, head), has_keys
        dout_rows = addresses(dout, batch_idx, token, head), has_keys
        queries = load_rows(q_rows, first_channel, DIM, BLOCK_D)
        douts = load_rows(dout_rows, first_channel, V_DIM, BLOCK_V)

        lses = tl.load(lse + at) * LOG2_E
        deltas = tl.zeros_like(lses) if dlse is None else -tl.load(dlse + at)
        for part in tl.static_range(SLICES):
            incoming = douts if SLICES == 1 else load_rows(dout_rows, part * BLOCK_V, V_DIM, BLOCK_V)
            outs = load_rows((out + at * OUT_DIM, has_keys), part * BLOCK_V, OUT_DIM, BLOCK_V)
            deltas += tl.sum(outs.to(tl.float32) * incoming.to(tl.float32), axis=1)
        deltas = tl.where(lses == -float("inf"), 0.0, deltas)
        by_head = (batch_idx.to(tl.int64) * (KV_HEADS * GROUP) + head) * tokens + token
        if first_channel + split == 0:
            tl.store(row_stats + 2 * by_head, lses, mask=in_rows)
            tl.store(row_stats + 2 * by_head + 1, deltas, mask=in_rows)

        queries, douts = in_registers(queries, REG_TILES > 0), in_registers(douts, REG_TILES > 1)
        acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        done = span[0]
        if HAS_MAINLOOP:
            done += count_full_tiles(span[0], span[1], length, BLOCK_N) * BLOCK_N
            for first in range(span[0], done, BLOCK_N):
                keys = load_tile(k, k_desc, (batch_idx, kv_first + first, kv_head), BLOCK_N, DIM, BLOCK_D)
                values = load_tile(v, v_desc, (batch_idx, kv_first + first, kv_head), BLOCK_N, V_DIM, BLOCK_V)
                scores, factor = apply_softcap(dot(queries, keys.T, None, PRECISION), scale, softcap)
                probs = tl.exp2(scores * factor - lses[:, None])
                if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
                    if (first < unmasked[0]) | (first + BLOCK_N > unmasked[1]):
                        probs = tl.where(in_bounds(first + tl.arange(0, BLOCK_N), bounds), probs, 0.0)
                dprobs = dot(douts, values.T, None, PRECISION)
                dscores = softmax_backward(probs, dprobs, deltas[:, None], scores, softcap)
                acc = dot(rounded(dscores, keys.dtype), keys, acc, PRECISION)
            if CAUSAL:
                saw_nan = has_nan(acc)
                acc, done = tl.where(saw_nan, 0.0, acc), tl.where(saw_nan, span[0], done)

        STEP: tl.constexpr = min(BLOCK_N, 32)
        for rest in tl.range(tl.cdiv(span[1] - done, STEP), num_stages=1, disable_licm=True):
            indices = done + rest * STEP + tl.arange(0, STEP)
            k_rows = addresses(k, batch_idx, kv_first + indices, kv_head), indices < span[1]
            v_rows = addresses(v, batch_idx, kv_first + indices, kv_head), indices < span[1]
            keys = load_rows(k_rows, first_channel, DIM, BLOCK_D)
            values = load_rows(v_rows, first_channel, V_DIM, BLOCK_V)
            scores = dot_sliced((queries, keys), (q_rows, k_rows), first_channel, DIM, SLICES, PRECISION)
            scores, factor = apply_softcap(scores, scale, softcap)
            dprobs = dot_sliced((douts, values), (dout_rows, v_rows), first_channel, V_DIM, SLICES, PRECISION)
            probs = tl.exp2(scores * factor - lses[:, None])
            dscores = softmax_backward(probs, dprobs, deltas[:, None], scores, softcap)
            dscores = tl.where(in_bounds(indices, bounds), dscores, 0.0)
            acc = dot(rounded(dscores, keys.dtype), finite_part(keys), acc, PRECISION)

        channels = first_channel + tl.arange(0, BLOCK_D)[None, :]
        row, at = at, at + split.to(tl.int64) * batch * tokens * (KV_HEADS * GROUP)
        mask = in_rows[:, None] & (channels < QK_DIM)
        if queries.dtype == tl.float32:
            # The rounding of the base-2 lse has scaled each row's P, which is undone here.
            lost = (tl.load(lse + row).to(tl.float64) * LOG2_E - lses.to(tl.float64)).to(tl.float32)
            acc -= acc * tl.where(tl.abs(lost) < 1e-3, lost / LOG2_E, 0.0)[:, None]
        acc *= nan_if_bad(scale, status, CAN_FAULT)
        _store_partial(dq, dq_partials, splits, at[:, None] * QK_DIM + channels, acc, mask)


@triton.jit
def _visible_queries(
    first_key: tl.tensor,
    q_len: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    CAUSAL: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Which keys some query sees, and three ranges of queries: each key's own, any key's, and the unmasked."""
    key = first_key + tl.arange(0, BLOCK_N)
    if window is not None:
        start = tl.maximum(start, position - window + 1)
    first, last = tl.maximum(first_key, start), tl.minimum(first_key + BLOCK_N, length) - 1
    lows, highs = tl.zeros_like(key), tl.zeros_like(key) + q_len
    any_start, any_stop = tl.zeros_like(q_len), q_len
    unmasked_start, unmasked_stop = any_start, any_stop
    if CAUSAL:
        lows, any_start, unmasked_start = key - position, tl.maximum(first - position, 0), last - position
        if window is not None:
            highs = tl.minimum(lows + window, q_len)
            any_stop, unmasked_stop = tl.minimum(unmasked_start + window, q_len), first - position + window
    any_stop = tl.where(first <= last, any_stop, any_start)
    return (key >= first) & (key <= last), (lows, highs), (any_start, any_stop), (unmasked_start, unmasked_stop)


@edit_ptx(drop_operand_copies, bf16x6=constant_descriptors)
@triton.jit(do_not_specialize=[*stride_names(*"qkv", "dout"), "batch", "tokens", "capacity", "window", "splits"])
def attention_dkdv(
    dk_partials: tl.tensor,
    dv_partials: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    splits: tl.tensor,
    q_desc: tl.tensor_descriptor,
    dout_desc: tl.tensor_descriptor,
    schedule: tl.tensor,
    redo: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    q_batch_stride: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    dout_batch_stride: tl.tensor,
    dout_stride: tl.tensor,
    dout_head_stride: tl.tensor,
    row_stats: tl.tensor,
    kv_start: tl.tensor,
    kv_len: tl.tensor,
    q_start: tl.tensor,
    flag: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QK_DIM: tl.constexpr,  # DIM without its padding
    OUT_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SLICES: tl.constexpr,  # if there are several, BLOCK_V is BLOCK_D
    HAS_MAINLOOP: tl.constexpr,
    SWIZZLE: tl.constexpr,
    REG_TILES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program owns BLOCK_N keys. Scores are transposed, so that each second matmul's left operand is in registers.

    Where both accumulators would not fit in registers, `dk` or `dv` is None, and a second launch does the other.
    """
    CAN_FAULT: tl.constexpr = flag is not None or schedule is not None
    DTYPE: tl.constexpr = q.dtype.element_ty
    q = operand(q, q_batch_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_batch_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_batch_stride, v_stride, v_head_stride, ALIGN)
    dout = operand(dout, dout_batch_stride, dout_stride, dout_head_stride, ALIGN)
    waves = _count_waves(schedule, redo, batch * tl.cdiv(capacity, BLOCK_N), KV_HEADS * splits * SLICES)
    for wave in tl.range(waves, num_stages=1, disable_licm=True):
        program = tl.program_id(0) + wave * tl.num_programs(0)
        first_channel, split = program % SLICES * BLOCK_D, program // SLICES % splits
        kv_head = program // SLICES // splits % KV_HEADS
        place = locate(
            program // (SLICES * KV_HEADS * splits), schedule, (batch, tokens, capacity),
            tl.cdiv(capacity, BLOCK_N), SWIZZLE,
        )  # fmt: skip
        batch_idx, rank, q_first, q_len, kv_first, _kv_capacity, _status = place
        start, length, position, status = valid_keys(place, kv_start, kv_len, q_start, flag)
        key = rank * BLOCK_N + tl.arange(0, BLOCK_N)
        if q_start is not None:
            # No query sees the keys after the last one's own.
            length = tl.minimum(length, position + q_len)
        is_seen, bounds, span, unmasked = _visible_queries(
            rank * BLOCK_N, q_len, position, start, length, window, CAUSAL, BLOCK_N
        )
        k_rows = addresses(k, batch_idx, kv_first + key, kv_head), is_seen
        v_rows = addresses(v, batch_idx, kv_first + key, kv_head), is_seen
        keys = load_rows(k_rows, first_channel, DIM, BLOCK_D)
        values = load_rows(v_rows, first_channel, V_DIM, BLOCK_V)
        keys, values = in_registers(keys, REG_TILES > 0), in_registers(values, REG_TILES > 1)
        first_row = batch_idx.to(tl.int64) * (KV_HEADS * GROUP) * tokens + q_first

        dk_acc, dv_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32), tl.zeros((BLOCK_N, BLOCK_V), tl.float32)
        # A step takes BLOCK_M queries of one head.
        steps, done = tl.cdiv(span[1] - span[0], BLOCK_M) * GROUP, tl.zeros_like(split)
        if HAS_MAINLOOP:
            done = tl.where(q_len - span[0] >= BLOCK_M, steps, 0)
            for step in tl.range(split, done, splits, num_stages=STAGES):
                # A tile that would pass the last query moves back, and masks those that are done already.
                first_new, head = span[0] + step // GROUP * BLOCK_M, kv_head * GROUP + step % GROUP
                first = tl.minimum(first_new, q_len - BLOCK_M)
                row = first_row + head.to(tl.int64) * tokens + first
                queries = load_tile(q, q_desc, (batch_idx, q_first + first, head), BLOCK_M, DIM, BLOCK_D)
                douts = load_tile(dout, dout_desc, (batch_idx, q_first + first, head), BLOCK_M, V_DIM, BLOCK_V)
                scores, factor = apply_softcap(dot(keys, queries.T, None, PRECISION), scale, softcap)
                # One load for both: as two, each thread would copy every number that it needs.
                stats = tl.load(row_stats + 2 * row + tl.arange(0, 2 * BLOCK_M))
                tile_lses, tile_deltas = tl.split(stats.reshape(BLOCK_M, 2))
                probs = tl.exp2(scores * factor - tile_lses[None, :])
                if (first < tl.maximum(unmasked[0], first_new)) | (first + BLOCK_M > unmasked[1]):
                    keep = in_bounds(first + tl.arange(0, BLOCK_M), (tl.maximum(bounds[0], first_new), bounds[1]))
                    probs = tl.where(keep, probs, 0.0)
                if dk is not None:
                    dprobs = dot(values, douts.T, None, PRECISION)
                if dv is not None:
                    dv_acc = dot(rounded(probs, DTYPE), douts, dv_acc, PRECISION)
                if dk is not None:
                    dscores = softmax_backward(probs, dprobs, tile_deltas[None, :], scores, softcap)
                    dk_acc = dot(rounded(dscores, DTYPE), queries, dk_acc, PRECISION)
            if CAUSAL:
                both = dk_acc + (dv_acc if BLOCK_V == BLOCK_D else tl.sum(dv_acc, axis=1, keep_dims=True))
                saw_nan = has_nan(tl.where(is_seen[:, None], both, 0.0))
                dk_acc, dv_acc = tl.where(saw_nan, 0.0, dk_acc), tl.where(saw_nan, 0.0, dv_acc)
                done = tl.where(saw_nan, 0, done)

        PARTS: tl.constexpr = max(BLOCK_M // 32, 1)
        for part in tl.range(tl.cdiv(steps - done - split, splits) * PARTS, num_stages=1, disable_licm=True):
            rest = split + part // PARTS * splits
            first_query = span[0] + rest // GROUP * BLOCK_M + part % PARTS * (BLOCK_M // PARTS)
            query = first_query + tl.arange(0, BLOCK_M // PARTS)
            head = kv_head * GROUP + rest % GROUP
            by_head, present = first_row + head.to(tl.int64) * tokens + query, query < span[1]
            q_rows = addresses(q, batch_idx, q_first + query, head), present
            dout_rows = addresses(dout, batch_idx, q_first + query, head), present
            queries = load_rows(q_rows, first_channel, DIM, BLOCK_D)
            douts = load_rows(dout_rows, first_channel, V_DIM, BLOCK_V)
            lses = tl.load(row_stats + 2 * by_head, mask=present, other=0.0)[None, :]
            deltas = tl.load(row_stats + 2 * by_head + 1, mask=present, other=0.0)[None, :]
            scores = dot_sliced((keys, queries), (k_rows, q_rows), first_channel, DIM, SLICES, PRECISION)
            scores, factor = apply_softcap(scores, scale, softcap)
            probs, kept = tl.exp2(scores * factor - lses), in_bounds(query, bounds)
            if dk is not None:
                dprobs = dot_sliced((values, douts), (v_rows, dout_rows), first_channel, V_DIM, SLICES, PRECISION)
                dscores = tl.where(kept, softmax_backward(probs, dprobs, deltas, scores, softcap), 0.0)
                dk_acc = dot(rounded(dscores, DTYPE), finite_part(queries), dk_acc, PRECISION)
            if dv is not None:
                # A dout that is not finite is taken out, and reaches the keys that it should through its delta.
                probs = tl.where(kept, probs + 0.0 * deltas, 0.0)
                dv_acc = dot(rounded(probs, DTYPE), finite_part(douts), dv_acc, PRECISION)

        first_token = (split.to(tl.int64) * batch + batch_idx) * capacity + kv_first + rank * BLOCK_N
        target = first_token * KV_HEADS + kv_head, first_channel, key < (capacity if schedule is None else length)
        if dk is not None:
            dk_tile = nan_if_bad(tl.where(is_seen[:, None], dk_acc * scale, 0.0), status, CAN_FAULT)
            _store_keys(dk, dk_partials, splits, target, dk_tile, KV_HEADS, QK_DIM)
        if dv is not None:
            dv_tile = nan_if_bad(tl.where(is_seen[:, None], dv_acc, 0.0), status, CAN_FAULT)
            _store_keys(dv, dv_partials, splits, target, dv_tile, KV_HEADS, OUT_DIM)


def backward(
    dout: torch.Tensor,
    dlse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_start: torch.Tensor | None,
    kv_len: torch.Tensor | None,
    q_start: torch.Tensor | None,
    q_offsets: torch.Tensor | None,
    kv_offsets: torch.Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    max_q_len: int,
    max_kv_len: int,
) -> list[torch.Tensor]:
    """The gradients of q, k and v, and of the sinks if they are given. With offsets, the tensors have no batch axis."""
    shapes, packing = (q.shape, k.shape, v.shape), None
    if q_offsets is not None:
        packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
        q, k, v, dout = q[None], k[None], v[None], dout[None]
    (batch, tokens, heads, dim), (capacity, kv_heads) = q.shape, k.shape[1:3]
    group, target = heads // kv_heads, target_of(q.device)
    v_dim, whole_widths = v.shape[3], tile_widths(k, v)
    problem = max(whole_widths), q.element_size(), target
    (q, k, v, dout), strides, dims, alignment = operands(q, k, v, dout, are_reread=True)

    row_stats = new_output(q, (batch, heads, tokens, 2), torch.float32)
    ranges = [None if x is None else x.contiguous() for x in (kv_start, kv_len, q_start)]
    flag = None if all(x is None for x in ranges) else fault_flag(q)
    tensors, common = (q, k, v, dout), (row_stats, *ranges, flag, batch, tokens, capacity, window, scale, softcap)
    results = out.contiguous(), lse.contiguous(), None if dlse is None else dlse.contiguous()

    # A float32 dot adds its terms one by one. Beside narrow keys, a sum over wide values is most of their error.
    longest_sum = 128 if q.element_size() == 4 and whole_widths[0] <= 256 < whole_widths[1] else contract.MAX_DIM

    def slices(config: BackwardConfig) -> int:
        return ceil_div(max(dim, v_dim), min(config.block_d, longest_sum))

    def widths(config: BackwardConfig) -> tuple[int, int]:
        return whole_widths if slices(config) == 1 else (min(config.block_d, longest_sum),) * 2

    def constants(config: BackwardConfig) -> dict[str, Any]:
        return {
            "KV_HEADS": kv_heads, "GROUP": group, "DIM": dims[0], "V_DIM": dims[1], "QK_DIM": dim, "OUT_DIM": v_dim,
            "ALIGN": alignment, "CAUSAL": causal, "PRECISION": precision(q.dtype, problem[0], target),
            "BLOCK_D": widths(config)[0], "BLOCK_V": widths(config)[1], "SLICES": slices(config),
            "HAS_MAINLOOP": config.has_mainloop, "SWIZZLE": max(config.swizzle_heads // kv_heads, 1),
            "REG_TILES": config.reg_tiles, **compiler_options(config, softcap),
        }  # fmt: skip

    dq, dk, dv = (new_output(q, shape) for shape in shapes)
    shortest = min(tokens, capacity, window or capacity)
    hopper = hopper_backward_config(batch * kv_heads, capacity, shortest, whole_widths, q.element_size(), target)
    use_hopper, redo = hopper.enabled and hopper.is_worthwhile and packing is None and can_use_tma(*tensors), None
    if use_hopper:
        from tilewright.ops.attention.triton import hopper_backward

        if hopper.block_d <= 128:
            redo = hopper_backward.launch_single_pass(hopper, (dq, dk, dv), tensors, results, common, causal)

    def split_count(programs: int, group: int, length: int, config: BackwardConfig) -> int:
        return backward_splits(programs, group, length, config, target).splits if redo is None else 1

    def grid(programs: int) -> int:
        """Programs that are likely to find no work are few, and take it in waves."""
        return programs if redo is None else min(programs, 2 * target.num_sms)

    config = dq_config(*problem)
    longest_q, longest_kv = contract.longest(q, k, None, packing)
    table, blocks, _ = make_schedule(q, k, packing, config.block_outer)
    programs = blocks * kv_heads * slices(config)
    splits = split_count(programs, 1, contract.reach(longest_q, longest_kv, window), config)
    dq_partials = _new_partials(dq, splits, row_stats)
    launch(
        attention_dq, grid(programs * splits), dq_partials, dq, splits, *results,
        *tma_descriptors(config.use_tma, config.block_inner, widths(config), k, v), table, redo,
        *tensors, *strides, *common, BLOCK_M=config.block_outer, BLOCK_N=config.block_inner, **constants(config),
    )  # fmt: skip
    _reduce_partials(dq, splits, dq_partials)
    if heads == 0:
        return [dq, dk.zero_(), dv.zero_(), *([] if sinks is None else [sinks.new_zeros(0)])]

    if use_hopper and redo is None:
        redo = hopper_backward.launch_dkdv(hopper, (dq, dk, dv), tensors, common, causal)
    config = dkdv_config(*problem, softcap is not None)
    programs = batch * kv_heads * ceil_div(capacity, config.block_outer)
    splits = split_count(programs, group, longest_q, config)
    dk_partials, dv_partials = (_new_partials(gradient, splits, row_stats) for gradient in (dk, dv))
    passes = [(config, dk, None), (dv_config(*problem), None, dv)] if config.separate_dv else [(config, dk, dv)]
    for config, *wanted in passes:
        table, blocks, _ = make_schedule(q, k, packing, config.block_outer, by_keys=True)
        launch(
            attention_dkdv, grid(blocks * kv_heads * splits * slices(config)),
            dk_partials, dv_partials, *wanted, splits,
            *tma_descriptors(config.use_tma, config.block_inner, widths(config), q, dout), table, redo,
            *tensors, *strides, *common,
            BLOCK_M=config.block_inner, BLOCK_N=config.block_outer, STAGES=config.num_stages, **constants(config),
        )  # fmt: skip
    _reduce_partials(dk, splits, dk_partials)
    _reduce_partials(dv, splits, dv_partials)
    return [dq, dk, dv] if sinks is None else [dq, dk, dv, _sink_gradients(sinks, *row_stats.unbind(-1))]


def _sink_gradients(sinks: torch.Tensor, row_lses: torch.Tensor, row_deltas: torch.Tensor) -> torch.Tensor:
    """A sink is a key whose value is 0, so its score's gradient is -p delta."""
    probs = torch.exp2(sinks.float()[:, None] * LOG2_E.value - row_lses)
    return torch.where(row_lses == -torch.inf, 0.0, -probs * row_deltas).sum((0, 2)).to(sinks.dtype)
