"""out = softmax(scale * q·k) v, by the online softmax, with scores in base 2.

The query heads that share a KV head are packed into the rows of one tile, so decoding reads each key once. A program
owns one block of those rows, and one split of the keys that they can see; lengths are read on the device, so the
splits stay even however little of a cache is filled. For prefill, one pipelined loop takes the whole tiles, on Hopper
through the tensor memory accelerator, and masks only those on an edge. Channels are adjacent.
"""

import triton
import triton.language as tl

from tilewright.ops.attention.triton.offsets import Offsets
from tilewright.ops.attention.triton.operands import stride_names
from tilewright.ops.attention.triton.schedule import (
    FEW_SEGMENTS,
    OFFSET_NAMES,
    count_turns,
    locate,
    locate_packed,
    survey,
    valid_keys,
)
from tilewright.ops.attention.triton.softmax import inner_tiles, masked_tiles
from tilewright.ops.attention.triton.tiles import (
    LN_2,
    LOG2_E,
    LOWEST,
    addresses,
    has_nan,
    held,
    operand,
    query_rows,
    release_and_wait,
    seen_keys,
    split_of,
    whole_tiles,
)
from tilewright.runtime.triton.numerics import rounded, store_float

_SIZES = ["batch", "tokens", "capacity", "pool", "table_stride", "window", "splits"]


@triton.jit(do_not_specialize=[*stride_names(*"qkv"), *OFFSET_NAMES, *_SIZES])
def flash_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    table: tl.tensor,
    pool: tl.tensor,
    table_stride: tl.tensor,
    sinks: tl.tensor,
    kv_start: tl.tensor,
    kv_len: tl.tensor,
    q_start: tl.tensor,
    schedule: tl.tensor,
    q_offsets: tl.tensor,
    kv_offsets: tl.tensor,
    sequences: tl.tensor,
    max_q_len: tl.tensor,
    max_kv_len: tl.tensor,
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
    USE_PDL: tl.constexpr,
) -> None:
    q = operand(q, q_item_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_item_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_item_stride, v_stride, v_head_stride, ALIGN)
    # With no schedule to read, the arithmetic that places a program is done before the wait.
    turns = 1
    if schedule is not None:
        release_and_wait(USE_PDL)
        offsets = Offsets((q_offsets, tokens, max_q_len), (kv_offsets, capacity, max_kv_len), sequences)
        blocks, surveyed = survey(schedule, offsets, tl.arange(0, FEW_SEGMENTS), flag, (GROUP, 0, ROWS))
        turns = count_turns(blocks * KV_HEADS * splits)
    for turn in tl.range(turns, num_stages=1, disable_licm=True):
        # Heads vary fastest, as in memory.
        program = tl.program_id(0) + turn * tl.num_programs(0)
        kv_head, split, block = program % KV_HEADS, program // KV_HEADS % splits, program // KV_HEADS // splits
        if schedule is None:
            place = locate(block, None, (batch, tokens, capacity), tl.cdiv(tokens * GROUP, ROWS), COHORT=1)
        else:
            place = locate_packed(block, schedule, offsets, surveyed)
        item, rank, q_first, q_len, kv_first, key_count, is_sequence = place
        query, head, in_rows, ends = query_rows(rank, q_len, kv_head, tl.arange(0, ROWS), GROUP, ROWS)
        channels = tl.arange(0, CHANNELS)[None, :]
        q_rows = addresses(q, item, q_first + query, head)
        if schedule is None:
            release_and_wait(USE_PDL)
        # Asked for before the lengths, so that both arrive together.
        queries = tl.load(q_rows[:, None] + channels, mask=channels < DIM, other=0.0)
        start, length, position = valid_keys(item, q_len, key_count, kv_start, kv_len, q_start, flag)
        if NEGATED:
            queries = rounded(-queries.to(tl.float32), queries.dtype)
        queries = held(queries, HELD)

        bounds, span, shared = seen_keys(query, ends, position, start, length, window, CAUSAL, q_start is not None)
        start = span[0]
        if table is not None:
            start -= tl.where(start < span[1], start % min(PAGE & -PAGE, KEYS), 0)
        start, stop = split_of((start, span[1]), split, splits, KEYS)

        top = tl.full((ROWS,), LOWEST, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
            sink = tl.where((split == 0) & (is_sequence != 0), sink, -float("inf"))
            top = tl.maximum(top, sink)
            total = tl.exp2(sink - top)
        fresh = tl.zeros((ROWS, CHANNELS), tl.float32), top, total

        state, done = fresh, start
        if HAS_INNER:
            done += whole_tiles(start, stop, length, KEYS) * KEYS
            state = inner_tiles(
                state, queries, (k, v, k_tiles, v_tiles), (item, kv_first, kv_head),
                (bounds, (start, done), shared), scale, softcap, DIM, KEYS, PRECISION, CAUSAL,
            )  # fmt: skip
        # Only now: held through the loop above, these addresses take the registers that its descriptors need.
        # With pages, the item picks a row of the table, and a page takes the item's place in k and v.
        owner = item if table is None else tl.zeros_like(item)
        source = addresses(k, owner, kv_first, kv_head), addresses(v, owner, kv_first, kv_head), k[2], v[2]
        paging = table, item.to(tl.int64) * table_stride, pool, k[1], v[1], flag
        acc, top, total = masked_tiles(
            state, queries, source, paging, bounds, (done, stop, span[0]),
            scale, softcap, DIM, KEYS, PAGE, PRECISION, MASKED_STAGES, False,
        )  # fmt: skip
        # A NaN value that one row keeps reaches the rows that mask it, as 0 × NaN. That is rare, so only then
        # is the block done again, with such values taken out.
        if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
            if q_len > 1:  # noqa: SIM102 - `and` would search a lone query's block too
                if has_nan(acc):
                    acc, top, total = masked_tiles(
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
        tl.store(lse + at, tl.where(total == 0, -float("inf"), (top + tl.log2(divisor)) * LN_2), mask=in_rows)
