"""dq = scale * Σ ds k over the keys, where ds = p (dout·v - delta), p = e^(s - lse) and delta = dout·out - dlse.

A program owns a block of rows, as in the forward pass, and recomputes their weights, so no sum is shared and results
repeat. It also leaves each row's base-2 lse and delta, head by head, for the keys' kernel. One pipelined loop takes the
whole tiles, and masks only those on an edge. A careful loop takes the rest, or everything if a NaN turned up, since
that may have come through a mask as 0 × NaN. A head too wide for shared memory is owned in slices of channels.
Where there are few blocks, several programs take a share each of a block's keys.
"""

import triton
import triton.language as tl

from tilewright.ops.attention.triton.operands import stride_names
from tilewright.ops.attention.triton.schedule import count_turns, locate, valid_keys
from tilewright.ops.attention.triton.shares import store_share
from tilewright.ops.attention.triton.tiles import (
    LOG2_E,
    addresses,
    capped,
    finite_part,
    has_nan,
    held,
    load_rows,
    load_whole,
    operand,
    products,
    query_rows,
    score_gradients,
    seen_keys,
    split_of,
    whole_tiles,
    within,
)
from tilewright.runtime.triton.numerics import dot, rounded


@triton.jit(do_not_specialize=[*stride_names(*"qkv", "dout"), "batch", "tokens", "capacity", "window", "shares"])
def query_gradients(
    dq_sums: tl.tensor,
    dq: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    dlse: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    schedule: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dout: tl.tensor,
    q_item_stride: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_item_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_item_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    dout_item_stride: tl.tensor,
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
    OUT_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HAS_INNER: tl.constexpr,
    COHORT: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    q = operand(q, q_item_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_item_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_item_stride, v_stride, v_head_stride, ALIGN)
    dout = operand(dout, dout_item_stride, dout_stride, dout_head_stride, ALIGN)
    turns = 1 if schedule is None else count_turns(tl.load(schedule) * KV_HEADS * shares * SLICES)
    for turn in tl.range(turns, num_stages=1, disable_licm=True):
        program = tl.program_id(0) + turn * tl.num_programs(0)
        first_channel, kv_head = program % SLICES * CHANNELS, program // SLICES % KV_HEADS
        share = program // (SLICES * KV_HEADS) % shares
        item, rank, q_first, q_len, kv_first, key_count, _is_sequence = locate(
            program // (SLICES * KV_HEADS) // shares, schedule, (batch, tokens, capacity),
            tl.cdiv(tokens * GROUP, ROWS), COHORT,
        )  # fmt: skip
        start, length, position = valid_keys(item, q_len, key_count, kv_start, kv_len, q_start, flag)
        query, head, in_rows, ends = query_rows(rank, q_len, kv_head, tl.arange(0, ROWS), GROUP, ROWS)
        bounds, span, shared = seen_keys(query, ends, position, start, length, window, CAUSAL, q_start is not None)
        span = split_of(span, share, shares, KEYS)
        token, has_keys = q_first + query, bounds[0] < bounds[1]
        at = (item.to(tl.int64) * tokens + token) * (KV_HEADS * GROUP) + head
        q_rows, dout_rows = (addresses(q, item, token, head), has_keys), (addresses(dout, item, token, head), has_keys)
        queries = load_rows(q_rows, first_channel, DIM, CHANNELS)
        douts = load_rows(dout_rows, first_channel, DIM, CHANNELS)

        lses = tl.load(lse + at) * LOG2_E
        deltas = tl.zeros_like(lses) if dlse is None else -tl.load(dlse + at)
        for part in tl.static_range(SLICES):
            incoming = douts if SLICES == 1 else load_rows(dout_rows, part * CHANNELS, DIM, CHANNELS)
            outs = load_rows((out + at * OUT_DIM, has_keys), part * CHANNELS, OUT_DIM, CHANNELS)
            deltas += tl.sum(outs.to(tl.float32) * incoming.to(tl.float32), axis=1)
        deltas = tl.where(lses == -float("inf"), 0.0, deltas)
        by_head = (item.to(tl.int64) * (KV_HEADS * GROUP) + head) * tokens + token
        if first_channel + share == 0:
            tl.store(row_stats + 2 * by_head, lses, mask=in_rows)
            tl.store(row_stats + 2 * by_head + 1, deltas, mask=in_rows)

        queries, douts = held(queries, HELD > 0), held(douts, HELD > 1)
        acc = tl.zeros((ROWS, CHANNELS), tl.float32)
        done = span[0]
        if HAS_INNER:
            done += whole_tiles(span[0], span[1], length, KEYS) * KEYS
            for first in range(span[0], done, KEYS):
                keys = load_whole(k, k_tiles, (item, kv_first + first, kv_head), KEYS, DIM, CHANNELS)
                values = load_whole(v, v_tiles, (item, kv_first + first, kv_head), KEYS, DIM, CHANNELS)
                scores, factor = capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
                weights = tl.exp2(scores * factor - lses[:, None])
                if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
                    if (first < shared[0]) | (first + KEYS > shared[1]):
                        weights = tl.where(within(first + tl.arange(0, KEYS), bounds), weights, 0.0)
                dweights = dot(douts, values.T, None, PRECISION)
                dscores = score_gradients(weights, dweights, deltas[:, None], scores, softcap)
                acc = dot(rounded(dscores, keys.dtype), keys, acc, PRECISION)
            if CAUSAL:
                is_spoilt = has_nan(acc)
                acc, done = tl.where(is_spoilt, 0.0, acc), tl.where(is_spoilt, span[0], done)

        STEP: tl.constexpr = min(KEYS, 32)
        for rest in tl.range(done, span[1], STEP, num_stages=1, disable_licm=True):
            indices = rest + tl.arange(0, STEP)
            k_rows = addresses(k, item, kv_first + indices, kv_head), indices < span[1]
            v_rows = addresses(v, item, kv_first + indices, kv_head), indices < span[1]
            keys, values = (
                load_rows(k_rows, first_channel, DIM, CHANNELS),
                load_rows(v_rows, first_channel, DIM, CHANNELS),
            )
            scores = products((queries, keys), (q_rows, k_rows), first_channel, DIM, PRECISION)
            scores, factor = capped(scores, scale, softcap)
            dweights = products((douts, values), (dout_rows, v_rows), first_channel, DIM, PRECISION)
            weights = tl.exp2(scores * factor - lses[:, None])
            dscores = score_gradients(weights, dweights, deltas[:, None], scores, softcap)
            dscores = tl.where(within(indices, bounds), dscores, 0.0)
            acc = dot(rounded(dscores, keys.dtype), finite_part(keys), acc, PRECISION)

        channels = first_channel + tl.arange(0, CHANNELS)[None, :]
        at += share.to(tl.int64) * batch * tokens * (KV_HEADS * GROUP)
        is_owned = in_rows[:, None] & (channels < OUT_DIM)
        store_share(dq, dq_sums, shares, at[:, None] * OUT_DIM + channels, acc * scale, is_owned)
