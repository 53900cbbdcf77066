"""out = softmax(scale * q·k) v, by the online softmax, with scores in base 2.

The query heads that share a KV head are packed into the rows of one tile, so decoding reads each key once. A program
owns one block of those rows, and one split of the keys that they can see; lengths are read on the device, so the
splits stay even however little of a cache is filled. Key tiles that every row sees whole take no mask, and on Hopper
come through the tensor memory accelerator. Channels are adjacent.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.ops.attention import contract, triton_merge
from tilewright.ops.attention.splitting import count_splits
from tilewright.ops.attention.triton_plan import plan
from tilewright.ops.operands import refuse_float64
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.chaining import chained, wait_for_inputs
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.runtime.triton.numerics import dot, dot_precision, rounded, store_float, tanh
from tilewright.spec import ceil_div, next_power_of_two

_LOG2_E = tl.constexpr(1.4426950408889634)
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
def _capped(scores: tl.tensor, scale: float, softcap: tl.tensor) -> tl.tuple:
    """Scores, and the positive factor that takes them to base 2."""
    factor = scale * _LOG2_E
    if softcap is not None:
        scores, factor = tanh(scores * (scale / softcap)), softcap * _LOG2_E
    return scores, factor


@triton.jit
def _inner_tiles(
    state: tl.tuple,
    queries: tl.tensor,
    source: tl.tuple,
    descriptors: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    k, v, k_stride, v_stride = source
    k_tiles, v_tiles, item, kv_head = descriptors
    CHANNELS: tl.constexpr = queries.shape[1]
    channels = tl.arange(0, CHANNELS)[None, :]
    lanes = tl.arange(0, KEYS).to(tl.int64)[:, None]
    acc, top, total = state
    for first in range(start, stop, KEYS):
        if k_tiles is not None:
            keys = k_tiles.load([item, first, kv_head, 0]).reshape(KEYS, CHANNELS)
        else:
            keys = tl.load(k + (first + lanes) * k_stride + channels, mask=channels < DIM, other=0.0)
        scores, factor = _capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
        new_top = tl.maximum(top, tl.max(scores, axis=1) * factor)
        powers = tl.exp2(scores * factor - new_top[:, None])
        if v_tiles is not None:
            values = v_tiles.load([item, first, kv_head, 0]).reshape(KEYS, CHANNELS)
        else:
            values = tl.load(v + (first + lanes) * v_stride + channels, mask=channels < DIM, other=0.0)
        acc, top, total = _accumulate((acc, top, total), powers, new_top, values, PRECISION)
    return acc, top, total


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
    """The keys from `start` to `stop`, less the gap that is done already. Row r keeps `lows[r] <= key < highs[r]`."""
    k, v, k_stride, v_stride = source
    table, pool, k_page_stride, v_page_stride, flag = paging
    lows, highs = bounds
    start, stop, gap_start, gap_size = span
    channels = tl.arange(0, queries.shape[1])[None, :]
    acc, top, total = state
    bad_pages = tl.zeros((KEYS,), tl.int1)
    for step in tl.range(start, stop - gap_size, KEYS, num_stages=STAGES):
        indices = tl.where(step < gap_start, step, step + gap_size) + tl.arange(0, KEYS)
        present = indices < stop
        k_rows, v_rows = indices.to(tl.int64) * k_stride, indices.to(tl.int64) * v_stride
        if table is not None:
            pages = tl.load(table + indices // PAGE, mask=present, other=-1).to(tl.int64)
            bad_pages |= (pages < -1) | (pages >= pool)
            present = (pages >= 0) & (pages < pool)
            slots = (indices % PAGE).to(tl.int64)
            k_rows, v_rows = pages * k_page_stride + slots * k_stride, pages * v_page_stride + slots * v_stride
        mask = present[:, None] & (channels < DIM)
        keys = tl.load(k + k_rows[:, None] + channels, mask=mask, other=0.0)
        values = tl.load(v + v_rows[:, None] + channels, mask=mask, other=0.0)
        scores, factor = _capped(dot(queries, keys.T, None, PRECISION), scale, softcap)
        keep = present[None, :] & (indices[None, :] >= lows[:, None]) & (indices[None, :] < highs[:, None])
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


@triton.jit
def _load_length(
    lengths: tl.tensor, item: tl.tensor, default: tl.tensor, capacity: tl.tensor, flag: tl.tensor
) -> tl.tensor:
    length = default
    if lengths is not None:
        loaded = tl.load(lengths + item)
        is_valid = (loaded >= 0) & (loaded <= capacity)
        tl.store(flag, _FAULT, mask=~is_valid)
        length = tl.where(is_valid, loaded, 0).to(tl.int32)
    return length


@triton.jit(do_not_specialize=["batch", "q_len", "capacity", "pool", "table_stride", "window", "splits"])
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
    out: tl.tensor,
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
    q_len: tl.tensor,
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
    PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    NEGATED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HAS_INNER: tl.constexpr,
    MASKED_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Heads vary fastest, as in memory. The last rows see the most keys, so they start first.
    program = tl.program_id(0)
    row_blocks = tl.cdiv(q_len * GROUP, ROWS)
    kv_head, split = program % KV_HEADS, program // KV_HEADS % splits
    first_row = (row_blocks - 1 - program // KV_HEADS // splits % row_blocks) * ROWS
    item = program // KV_HEADS // splits // row_blocks
    rows = first_row + tl.arange(0, ROWS)
    in_rows = rows < q_len * GROUP
    # Spare rows repeat the last query, and are not stored.
    query, head = tl.minimum(rows // GROUP, q_len - 1), kv_head * GROUP + rows % GROUP
    channels = tl.arange(0, CHANNELS)[None, :]
    wait_for_inputs(CHAINED)

    q += item.to(tl.int64) * q_item_stride + query.to(tl.int64) * q_stride + head.to(tl.int64) * q_head_stride
    queries = tl.load(q[:, None] + channels, mask=channels < DIM, other=0.0)
    if NEGATED:
        queries = rounded(-queries.to(tl.float32), queries.dtype)
    k += kv_head.to(tl.int64) * k_head_stride
    v += kv_head.to(tl.int64) * v_head_stride
    if table is None:
        k += item.to(tl.int64) * k_item_stride
        v += item.to(tl.int64) * v_item_stride
    else:
        table += item.to(tl.int64) * table_stride

    # Some row sees each key from `start` to `stop`, and every row sees those from `shared_start` to `shared_stop`.
    start, length = (
        _load_length(kv_start, item, 0, capacity, flag),
        _load_length(kv_len, item, capacity, capacity, flag),
    )
    stop = length
    lows, highs = tl.zeros((ROWS,), tl.int32) + start, tl.zeros((ROWS,), tl.int32) + stop
    shared_start, shared_stop = start, stop
    if CAUSAL:
        highs = length - q_len + query + 1
        shared_stop = length - q_len + first_row // GROUP + 1
        stop = length - q_len + tl.minimum((first_row + ROWS - 1) // GROUP, q_len - 1) + 1
        if window is not None:
            lows = tl.maximum(lows, highs - window)
            start, shared_start = tl.maximum(start, shared_stop - window), tl.maximum(start, stop - window)
    share = tl.cdiv(tl.cdiv(tl.maximum(stop - start, 0), KEYS), splits) * KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)

    top = tl.full((ROWS,), _LOWEST, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, -float("inf"))
        top = tl.maximum(top, sink)
        total = tl.exp2(sink - top)
    fresh = tl.zeros((ROWS, CHANNELS), tl.float32), top, total
    source = k, v, k_stride, v_stride
    paging = table, pool, k_item_stride, v_item_stride, flag

    state, inner_start, inner_size = fresh, start, 0
    if HAS_INNER:
        inner_start = start + tl.cdiv(tl.maximum(shared_start - start, 0), KEYS) * KEYS
        inner_size = tl.maximum(tl.minimum(shared_stop, stop) - inner_start, 0) // KEYS * KEYS
        state = _inner_tiles(
            state, queries, source, (k_tiles, v_tiles, item, kv_head), inner_start, inner_start + inner_size,
            scale, softcap, DIM, KEYS, PRECISION,
        )  # fmt: skip
    acc, top, total = _masked_tiles(
        state, queries, source, paging, (lows, highs), (start, stop, inner_start, inner_size),
        scale, softcap, DIM, KEYS, PAGE, PRECISION, MASKED_STAGES, False,
    )  # fmt: skip
    # A NaN value that one row keeps reaches the rows that mask it, as 0 × NaN. That is rare, so only then
    # is the block done again, with such values taken out.
    if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
        if tl.max((acc != acc).to(tl.int32)) > 0:
            acc, top, total = _masked_tiles(
                fresh, queries, source, paging, (lows, highs), (start, stop, start, 0),
                scale, softcap, DIM, 16, PAGE, PRECISION, 1, True,
            )  # fmt: skip

    at = ((split.to(tl.int64) * batch + item) * q_len + query) * (KV_HEADS * GROUP) + head
    divisor = tl.where(total == 0, 1.0, total)
    store_float(out + at[:, None] * DIM + channels, acc * (1 / divisor)[:, None], in_rows[:, None] & (channels < DIM))
    tl.store(lse + at, tl.where(total == 0, -float("inf"), (top + tl.log2(divisor)) * _LN_2), mask=in_rows)


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_start: torch.Tensor | None,
    kv_len: torch.Tensor | None,
    block_table: torch.Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("attention", q, sinks)
    (batch, q_len, heads, dim), kv_heads = q.shape, k.shape[2]
    group, channels, target = heads // kv_heads, max(next_power_of_two(dim), 16), target_of(q.device)
    settings = plan(min(next_power_of_two(q_len * group), 128), channels, q.element_size(), target)
    programs = batch * kv_heads * ceil_div(q_len * group, settings.rows)
    tiles = ceil_div(contract.reach(q, k, block_table, window), settings.keys)
    splits = count_splits(splits, programs, tiles, target.processors * settings.programs_per_processor)

    parts = () if splits == 1 else (splits,)
    out = new_output(q, (*parts, *q.shape), torch.float32 if parts else None)
    lse = new_output(q, (*parts, *q.shape[:3]), torch.float32)
    q, k, v = with_adjacent_channels(q), with_adjacent_channels(k), with_adjacent_channels(v)
    vectors = [None if x is None else x.contiguous() for x in (sinks, kv_start, kv_len, block_table)]
    has_inner = settings.has_inner and block_table is None
    described = has_inner and settings.descriptors and _can_describe(k) and _can_describe(v)
    descriptors = [
        TensorDescriptor.from_tensor(x, [1, settings.keys, 1, channels]) if described else None for x in (k, v)
    ]
    launch(
        flash_attention, programs * splits,
        q, k, v, *descriptors, *vectors, out, lse, None if kv_start is None and kv_len is None else fault_flag(q),
        *q.stride()[:3], *k.stride()[:3], *v.stride()[:3],
        batch, q_len, contract.capacity(k, block_table), k.shape[0], 0 if block_table is None else block_table.shape[1],
        window, splits, abs(scale), softcap,
        KV_HEADS=kv_heads, GROUP=group, DIM=dim, PAGE=0 if block_table is None else k.shape[1],
        # A lone query sees every key, unless a window hides some.
        CAUSAL=causal and (q_len > 1 or window is not None), NEGATED=scale < 0,
        ROWS=settings.rows, KEYS=settings.keys, CHANNELS=channels, HAS_INNER=has_inner,
        MASKED_STAGES=1 if has_inner else settings.stages, PRECISION=dot_precision(q.dtype),
        num_warps=settings.warps, num_stages=settings.stages, **chained(q.device),
    )  # fmt: skip
    return (out, lse) if splits == 1 else triton_merge.merge_into(q.dtype, out, lse, None)


def _can_describe(x: torch.Tensor) -> bool:
    byte_strides = [stride * x.element_size() for stride in x.stride()[:3]]
    is_aligned = x.data_ptr() % 16 == 0 and all(stride > 0 and stride % 16 == 0 for stride in byte_strides)
    return is_aligned and x.stride(3) == 1 and x.numel() > 0
