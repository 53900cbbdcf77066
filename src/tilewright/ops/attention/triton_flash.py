"""out = softmax(scale * q·k) v, by the online softmax, with scores in base 2.

The query heads that share a KV head are packed into the rows of one tile, so decoding reads each key once. A program
owns one block of those rows, and one split of the keys that they can see; lengths are read on the device, so the
splits stay even however little of a cache is filled. For prefill, one pipelined loop takes the whole tiles, on Hopper
through the tensor memory accelerator, and masks only those on an edge. Channels are adjacent.
"""

import triton
import triton.language as tl

from tilewright.ops.attention import contract
from tilewright.ops.attention.triton_operands import stride_names
from tilewright.ops.attention.triton_schedule import count_turns, locate, valid_keys
from tilewright.ops.attention.triton_tiles import (
    LOG2_E,
    addresses,
    capped,
    has_nan,
    held,
    load_whole,
    operand,
    query_rows,
    release_and_wait,
    seen_keys,
    whole_tiles,
    within,
)
from tilewright.runtime.triton.numerics import dot, rounded, store_float

_LN_2 = tl.constexpr(0.6931471805599453)
# The running maximum starts finite, so that a masked score minus it is -inf and never NaN.
_LOWEST = tl.constexpr(-3.0e38)
_FAULT = tl.constexpr(contract.OUT_OF_RANGE.code)


