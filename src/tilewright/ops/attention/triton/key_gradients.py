"""dv = Σ p dout and dk = scale * Σ ds q, over the queries and the heads that see a key.

A program owns a block of keys, so no sum is shared and results repeat. Its scores are transposed, keys by queries,
which keeps the left operand of each second product in registers. It reads the rows' deltas and lse that the queries'
kernel left, and has the same two loops and slices. Where both sums would not fit in registers, `dk` or `dv` is None,
and a second launch does the other. Where there are few blocks, several programs take turns at the steps of each.
"""

import triton
import triton.language as tl

from tilewright.ops.attention.triton.operands import stride_names
from tilewright.ops.attention.triton.schedule import count_turns, locate, valid_keys
from tilewright.ops.attention.triton.shares import store_share
from tilewright.ops.attention.triton.tiles import (
    addresses,
    capped,
    finite_part,
    has_nan,
    held,
    load_rows,
    load_whole,
    operand,
    products,
    score_gradients,
    within,
)
from tilewright.runtime.triton.numerics import dot, rounded


@triton.jit
def _seeing_queries(
    first_key: tl.tensor,
    q_len: tl.tensor,
    position: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    CAUSAL: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Which keys some query sees, and three ranges of queries: those of each key, of some key, and of every key."""
    key = first_key + tl.arange(0, KEYS)
    if window is not None:
        start = tl.maximum(start, position - window + 1)
    first, last = tl.maximum(first_key, start), tl.minimum(first_key + KEYS, length) - 1
    lows, highs = tl.zeros_like(key), tl.zeros_like(key) + q_len
    some_start, some_stop = tl.zeros_like(q_len), q_len
    shared_start, shared_stop = some_start, some_stop
    if CAUSAL:
        lows, some_start, shared_start = key - position, tl.maximum(first - position, 0), last - position
        if window is not None:
            highs = tl.minimum(lows + window, q_len)
            some_stop, shared_stop = tl.minimum(shared_start + window, q_len), first - position + window
    some_stop = tl.where(first <= last, some_stop, some_start)
    return (key >= first) & (key <= last), (lows, highs), (some_start, some_stop), (shared_start, shared_stop)


@triton.jit(do_not_specialize=[*stride_names(*"qkv", "dout"), "batch", "tokens", "capacity", "window", "shares"])
def key_gradients(
    dk_sums: tl.tensor,
    dv_sums: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    shares: tl.tensor,
    q_tiles: tl.tensor_descriptor,
    dout_tiles: tl.tensor_descriptor,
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
    STAGES: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (DIM + CHANNELS - 1) // CHANNELS
    DTYPE: tl.constexpr = q.dtype.element_ty
    q = operand(q, q_item_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_item_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_item_stride, v_stride, v_head_stride, ALIGN)
    dout = operand(dout, dout_item_stride, dout_stride, dout_head_stride, ALIGN)
    turns = 1 if schedule is None else count_turns(tl.load(schedule) * KV_HEADS * shares * SLICES)
    for turn in tl.range(turns, num_stages=1, disable_licm=True):
        program = tl.program_id(0) + turn * tl.num_programs(0)
        first_channel, share = program % SLICES * CHANNELS, program // SLICES % shares
        kv_head = program // SLICES // shares % KV_HEADS
        item, rank, q_first, q_len, kv_first, key_count, _is_sequence = locate(
            program // (SLICES * KV_HEADS * shares), schedule, (batch, tokens, capacity),
            tl.cdiv(capacity, KEYS), COHORT,
        )  # fmt: skip
        start, length, position = valid_keys(item, q_len, key_count, kv_start, kv_len, q_start, flag)
        key = rank * KEYS + tl.arange(0, KEYS)
        if q_start is not None:
            # No query sees the keys after the last one's own.
            length = tl.minimum(length, position + q_len)
        is_seen, bounds, span, shared = _seeing_queries(
            rank * KEYS, q_len, position, start, length, window, CAUSAL, KEYS
        )
        k_rows = addresses(k, item, kv_first + key, kv_head), is_seen
        v_rows = addresses(v, item, kv_first + key, kv_head), is_seen
        keys, values = load_rows(k_rows, first_channel, DIM, CHANNELS), load_rows(v_rows, first_channel, DIM, CHANNELS)
        keys, values = held(keys, HELD > 0), held(values, HELD > 1)
        first_row = item.to(tl.int64) * (KV_HEADS * GROUP) * tokens + q_first

        dkeys, dvalues = tl.zeros((KEYS, CHANNELS), tl.float32), tl.zeros((KEYS, CHANNELS), tl.float32)
        # A step takes ROWS queries of one head.
        steps, done = tl.cdiv(span[1] - span[0], ROWS) * GROUP, tl.zeros_like(share)
        if HAS_INNER:
            done = tl.where(q_len - span[0] >= ROWS, steps, 0)
            for step in tl.range(share, done, shares, num_stages=STAGES):
                # A tile that would pass the last query moves back, and masks those that are done already.
                first_new, head = span[0] + step // GROUP * ROWS, kv_head * GROUP + step % GROUP
                first = tl.minimum(first_new, q_len - ROWS)
                row = first_row + head.to(tl.int64) * tokens + first
                queries = load_whole(q, q_tiles, (item, q_first + first, head), ROWS, DIM, CHANNELS)
                douts = load_whole(dout, dout_tiles, (item, q_first + first, head), ROWS, DIM, CHANNELS)
                scores, factor = capped(dot(keys, queries.T, None, PRECISION), scale, softcap)
                # One load for both: as two, each thread would copy every number that it needs.
                stats = tl.load(row_stats + 2 * row + tl.arange(0, 2 * ROWS))
                tile_lses, tile_deltas = tl.split(stats.reshape(ROWS, 2))
                weights = tl.exp2(scores * factor - tile_lses[None, :])
                if (first < tl.maximum(shared[0], first_new)) | (first + ROWS > shared[1]):
                    keep = within(first + tl.arange(0, ROWS), (tl.maximum(bounds[0], first_new), bounds[1]))
                    weights = tl.where(keep, weights, 0.0)
                if dk is not None:
                    dweights = dot(values, douts.T, None, PRECISION)
                if dv is not None:
                    dvalues = dot(rounded(weights, DTYPE), douts, dvalues, PRECISION)
                if dk is not None:
                    dscores = score_gradients(weights, dweights, tile_deltas[None, :], scores, softcap)
                    dkeys = dot(rounded(dscores, DTYPE), queries, dkeys, PRECISION)
            if CAUSAL:
                is_spoilt = has_nan(tl.where(is_seen[:, None], dkeys + dvalues, 0.0))
                dkeys, dvalues = tl.where(is_spoilt, 0.0, dkeys), tl.where(is_spoilt, 0.0, dvalues)
                done = tl.where(is_spoilt, 0, done)

        PARTS: tl.constexpr = max(ROWS // 32, 1)
        for part in tl.range(tl.cdiv(steps - done - share, shares) * PARTS, num_stages=1, disable_licm=True):
            rest = share + part // PARTS * shares
            query = span[0] + rest // GROUP * ROWS + part % PARTS * (ROWS // PARTS) + tl.arange(0, ROWS // PARTS)
            head = kv_head * GROUP + rest % GROUP
            by_head, present = first_row + head.to(tl.int64) * tokens + query, query < span[1]
            q_rows = addresses(q, item, q_first + query, head), present
            dout_rows = addresses(dout, item, q_first + query, head), present
            queries = load_rows(q_rows, first_channel, DIM, CHANNELS)
            douts = load_rows(dout_rows, first_channel, DIM, CHANNELS)
            lses = tl.load(row_stats + 2 * by_head, mask=present, other=0.0)[None, :]
            deltas = tl.load(row_stats + 2 * by_head + 1, mask=present, other=0.0)[None, :]
            scores = products((keys, queries), (k_rows, q_rows), first_channel, DIM, PRECISION)
            scores, factor = capped(scores, scale, softcap)
            weights, kept = tl.exp2(scores * factor - lses), within(query, bounds)
            if dk is not None:
                dweights = products((values, douts), (v_rows, dout_rows), first_channel, DIM, PRECISION)
                dscores = tl.where(kept, score_gradients(weights, dweights, deltas, scores, softcap), 0.0)
                dkeys = dot(rounded(dscores, DTYPE), finite_part(queries), dkeys, PRECISION)
            if dv is not None:
                # A dout that is not finite is taken out, and reaches the keys that it should through its delta.
                weights = tl.where(kept, weights + 0.0 * deltas, 0.0)
                dvalues = dot(rounded(weights, DTYPE), finite_part(douts), dvalues, PRECISION)

        channels = first_channel + tl.arange(0, CHANNELS)[None, :]
        # A scalar and offsets that are constants. As 64 bits for each element, they would spill.
        at = (((share.to(tl.int64) * batch + item) * capacity + kv_first + rank * KEYS) * KV_HEADS + kv_head) * OUT_DIM
        lanes = tl.arange(0, KEYS).to(tl.int64)[:, None] * (KV_HEADS * OUT_DIM) + channels
        is_owned = (key < (capacity if schedule is None else length))[:, None] & (channels < OUT_DIM)
        if dk is not None:
            store_share(dk + at, dk_sums + at, shares, lanes, tl.where(is_seen[:, None], dkeys * scale, 0.0), is_owned)
        if dv is not None:
            store_share(dv + at, dv_sums + at, shares, lanes, tl.where(is_seen[:, None], dvalues, 0.0), is_owned)
