"""FlashAttention's forward pass, dense, paged or packed: out = softmax(scale * q·k) v, with scores in base 2.

The online softmax keeps a *state* for each row: acc = Σ 2^(s - row_max) v, row_max, and row_sum = Σ 2^(s - row_max).
A tile that raises row_max rescales the other two. GQA heads are packed into the rows of one tile, so decoding reads the
KV cache once. A program owns BLOCK_M rows and one split of the keys that they see, and merge.py joins the splits.
Lengths are read on the device, so splits stay even however little of the cache is filled. Tiles that are wholly masked
are never loaded. For prefill, a pipelined mainloop takes the full tiles, through TMA on Hopper. Channels are adjacent.

A packed batch with pages takes two launches: one for its chunks, and one for its decodes, which are a dense batch whose
rows of q and of the results are looked up.

In LATENT attention a key is k followed by v, so one tile of v serves both matmuls. `queries` is then a pair of tiles.
Tiles of an fp8 KV cache are widened to q's dtype as they are loaded.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.attention import contract
from tilewright.ops.attention.split_kv import count_splits
from tilewright.ops.attention.triton.config import (
    DECODE_ROWS,
    HOPPER_RUN,
    compiler_options,
    forward_config,
    hopper_config,
    precision,
)
from tilewright.ops.attention.triton.merge import merge_into
from tilewright.ops.attention.triton.operands import can_use_tma, operands, stride_names, tile_widths, tma_descriptors
from tilewright.ops.attention.triton.pages import (
    FAULT,
    SCAN_LANES,
    find_gaps,
    is_bad,
    is_in_pool,
    page_of,
    prefetch_row,
    slot_of,
)
from tilewright.ops.attention.triton.schedule import (
    FEW_SEGMENTS,
    OFFSET_NAMES,
    Decodes,
    Offsets,
    count_waves,
    locate,
    locate_packed,
    make_schedule,
    nan_if_bad,
    offset_arguments,
    scan_offsets,
    valid_keys,
)
from tilewright.ops.attention.triton.tiles import (
    LN_2,
    LOG2_E,
    LOWEST,
    addresses,
    apply_softcap,
    count_full_tiles,
    dot_rows,
    has_nan,
    in_bounds,
    in_registers,
    load_tile,
    operand,
    query_rows,
    split_of,
    visible_keys,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.fp8 import kernel_view, widened
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.layout import with_adjacent_channels
from tilewright.runtime.triton.numerics import dot, rounded, store_float
from tilewright.runtime.triton.pdl import release_and_wait, with_pdl
from tilewright.runtime.triton.ptxas import drop_operand_copies, edit_ptx
from tilewright.spec import ceil_div, next_power_of_two

_SIZES = ["batch", "tokens", "capacity", "pool", "table_stride", "window", "splits"]


@triton.jit
def _accumulate(
    state: tl.tuple, probs: tl.tensor, new_max: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    acc, row_max, row_sum = state
    rescale = tl.exp2(row_max - new_max)
    acc = dot(rounded(probs, values.dtype), values, acc * rescale[:, None], PRECISION)
    return acc, new_max, row_sum * rescale + tl.sum(probs, axis=1)


@triton.jit
def _scores(queries: tl.tuple, keys: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    scores = dot_rows(queries[0], keys, None, PRECISION)
    if len(queries) > 1:
        scores = dot_rows(queries[1], values, scores, PRECISION)
    return scores


@triton.jit
def _load_queries(rows: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(rows[:, None] + channels, mask=channels < DIM, other=0.0)


@triton.jit
def mainloop(
    state: tl.tuple,
    queries: tl.tuple,
    sources: tl.tuple,
    place: tl.tuple,
    table: tl.tuple,
    ranges: tl.tuple,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Full tiles, pipelined. Only those on the edge of the causal mask or the window are masked. No page is a gap."""
    k, v, k_desc, v_desc = sources
    batch_idx, kv_first, kv_head = place
    bounds, span, unmasked = ranges
    acc, row_max, row_sum = state
    BLOCK_D: tl.constexpr = queries[0].shape[1]
    BLOCK_V: tl.constexpr = acc.shape[1]
    block_table, row_offset, _pool = table
    if block_table is not None:
        table_row = block_table + row_offset
        page = page_of(table_row, span[0], span[1], PAGE)
    for first in range(span[0], span[1], BLOCK_N):
        if block_table is None:
            tile = batch_idx, kv_first + first, kv_head
        else:
            tile = page.to(tl.int32), slot_of(first, PAGE, BLOCK_N), kv_head
            page = page_of(table_row, first + BLOCK_N, span[1], PAGE)
        keys = widened(load_tile(k, k_desc, tile, BLOCK_N, DIM, BLOCK_D), queries[0].dtype)
        values = load_tile(v, v_desc, tile, BLOCK_N, V_DIM, BLOCK_V) if len(queries) > 1 else None
        scores, factor = apply_softcap(_scores(queries, keys, values, PRECISION), scale, softcap)
        if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
            if (first < unmasked[0]) | (first + BLOCK_N > unmasked[1]):
                scores = tl.where(in_bounds(first + tl.arange(0, BLOCK_N), bounds), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * factor)
        probs = tl.exp2(scores * factor - new_max[:, None])
        if len(queries) == 1:
            values = widened(load_tile(v, v_desc, tile, BLOCK_N, V_DIM, BLOCK_V), keys.dtype)
        acc, row_max, row_sum = _accumulate((acc, row_max, row_sum), probs, new_max, values, PRECISION)
    return acc, row_max, row_sum