@triton.jit
def _accumulate(
    state: tl.tuple, powers: tl.tensor, new_top: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    acc, top, total = state
    shrink = tl.exp2(top - new_top)
    acc = dot(rounded(powers, values.dtype), values, acc * shrink[:, None], PRECISION)
    return acc, new_top, total * shrink + tl.sum(powers, axis=1)


@triton.jit
def _inner_tiles(
    state: tl.tuple,
    queries: tl.tensor,
    sources: tl.tuple,
    place: tl.tuple,
    ranges: tl.tuple,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    k, v, k_tiles, v_tiles = sources
    item, kv_first, kv_head = place
    bounds, span, shared = ranges
    CHANNELS: tl.constexpr = queries.shape[1]
    acc, top, total = state
    for first in range(span[0], span[1], KEYS):
        keys = load_whole(k, k_tiles, (item, kv_first + first, kv_head), KEYS, DIM, CHANNELS)
        scores, factor = capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
        if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
            if (first < shared[0]) | (first + KEYS > shared[1]):
                scores = tl.where(within(first + tl.arange(0, KEYS), bounds), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1) * factor)
        powers = tl.exp2(scores * factor - new_top[:, None])
        values = load_whole(v, v_tiles, (item, kv_first + first, kv_head), KEYS, DIM, CHANNELS)
        acc, top, total = _accumulate((acc, top, total), powers, new_top, values, PRECISION)
    return acc, top, total


@triton.jit
def _spread(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each value, TIMES in a row."""
    return tl.broadcast_to(values[:, None], (values.shape[0], TIMES)).reshape(values.shape[0] * TIMES)


@triton.jit
def _masked_tiles(
    state: tl.tuple,
    queries: tl.tensor,
    source: tl.tuple,
    paging: tl.tuple,
    bounds: tl.tuple,
    span: tl.tuple,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Tiles from `start` to `stop`, which read no key before `lowest`. Each row keeps those within its `bounds`."""
    k, v, k_stride, v_stride = source
    table, table_row, pool, k_page_stride, v_page_stride, flag = paging
    start, stop, lowest = span
    channels = tl.arange(0, queries.shape[1])[None, :]
    acc, top, total = state
    # A run of keys lies in one page, so its page is looked up, checked and turned into an address once.
    RUN: tl.constexpr = KEYS if table is None else min(PAGE & -PAGE, KEYS)
    lanes = tl.arange(0, KEYS)
    k += (lanes % RUN).to(tl.int64)[:, None] * k_stride + channels
    v += (lanes % RUN).to(tl.int64)[:, None] * v_stride + channels
    bad_pages = tl.zeros((KEYS // RUN,), tl.int1)
    for first in tl.range(start, stop, KEYS, num_stages=STAGES):
        indices = first + lanes
        present = indices < stop
        if table is None:
            k_rows, v_rows = tl.cast(first, tl.int64) * k_stride, tl.cast(first, tl.int64) * v_stride
        else:
            runs = first // RUN + tl.arange(0, KEYS // RUN)
            pages = tl.load(table + table_row + runs // (PAGE // RUN), mask=runs * RUN < stop, other=-1)
            bad_pages |= (pages < -1) | (pages >= pool)
            pages = _spread(tl.where(pages < pool, pages, -1), RUN)
            present &= (indices >= lowest) & (pages >= 0)
            pages = pages.to(tl.int64)[:, None]
            k_rows, v_rows = pages * k_page_stride, pages * v_page_stride
            if PAGE > RUN:
                slots = _spread(runs % (PAGE // RUN) * RUN, RUN).to(tl.int64)[:, None]
                k_rows, v_rows = k_rows + slots * k_stride, v_rows + slots * v_stride
        mask = present[:, None] & (channels < DIM)
        keys, values = tl.load(k + k_rows, mask=mask, other=0.0), tl.load(v + v_rows, mask=mask, other=0.0)
        scores, factor = capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
        keep = present[None, :] & within(indices, bounds)
        scores = tl.where(keep, scores * factor, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        if CAREFUL:
            finite = tl.abs(values.to(tl.float32)) < float("inf")
            spoils = tl.min(finite.to(tl.int32), axis=1) == 0
            acc += tl.where(tl.max((keep & spoils[None, :]).to(tl.int32), axis=1) > 0, float("nan"), 0.0)[:, None]
            values = tl.where(finite, values, tl.zeros_like(values))
        acc, top, total = _accumulate((acc, top, total), tl.exp2(scores - new_top[:, None]), new_top, values, PRECISION)
    if table is not None:
        tl.store(flag, _FAULT, mask=tl.max(bad_pages.to(tl.int32)) > 0)
    return acc, top, total


@triton.jit(
    do_not_specialize=[*stride_names(*"qkv"), "batch", "tokens", "capacity", "pool", "table_stride", "window", "splits"]
)
def flash_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    sinks: tl.tensor,
    kv_start: tl.tensor,
    kv_len: tl.tensor,
    table: tl.tensor,
    schedule: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    flag: tl.tensor,
    q_item_stride: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_item_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_item_stride: tl.tensor,
    v_stride: tl.tensor,
    v_head_stride: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    pool: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    OUT_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    NEGATED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HAS_INNER: tl.constexpr,
    MASKED_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    HELD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    q = operand(q, q_item_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_item_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_item_stride, v_stride, v_head_stride, ALIGN)
    # With no schedule to read, the arithmetic that places a program is done before the wait.
    if schedule is not None:
        release_and_wait(CHAINED)
    for turn in tl.range(count_turns(schedule, KV_HEADS * splits), num_stages=1, disable_licm=True):
        # Heads vary fastest, as in memory.
        program = tl.program_id(0) + turn * tl.num_programs(0)
        kv_head, split = program % KV_HEADS, program // KV_HEADS % splits
        item, rank, q_first, q_len, kv_first, key_count, is_sequence = locate(
            program // KV_HEADS // splits, schedule, (batch, tokens, capacity),
            tl.cdiv(tokens * GROUP, ROWS), COHORT=1,
        )  # fmt: skip
        query, head, in_rows, ends = query_rows(rank, q_len, kv_head, GROUP, ROWS)
        channels = tl.arange(0, CHANNELS)[None, :]
        q_rows = addresses(q, item, q_first + query, head)
        if schedule is None:
            release_and_wait(CHAINED)
        # Asked for before the lengths, so that both arrive together.
        queries = tl.load(q_rows[:, None] + channels, mask=channels < DIM, other=0.0)
        start, length = valid_keys(item, key_count, kv_start, kv_len, flag)
        if NEGATED:
            queries = rounded(-queries.to(tl.float32), queries.dtype)
        queries = held(queries, HELD)

        bounds, span, shared = seen_keys(query, ends, q_len, start, length, window, CAUSAL)
        start = span[0]
        if table is not None:
            start -= tl.where(start < span[1], start % min(PAGE & -PAGE, KEYS), 0)
        share = tl.cdiv(tl.cdiv(tl.maximum(span[1] - start, 0), KEYS), splits) * KEYS
        start += split * share
        stop = tl.minimum(span[1], start + share)

        top = tl.full((ROWS,), _LOWEST, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
            sink = tl.where((split == 0) & (is_sequence != 0), sink, -float("inf"))
            top = tl.maximum(top, sink)
            total = tl.exp2(sink - top)
        fresh = tl.zeros((ROWS, CHANNELS), tl.float32), top, total
        # With pages, the item picks a row of the table, and a page takes the item's place in k and v.
        owner = item if table is None else tl.zeros_like(item)
        source = addresses(k, owner, kv_first, kv_head), addresses(v, owner, kv_first, kv_head), k[2], v[2]
        paging = table, item.to(tl.int64) * table_stride, pool, k[1], v[1], flag

        state, done = fresh, start
        if HAS_INNER:
            done += whole_tiles(start, stop, length, KEYS) * KEYS
            state = _inner_tiles(
                state, queries, (k, v, k_tiles, v_tiles), (item, kv_first, kv_head),
                (bounds, (start, done), shared), scale, softcap, DIM, KEYS, PRECISION, CAUSAL,
            )  # fmt: skip
        acc, top, total = _masked_tiles(
            state, queries, source, paging, bounds, (done, stop, span[0]),
            scale, softcap, DIM, KEYS, PAGE, PRECISION, MASKED_STAGES, False,
        )  # fmt: skip
        # A NaN value that one row keeps reaches the rows that mask it, as 0 × NaN. That is rare, so only then
        # is the block done again, with such values taken out.
        if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
            if q_len > 1:  # noqa: SIM102 - `and` would search a lone query's block too
                if has_nan(acc):
                    acc, top, total = _masked_tiles(
                        fresh, queries, source, paging, bounds, (start, stop, span[0]),
                        scale, softcap, DIM, 16, PAGE, PRECISION, 1, True,
                    )  # fmt: skip

        at = ((split.to(tl.int64) * batch + item) * tokens + q_first + query) * (KV_HEADS * GROUP) + head
        divisor = tl.where(total == 0, 1.0, total)
        results, is_owned = acc * (1 / divisor)[:, None], in_rows[:, None] & (channels < OUT_DIM)
        if splits == 1:
            store_float(out + at[:, None] * OUT_DIM + channels, results, is_owned)
        else:
            tl.store(parts + at[:, None] * OUT_DIM + channels, results, mask=is_owned)
        tl.store(lse + at, tl.where(total == 0, -float("inf"), (top + tl.log2(divisor)) * _LN_2), mask=in_rows)