@triton.jit
def _repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each value, TIMES in a row."""
    return tl.broadcast_to(values[:, None], (values.shape[0], TIMES)).reshape(values.shape[0] * TIMES)


@triton.jit
def masked_loop(
    state: tl.tuple,
    queries: tl.tuple,
    source: tl.tuple,
    paging: tl.tuple,
    bounds: tl.tuple,
    span: tl.tuple,
    scale: float,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
    NAN_SAFE: tl.constexpr,
) -> tl.tuple:
    """Partial or paged tiles from `start` to `stop`. It reads no key before `lowest`, and masks by `bounds`."""
    k, v, k_stride, v_stride = source
    table, k_page_stride, v_page_stride, flag = paging
    block_table, row_offset, pool = table
    start, stop, lowest = span
    acc, row_max, row_sum = state
    channels, v_channels = tl.arange(0, queries[0].shape[1])[None, :], tl.arange(0, acc.shape[1])[None, :]
    # A run of keys lies in one page, so its page is looked up, checked and turned into an address once.
    RUN: tl.constexpr = BLOCK_N if block_table is None else min(PAGE & -PAGE, BLOCK_N)
    lanes = tl.arange(0, BLOCK_N)
    k += (lanes % RUN).to(tl.int64)[:, None] * k_stride + channels
    v += (lanes % RUN).to(tl.int64)[:, None] * v_stride + v_channels
    bad_pages = tl.zeros((BLOCK_N // RUN,), tl.int1)
    if block_table is not None:
        table_row = block_table + row_offset
        if RUN == BLOCK_N:
            page = page_of(table_row, start, stop, PAGE)
    for first in tl.range(start, stop, BLOCK_N, num_stages=STAGES):
        indices = first + lanes
        present = indices < stop
        if block_table is None:
            k_rows, v_rows = tl.cast(first, tl.int64) * k_stride, tl.cast(first, tl.int64) * v_stride
        elif RUN == BLOCK_N:
            # The next page is loaded a step ahead, into a register, so it takes no stage of the pipeline.
            bad_pages |= is_bad(page, pool)
            present &= indices >= tl.where(is_in_pool(page, pool), lowest, stop)
            wide, slot = page.to(tl.int64), slot_of(first, PAGE, RUN).to(tl.int64)
            k_rows, v_rows = wide * k_page_stride + slot * k_stride, wide * v_page_stride + slot * v_stride
            page = page_of(table_row, first + BLOCK_N, stop, PAGE)
        else:
            runs = first // RUN + tl.arange(0, BLOCK_N // RUN)
            pages = tl.load(table_row + runs // (PAGE // RUN), mask=runs * RUN < stop, other=-1)
            bad_pages |= is_bad(pages, pool)
            pages = _repeat(tl.where(pages < pool, pages, -1), RUN)
            present &= (indices >= lowest) & (pages >= 0)
            pages = pages.to(tl.int64)[:, None]
            k_rows, v_rows = pages * k_page_stride, pages * v_page_stride
            if PAGE > RUN:
                slots = _repeat(runs % (PAGE // RUN) * RUN, RUN).to(tl.int64)[:, None]
                k_rows, v_rows = k_rows + slots * k_stride, v_rows + slots * v_stride
        keys = tl.load(k + k_rows, mask=present[:, None] & (channels < DIM), other=0.0)
        values = tl.load(v + v_rows, mask=present[:, None] & (v_channels < V_DIM), other=0.0)
        keys, values = widened(keys, queries[0].dtype), widened(values, queries[0].dtype)
        scores, factor = apply_softcap(_scores(queries, keys, values, PRECISION), scale, softcap)
        keep = present[None, :] & in_bounds(indices, bounds)
        scores = tl.where(keep, scores * factor, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        if NAN_SAFE:
            finite = tl.abs(values.to(tl.float32)) < float("inf")
            non_finite = tl.min(finite.to(tl.int32), axis=1) == 0
            acc += tl.where(tl.max((keep & non_finite[None, :]).to(tl.int32), axis=1) > 0, float("nan"), 0.0)[:, None]
            values = tl.where(finite, values, tl.zeros_like(values))
        probs = tl.exp2(scores - new_max[:, None])
        acc, row_max, row_sum = _accumulate((acc, row_max, row_sum), probs, new_max, values, PRECISION)
    if block_table is not None:  # noqa: SIM102 - the outer test is made at compile time
        if tl.max(bad_pages.to(tl.int32)) > 0:
            tl.store(flag, FAULT)
            # Only the rows that see a bad page give NaN. They are found here, to keep that work out of the loop.
            for entry in tl.range(start // PAGE, tl.cdiv(stop, PAGE), num_stages=1):
                sees = tl.maximum(bounds[0], entry * PAGE) < tl.minimum(bounds[1], (entry + 1) * PAGE)
                row_sum = tl.where(sees & is_bad(tl.load(table_row + entry), pool), float("nan"), row_sum)
    return acc, row_max, row_sum


@edit_ptx(drop_operand_copies)
@triton.jit(do_not_specialize=[*stride_names(*"qkv"), *OFFSET_NAMES, *_SIZES])
def flash_attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    block_table: tl.tensor,
    pool: tl.tensor,
    table_stride: tl.tensor,
    decode_rows: tl.tensor,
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
    out_partials: tl.tensor,
    lse: tl.tensor,
    flag: tl.tensor,
    q_batch_stride: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_batch_stride: tl.tensor,
    k_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_batch_stride: tl.tensor,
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
    V_DIM: tl.constexpr,
    OUT_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ALIGN: tl.constexpr,
    PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    NEGATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    HAS_MAINLOOP: tl.constexpr,
    MASKED_STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    REG_TILES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    q = operand(q, q_batch_stride, q_stride, q_head_stride, ALIGN)
    k = operand(k, k_batch_stride, k_stride, k_head_stride, ALIGN)
    v = operand(v, v_batch_stride, v_stride, v_head_stride, ALIGN)
    # With no schedule to read, the arithmetic that places a program is done before the PDL wait.
    waves = 1
    if schedule is not None:
        release_and_wait(USE_PDL)
        offsets = Offsets((q_offsets, tokens, max_q_len), (kv_offsets, capacity, max_kv_len), sequences)
        blocks, scanned = scan_offsets(schedule, offsets, tl.arange(0, FEW_SEGMENTS), flag, (GROUP, 0, BLOCK_M))
        waves = count_waves(blocks * KV_HEADS * splits)
    for wave in tl.range(waves, num_stages=1, disable_licm=True):
        # Heads vary fastest, as in memory.
        program = tl.program_id(0) + wave * tl.num_programs(0)
        kv_head, split, block = program % KV_HEADS, program // KV_HEADS % splits, program // KV_HEADS // splits
        if schedule is None:
            place = locate(block, None, (batch, tokens, capacity), tl.cdiv(tokens * GROUP, BLOCK_M), SWIZZLE=1)
        else:
            place = locate_packed(block, schedule, offsets, scanned)
        batch_idx, rank, q_first, q_len, kv_first, _kv_capacity, _status = place
        query, head, in_rows, ends = query_rows(rank, q_len, kv_head, tl.arange(0, BLOCK_M), GROUP, BLOCK_M)
        channels = tl.arange(0, BLOCK_V)[None, :]
        q_rows = addresses(q, batch_idx, q_first + query, head)
        if schedule is None:
            release_and_wait(USE_PDL)
        table = block_table, (batch_idx + kv_first).to(tl.int64) * table_stride, pool
        if block_table is not None and schedule is None and USE_PDL and not HAS_MAINLOOP:
            prefetch_row(block_table + table[1], table_stride)
        if decode_rows is not None:
            decode_row = tl.load(decode_rows + batch_idx).to(tl.int64)
            q_rows += tl.maximum(decode_row, 0) * q[2]
        # Issued before the lengths' loads, so that both arrive together.
        own = _load_queries(q_rows, DIM, BLOCK_D)
        latent = _load_queries(q_rows + DIM, V_DIM, BLOCK_V) if LATENT else None
        start, length, position, status = valid_keys(place, kv_start, kv_len, q_start, flag)
        if NEGATED:
            tl.static_assert(not LATENT)
            own = rounded(-own.to(tl.float32), own.dtype)
        own = in_registers(own, REG_TILES)
        queries = (own, latent) if LATENT else (own,)

        bounds, span, unmasked = visible_keys(query, ends, position, start, length, window, CAUSAL, q_start is not None)
        start = span[0]
        if block_table is not None:
            start -= tl.where(start < span[1], start % min(PAGE & -PAGE, BLOCK_N), 0)
        start, stop = split_of((start, span[1]), split, splits, BLOCK_N)

        row_max = tl.full((BLOCK_M,), LOWEST, tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
            sink = tl.where((split == 0) & (status != 0), sink, -float("inf"))
            row_max = tl.maximum(row_max, sink)
            row_sum = tl.exp2(sink - row_max)
        initial = tl.zeros((BLOCK_M, BLOCK_V), tl.float32), row_max, row_sum

        state, done = initial, start
        if HAS_MAINLOOP:
            done += count_full_tiles(start, stop, length, BLOCK_N) * BLOCK_N
            if block_table is not None:
                # A tile may start before the first key. Only a causal prefill masks that, and recovers from NaN there.
                is_early = (start < span[0]) & ((q_len == 1) | (not CAUSAL))
                gaps = find_gaps(block_table + table[1], (start, stop), pool, tl.arange(0, SCAN_LANES), flag, PAGE)
                done = tl.where(is_early | (gaps != 0), start, done)
            state = mainloop(
                state, queries, (k, v, k_desc, v_desc), (batch_idx, kv_first, kv_head), table,
                (bounds, (start, done), unmasked), scale, softcap, DIM, V_DIM, BLOCK_N, PAGE, PRECISION, CAUSAL,
            )  # fmt: skip
        # Only now: held through the loop above, these addresses take the registers that TMA needs.
        # With pages, the batch index picks a row of the block table, and a page takes its place in k and v.
        origin = (batch_idx, kv_first, kv_head) if block_table is None else (0 * block, 0 * block, kv_head)
        source = addresses(k, *origin), addresses(v, *origin), k[2], v[2]
        paging = table, k[1], v[1], flag
        acc, row_max, row_sum = masked_loop(
            state, queries, source, paging, bounds, (done, stop, span[0]),
            scale, softcap, DIM, V_DIM, BLOCK_N, PAGE, PRECISION, MASKED_STAGES, False,
        )  # fmt: skip
        # A NaN value that one row keeps reaches the rows that mask it, as 0 × NaN. That is rare, so only then
        # is the block recomputed, with such values taken out.
        if CAUSAL:  # noqa: SIM102 - the outer test is made at compile time
            if q_len > 1:  # noqa: SIM102 - `and` would search a lone query's block too
                if has_nan(acc):
                    acc, row_max, row_sum = masked_loop(
                        initial, queries, source, paging, bounds, (start, stop, span[0]),
                        scale, softcap, DIM, V_DIM, 16, PAGE, PRECISION, 1, True,
                    )  # fmt: skip

        at = ((split.to(tl.int64) * batch + batch_idx) * tokens + q_first + query) * (KV_HEADS * GROUP) + head
        if decode_rows is not None:
            at = tl.where(splits == 1, decode_row * (KV_HEADS * GROUP) + head, at)
            in_rows &= at >= 0
        row_sum = nan_if_bad(row_sum, status, flag is not None)
        divisor = tl.where(row_sum == 0, 1.0, row_sum)
        results, mask = acc * (1 / divisor)[:, None], in_rows[:, None] & (channels < OUT_DIM)
        if splits == 1:
            store_float(out + at[:, None] * OUT_DIM + channels, results, mask)
        else:
            tl.store(out_partials + at[:, None] * OUT_DIM + channels, results, mask=mask)
        if out.dtype.element_ty == tl.float32:
            # An error in lse scales its row's gradients, so beside float32 it is rounded only once.
            lses = ((row_max.to(tl.float64) + tl.log2(divisor.to(tl.float64))) * LN_2).to(tl.float32)
        else:
            lses = (row_max + tl.log2(divisor)) * LN_2
        tl.store(lse + at, tl.where(row_sum == 0, -float("inf"), lses), mask=in_rows)


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_start: torch.Tensor | None,
    kv_len: torch.Tensor | None,
    q_start: torch.Tensor | None,
    block_table: torch.Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("attention", q, sinks)
    return _attend(
        q, k, v, (sinks, kv_start, kv_len, q_start, block_table), None, (causal, window, softcap, scale), splits
    )


def forward_into(
    out: torch.Tensor,
    lse: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    softcap: float | None,
    scale: float,
) -> None:
    _attend(q, k, v, (None,) * 5, None, (causal, None, softcap, scale), None, results=(out, lse))


def forward_packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("attention_packed", q, sinks)
    packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
    return _attend(q, k, v, (sinks, None, None, None, None), packing, (causal, window, softcap, scale), None)


def forward_packed_pages(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    block_table: torch.Tensor,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_float64("attention_packed", q, sinks)
    (q, k, v), sequences = map(with_adjacent_channels, (q, k, v)), block_table.shape[0]
    packing, options = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len), (causal, window, softcap, scale)
    decodes = Decodes(new_output(q, (sequences,), torch.int32), new_output(q, (sequences,), torch.int32))
    results = _attend(q, k, v, (sinks, None, None, None, block_table), packing, options, None, decodes)
    # These come second, since a merge of the chunks' splits writes every row.
    if q.numel():
        lone = q[None, :1].expand(sequences, -1, -1, -1)
        _attend(lone, k, v, (sinks, None, decodes.lengths, None, block_table), None, options, None, decodes, results)
    return results


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    optional: tuple[torch.Tensor | None, ...],
    packing: contract.Packing | None,
    options: tuple[bool, int | None, float | None, float],
    splits: int | None,
    decodes: Decodes | None = None,
    results: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """With `packing`, this fills `decodes` and leaves them out. With none, it computes them, into `results`."""
    (_sinks, *ranges, block_table), (causal, window, softcap, scale) = optional, options
    shape, is_latent = contract.out_shape(q, v), contract.is_latent(q, k)
    if packing is not None:
        q, k, v = (q[None], k[None], v[None]) if block_table is None else (q[None], k, v)
    decode_rows = decodes.rows if decodes and packing is None else None
    # Only a packed batch with no pages has kernels that scan the offsets themselves.
    scanned = packing if block_table is None else None
    (batch, tokens, heads, _), kv_heads = q.shape, k.shape[2]
    group, widths, target = heads // kv_heads, tile_widths(k, v), target_of(q.device)
    max_q_len, max_kv_len = contract.longest(q, k, block_table, packing)
    is_prefill, page_size = max_q_len * group > DECODE_ROWS, 0 if block_table is None else k.shape[1]
    is_fp8 = k.element_size() == 1
    (q, k, v), strides, dims, alignment = operands(
        q, kernel_view(k), kernel_view(v), are_reread=is_prefill and block_table is None and not is_fp8
    )
    flash = forward_config(min(next_power_of_two(max_q_len * group), 128), *widths, q.element_size(), target)
    if is_fp8:
        # Its tiles pass through registers. Their stages and one widened copy fit in the room of wider stages.
        flash = flash._replace(use_tma=False, reg_tiles=False, maxnreg=None)
    hopper = hopper_config(max(widths), q.element_size(), target)
    use_hopper = hopper.enabled and is_prefill and not is_latent and not is_fp8 and can_use_tma(k, v)
    if block_table is not None:
        # With pages, no operand has been aligned or padded.
        is_aligned = page_size % HOPPER_RUN == 0 and math.gcd(*dims) % 8 == 0 and can_use_tma(q)
        use_hopper = use_hopper and is_aligned and decode_rows is None
    config = hopper if use_hopper else flash
    table, blocks, max_blocks = make_schedule(
        q, k, packing, config.block_m, kernel_scans=scanned is not None, decodes=decodes
    )
    # With pages, a window's first tile starts early, on a run of keys.
    early = math.gcd(page_size, config.block_n) - 1 if page_size else 0
    tiles = ceil_div(contract.reach(max_q_len + early, max_kv_len, window), config.block_n)
    # Where most sequences are likely to be decodes, their share of `blocks` is idle.
    programs = kv_heads * (ceil_div(tokens * group, config.block_m) if decodes and packing else blocks)
    full_wave = min(target.num_sms * config.programs_per_sm, programs * (tiles // config.min_tiles))
    splits = count_splits(splits, programs, tiles, full_wave)

    out, lse = results or (new_output(q, shape), new_output(q, shape[:-1], torch.float32))
    # With one split, `lse` stands in for the partials, so that the kernel's types do not depend on the length.
    out_partials = lse_partials = lse
    if splits > 1:
        out_partials, lse_partials = (new_output(lse, (splits, *each)) for each in (shape, shape[:-1]))
    flag = None if all(x is None for x in (*ranges, packing)) else fault_flag(q)
    *vectors, pages = (None if x is None else x.contiguous() for x in optional)
    paging = pages, k.shape[0], 0 if pages is None else pages.shape[1]
    common = (
        *vectors, table, *offset_arguments(scanned), out, out_partials, lse_partials, flag, *strides,
        batch, tokens, contract.capacity(k, block_table), window, splits, abs(scale), softcap,
    )  # fmt: skip
    constants = {
        "KV_HEADS": kv_heads, "GROUP": group, "DIM": dims[0], "V_DIM": dims[1], "OUT_DIM": shape[-1],
        "CAUSAL": causal, "NEGATED": scale < 0, "BLOCK_N": config.block_n, "PAGE": page_size, **with_pdl(q.device),
    }  # fmt: skip
    if use_hopper:
        from tilewright.ops.attention.triton.hopper import launch_prefill

        launch_prefill(hopper, max_blocks * kv_heads * splits, q, k, v, (*paging, *common), constants)
    else:
        has_whole_tiles = page_size % flash.block_n == 0
        has_mainloop = flash.has_mainloop and has_whole_tiles
        # Several pages' numbers are loaded some stages before their keys, so as many keys in flight take more stages.
        masked_stages = flash.num_stages if has_whole_tiles else 2 * flash.num_stages - 1
        launch(
            flash_attention, blocks * kv_heads * splits,
            q, k, v, *tma_descriptors(has_mainloop and flash.use_tma, flash.block_n, widths, k, v),
            *paging, decode_rows, *common, ALIGN=alignment, LATENT=is_latent,
            BLOCK_M=flash.block_m, BLOCK_D=widths[0], BLOCK_V=widths[1],
            HAS_MAINLOOP=has_mainloop, MASKED_STAGES=1 if has_mainloop else masked_stages, REG_TILES=flash.reg_tiles,
            PRECISION=precision(q.dtype, max(widths), target), **compiler_options(flash, softcap), **constants,
        )  # fmt: skip
    if splits > 1:
        merge_into(out, lse, out_partials, lse_partials, None, decode_rows)
    return out, lse
