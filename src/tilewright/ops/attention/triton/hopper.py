"""The forward pass for 16-bit prefill on Hopper, with warp specialisation and TMA, as in FlashAttention-3.

Blocks, splits and the online softmax are those of forward.py, but the kernel is persistent: one program per SM claims
work tiles from an atomic counter, in an order that changes no bit. A producer warpgroup loads K and V by TMA and Q by
cp.async, and runs ahead of two consumer warpgroups of 64 rows each, so a block's first tiles arrive while the last
block ends. A consumer's mainloop issues two wgmmas, Q Kᵀ of one tile and P V of the tile before, and does the softmax
of the first while the second runs. Meanwhile the other consumer's wgmmas keep the tensor cores busy.

With pages, a tile is loaded in *runs* of RUN keys, each within one page. The run that holds the last key moves back to
end there, and TMA fills what then lies before its page with zeros, so a stale slot is never read. Gaps are zeros too.

Triton's compiler cannot arrange that, so this is in Gluon, its lower-level language, which has no interpreter.
Operands are aligned, and TMA can read k and v.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewright.ops.attention.triton.config import HOPPER_RUN, HopperConfig
from tilewright.ops.attention.triton.hopper_pipeline import (
    LAUNCH_REGS,
    TILE_LAYOUT,
    WORK_WORDS,
    Pipeline,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    producer_commit,
    reinterpret,
)
from tilewright.ops.attention.triton.operands import stride_names, tile_widths
from tilewright.ops.attention.triton.pages import SCAN_LANES, find_gaps, is_in_pool, page_of, slot_of
from tilewright.ops.attention.triton.schedule import (
    FEW_SEGMENTS,
    OFFSET_NAMES,
    Offsets,
    locate,
    locate_packed,
    scan_offsets,
    valid_keys,
)
from tilewright.ops.attention.triton.tiles import (
    LN_2,
    LOG2_E,
    LOWEST,
    addresses,
    apply_softcap,
    operand,
    query_rows,
    split_of,
    visible_keys,
)
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.hopper import UNSWIZZLED, cp_async, load_fields, store_fields, tma_load, wgmma_layout
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.pdl import release_and_wait, with_pdl

CONSUMERS, CONSUMER_M, BLOCK_M = gl.constexpr(2), gl.constexpr(64), gl.constexpr(128)
# A tile lies in shared memory as slabs of SLAB channels, which is the swizzle's width, one after another.
RUN, SLAB = gl.constexpr(HOPPER_RUN), gl.constexpr(64)
_SIZES = ["batch", "tokens", "capacity", "pool", "table_stride", "window", "splits"]
_NAN_SAFE_M = gl.constexpr(16)


class Constants(NamedTuple):
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    DIM: gl.constexpr
    V_DIM: gl.constexpr
    OUT_DIM: gl.constexpr
    CAUSAL: gl.constexpr
    NEGATED: gl.constexpr
    BLOCK_N: gl.constexpr
    BLOCK_D: gl.constexpr
    BLOCK_V: gl.constexpr  # BLOCK_D or half of it, and then a tile of V fills the first half of its stage
    PAGE: gl.constexpr  # 0 with no pages
    SWIZZLE: gl.constexpr
    HAS_Q_START: gl.constexpr
    CAN_FAULT: gl.constexpr


class Inputs(NamedTuple):
    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    sinks: gl.tensor
    window: gl.tensor
    splits: gl.tensor
    scale: gl.tensor
    softcap: gl.tensor
    block_table: gl.tensor
    pool: gl.tensor
    table_stride: gl.tensor


class WorkTile(NamedTuple):
    """A block and its split, which the producer passes through shared memory. After the last, the rank is -1."""

    rank: gl.tensor
    batch_idx: gl.tensor
    kv_head: gl.tensor
    split: gl.tensor
    q_first: gl.tensor
    q_len: gl.tensor
    kv_first: gl.tensor
    start: gl.tensor
    length: gl.tensor
    status: gl.tensor
    position: gl.tensor
    has_gaps: gl.tensor


class KeyRanges(NamedTuple):
    """The three ranges of `visible_keys`, for one split of a block, and its tiles."""

    bounds: gl.tuple
    span: gl.tuple
    unmasked: gl.tuple
    num_tiles: gl.tensor  # at least 1
    last_first: gl.tensor  # a tile or run that would pass the last key moves back to here: what lies beyond may be NaN
    row_with_gaps: gl.tensor  # of the block table, or -1 if these keys have no gap


_FIELDS = gl.constexpr(len(WorkTile._fields))


@gluon.jit
def load_work(work_smem: gl.shared_memory_descriptor, index: gl.tensor) -> WorkTile:
    return WorkTile(*load_fields(work_smem.index(index % work_smem.shape[0]), _FIELDS))


@gluon.jit
def rows_of(
    work: WorkTile, first: gl.tensor, COUNT: gl.constexpr, GROUP: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """As `query_rows`, for COUNT rows of a block, in a tile of this LAYOUT."""
    lanes = first + gl.arange(0, COUNT, gl.SliceLayout(1, LAYOUT))
    return query_rows(work.rank, work.q_len, work.kv_head, lanes, GROUP, BLOCK_M)


@gluon.jit
def keys_of(work: WorkTile, rows: gl.tuple, inputs: Inputs, C: gl.constexpr) -> KeyRanges:
    query, _head, _in_rows, ends = rows
    bounds, span, unmasked = visible_keys(
        query, ends, work.position, work.start, work.length, inputs.window, C.CAUSAL, C.HAS_Q_START
    )
    last_first, row_with_gaps = gl.maximum(work.length - C.BLOCK_N, span[0]), gl.to_tensor(-1)
    if C.PAGE > 0:
        span = span[0] - gl.where(span[0] < span[1], span[0] % RUN, 0), span[1]
        last_first = work.length - RUN
        row_with_gaps = gl.where(work.has_gaps != 0, work.batch_idx + work.kv_first, -1)
        unmasked = unmasked[0], gl.where(work.has_gaps != 0, 0, unmasked[1])
    start, stop = split_of(span, work.split, inputs.splits, C.BLOCK_N)
    num_tiles = gl.maximum(gl.cdiv(stop - start, C.BLOCK_N), 1)
    return KeyRanges(bounds, (start, stop), unmasked, num_tiles, last_first, row_with_gaps)


@gluon.jit
def _table_row(inputs: Inputs, row: gl.tensor) -> gl.tensor:
    return inputs.block_table + row.to(gl.int64) * inputs.table_stride


@gluon.jit
def initial_max_and_sum(sinks: gl.tensor, work: WorkTile, head: gl.tensor) -> gl.tuple:
    """Before any key: a sink is the only logit."""
    row_max, row_sum = gl.full_like(head, LOWEST, dtype=gl.float32), gl.full_like(head, 0, dtype=gl.float32)
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32) * LOG2_E
        sink = gl.where((work.split == 0) & (work.status != 0), sink, -float("inf"))
        row_max = gl.maximum(row_max, sink)
        row_sum = gl.exp2(sink - row_max)
    return row_max, row_sum


@gluon.jit
def _softcapped(scores: gl.tensor, inputs: Inputs, NEGATED: gl.constexpr) -> gl.tuple:
    """As `apply_softcap`. The factor is never 0, which would turn a masked score to NaN."""
    scores, factor = apply_softcap(-scores if NEGATED else scores, inputs.scale, inputs.softcap)
    return scores, gl.maximum(factor, 1e-37)


@gluon.jit
def softmax_step(scores: gl.tensor, factor: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor) -> gl.tuple:
    """The unnormalised probabilities, the factor that rescales acc, and the new row max and row sum."""
    new_max = gl.maximum(row_max, gl.max(scores, axis=1) * factor)
    probs, rescale = gl.exp2(scores * factor - new_max[:, None]), gl.exp2(row_max - new_max)
    return probs, rescale, new_max, row_sum * rescale + gl.sum(probs, axis=1)


@gluon.constexpr_function
def row_layout(dim: int) -> gl.BlockedLayout:
    """For rows in memory: a warp's accesses are side by side, and wide if the rows are aligned."""
    if dim % 8 == 0:
        return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    return gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])


@gluon.jit
def _output_rows(tile: gl.tensor, work: WorkTile, first_row: gl.tensor, sizes: gl.tuple, C: gl.constexpr) -> gl.tuple:
    """The number of each row of `tile` among the results, and whether it exists."""
    LAYOUT: gl.constexpr = tile.type.layout
    batch, tokens = sizes
    query, head, in_rows, _ends = rows_of(work, first_row, tile.shape[0], C.GROUP, LAYOUT)
    token = (work.split.to(gl.int64) * batch + work.batch_idx) * tokens + work.q_first + query
    return token * (C.KV_HEADS * C.GROUP) + head, in_rows


@gluon.jit
def _store(results: gl.tensor, tile: gl.tensor, rows: gl.tuple, OUT_DIM: gl.constexpr) -> None:
    at, in_rows = rows
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    gl.store(results + at[:, None] * OUT_DIM + channels, tile, mask=in_rows[:, None] & (channels < OUT_DIM))


@gluon.jit
def epilogue(state: gl.tuple, work: WorkTile, first_row: gl.tensor, outputs: gl.tuple, C: gl.constexpr) -> None:
    acc, row_max, row_sum = state
    out, out_partials, lse, sizes, splits = outputs
    if C.CAN_FAULT:
        row_sum = gl.where(work.status < 0, float("nan"), row_sum)
    divisor = gl.where(row_sum == 0, 1.0, row_sum)
    acc *= (1 / divisor)[:, None]
    at, in_rows = _output_rows(acc, work, first_row, sizes, C)
    gl.store(lse + at, gl.where(row_sum == 0, -float("inf"), (row_max + gl.log2(divisor)) * LN_2), mask=in_rows)
    if splits == 1:
        tile = gl.convert_layout(acc.to(out.dtype.element_ty), row_layout(C.OUT_DIM))
        _store(out, tile, _output_rows(tile, work, first_row, sizes, C), C.OUT_DIM)
    else:
        _store(out_partials, acc, (at, in_rows), C.OUT_DIM)


@gluon.jit
def _load(rows: gl.tensor, channels: gl.tensor, dim: gl.tensor) -> gl.tensor:
    return gl.load(rows + channels, mask=channels < dim, other=0.0).to(gl.float32)


@gluon.jit
def _gap_score(page: gl.tensor) -> gl.tensor:
    return gl.where(page == -1, -float("inf"), float("nan"))


@gluon.jit
def nan_safe_loop(work: WorkTile, consumer_row: gl.tensor, inputs: Inputs, outputs: gl.tuple, C: gl.constexpr) -> None:
    """Recomputes a consumer's rows key by key, so that no value is weighted for a row that masks it. Very slow."""
    LAYOUT: gl.constexpr = row_layout(C.DIM)
    channels = gl.arange(0, C.BLOCK_D, gl.SliceLayout(0, LAYOUT))[None, :]
    v_channels = gl.arange(0, C.BLOCK_V, gl.SliceLayout(0, LAYOUT))[None, :]
    for first_row in range(consumer_row, consumer_row + CONSUMER_M, _NAN_SAFE_M):
        rows = rows_of(work, first_row, _NAN_SAFE_M, C.GROUP, LAYOUT)
        ranges = keys_of(work, rows, inputs, C)
        queries = _load(addresses(inputs.q, work.batch_idx, work.q_first + rows[0], rows[1])[:, None], channels, C.DIM)
        acc = gl.zeros([_NAN_SAFE_M, C.BLOCK_V], gl.float32, LAYOUT)
        row_max, row_sum = initial_max_and_sum(inputs.sinks, work, rows[1])
        for index in range(ranges.span[0], ranges.span[1]):
            if C.PAGE > 0:
                page = gl.load(_table_row(inputs, work.batch_idx + work.kv_first) + index // C.PAGE)
                slot, present = index % C.PAGE, is_in_pool(page, inputs.pool).to(gl.int32)
            else:
                page, slot, present = work.batch_idx, work.kv_first + index, 1
            key = _load(addresses(inputs.k, page, slot, work.kv_head), channels, present * C.DIM)
            value = _load(addresses(inputs.v, page, slot, work.kv_head), v_channels, present * C.V_DIM)
            scores, factor = _softcapped(gl.sum(queries * key, axis=1)[:, None], inputs, C.NEGATED)
            if C.PAGE > 0:
                scores = gl.where(is_in_pool(page, inputs.pool), scores, _gap_score(page))
            keep = ((index >= ranges.bounds[0]) & (index < ranges.bounds[1]))[:, None]
            probs, rescale, row_max, row_sum = softmax_step(
                gl.where(keep, scores, -float("inf")), factor, row_max, row_sum
            )
            # As in the reference, a value that is not finite turns the whole of a row that keeps it to NaN.
            value += gl.sum(0.0 * value, axis=1)[:, None]
            acc = gl.where(keep, acc * rescale[:, None] + probs * value, acc)
        epilogue((acc, row_max, row_sum), work, first_row, outputs, C)


@gluon.jit
def _stage_buffer(kv_pipe: Pipeline, stage: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """The first WIDTH channels of a stage."""
    buffers = kv_pipe.buffers
    PARTS: gl.constexpr = buffers.shape[4] // WIDTH
    if PARTS > 1:
        parts = reinterpret(
            buffers, buffers.dtype, [buffers.shape[0] * PARTS, 1, buffers.shape[2], 1, WIDTH], TILE_LAYOUT
        )
        buffer = parts.index(stage * PARTS)
    else:
        buffer = buffers.index(stage)
    return buffer


@gluon.jit
def _load_kv(
    kv_pipe: Pipeline,
    produced: gl.tensor,
    source: tma.tensor_descriptor,
    block: gl.tuple,
    first: gl.tensor,
    WIDTH: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The tile from key `first`. Boxes that are out of bounds count their bytes like any other."""
    work, ranges, inputs = block
    RUNS: gl.constexpr = C.BLOCK_N // RUN
    SLABS: gl.constexpr = C.BLOCK_D // SLAB
    # Issued before the wait, which hides their latency.
    pages: gl.tuple = ()
    if C.PAGE > 0:
        table_row = _table_row(inputs, work.batch_idx + work.kv_first)
        for run in gl.static_range(RUNS):
            pages += (page_of(table_row, first + run * RUN, ranges.span[1], C.PAGE),)
    stage = producer_acquire(kv_pipe, produced)
    full = kv_pipe.full.index(stage)
    mbarrier.expect(full, 2 * C.BLOCK_N * WIDTH)
    if C.PAGE > 0:
        BOXES: gl.constexpr = kv_pipe.buffers.shape[0] * SLABS * RUNS
        boxes = reinterpret(kv_pipe.buffers, kv_pipe.buffers.dtype, [BOXES, 1, RUN, 1, SLAB], source.layout)
        for run in gl.static_range(RUNS):
            page = gl.where(is_in_pool(pages[run], inputs.pool), pages[run], inputs.pool).to(gl.int32)
            key = first + run * RUN
            slot = slot_of(key, C.PAGE, RUN) - gl.minimum(gl.maximum(key - ranges.last_first, 0), RUN)
            for slab in gl.static_range(WIDTH // SLAB):
                box = boxes.index((stage * SLABS + slab) * RUNS + run)
                tma_load(source, [page, slot, work.kv_head, slab * SLAB], full, box)
    else:
        key = work.kv_first + gl.minimum(first, ranges.last_first)
        tma_load(source, [work.batch_idx, key, work.kv_head, 0], full, _stage_buffer(kv_pipe, stage, WIDTH))


@gluon.jit
def _load_q(q_pipe: Pipeline, stage: gl.tensor, q: gl.tuple, work: WorkTile, C: gl.constexpr) -> None:
    """By cp.async, not TMA, since a block may start at any head of a GQA group. The stage is full once they land."""
    LAYOUT: gl.constexpr = row_layout(C.DIM)
    channels = gl.arange(0, C.BLOCK_D, gl.SliceLayout(0, LAYOUT))[None, :]
    for warpgroup in range(CONSUMERS):
        query, head, _in_rows, _ends = rows_of(work, warpgroup * CONSUMER_M, CONSUMER_M, C.GROUP, LAYOUT)
        rows = addresses(q, work.batch_idx, work.q_first + query, head)[:, None]
        cp_async(q_pipe.buffers.index(stage * CONSUMERS + warpgroup), rows + channels, mask=channels < C.DIM)
    async_copy.mbarrier_arrive(q_pipe.full.index(stage))


@gluon.jit
def _publish_work(memory: gl.tuple, stage: gl.tensor, index: gl.tensor, work: WorkTile) -> None:
    work_smem, q_pipe, _kv_pipe = memory
    store_fields(work_smem.index(index % work_smem.shape[0]), work)
    producer_commit(q_pipe, stage)


@gluon.jit
def producer(memory: gl.tuple, inputs: Inputs, descs: gl.tuple, scheduling: gl.tuple, C: gl.constexpr) -> None:
    """Claims work tiles, and loads their operands in the order of use, in which K is one tile ahead of V."""
    _work_smem, q_pipe, kv_pipe = memory
    k_desc, v_desc = descs
    schedule, offsets, work_counter, sizes, kv_start, kv_len, q_start, flag = scheduling
    m_blocks = gl.cdiv(sizes[1] * C.GROUP, BLOCK_M)
    count = sizes[0] * m_blocks
    if schedule is not None:
        lanes = gl.arange(0, FEW_SEGMENTS, gl.BlockedLayout([1], [32], [4], [0]))
        count, scanned = scan_offsets(schedule, offsets, lanes, flag, (C.GROUP, 0, BLOCK_M))
    programs = count * C.KV_HEADS * inputs.splits
    program, works_produced, produced = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while program < programs:
        kv_head, split = program % C.KV_HEADS, program // C.KV_HEADS % inputs.splits
        if schedule is None:
            place = locate(program // C.KV_HEADS // inputs.splits, None, sizes, m_blocks, C.SWIZZLE)
        else:
            place = locate_packed(program // C.KV_HEADS // inputs.splits, schedule, offsets, scanned)
        batch_idx, rank, q_first, q_len, kv_first, _kv_capacity, _status = place
        start, length, position, status = valid_keys(place, kv_start, kv_len, q_start, flag)
        work = WorkTile(rank, batch_idx, kv_head, split, q_first, q_len, kv_first, start, length, status, position, 0)
        ranges = keys_of(work, rows_of(work, 0, CONSUMER_M, C.GROUP, row_layout(C.DIM)), inputs, C)

        block, first = (work, ranges, inputs), ranges.span[0]
        _load_kv(kv_pipe, produced, k_desc, block, first, C.BLOCK_D, C)
        if C.PAGE > 0:
            entries = gl.arange(0, SCAN_LANES, gl.BlockedLayout([1], [32], [4], [0]))
            table_row = _table_row(inputs, batch_idx + kv_first)
            has_gaps = find_gaps(table_row, ranges.span, inputs.pool, entries, flag, C.PAGE)
            work = WorkTile(
                rank, batch_idx, kv_head, split, q_first, q_len, kv_first, start, length, status, position, has_gaps
            )
        stage = producer_acquire(q_pipe, works_produced)
        _load_q(q_pipe, stage, inputs.q, work, C)
        _publish_work(memory, stage, works_produced, work)
        for tile in range(1, ranges.num_tiles):
            _load_kv(kv_pipe, produced + 1, k_desc, block, first + tile * C.BLOCK_N, C.BLOCK_D, C)
            _load_kv(kv_pipe, produced + 2, v_desc, block, first + (tile - 1) * C.BLOCK_N, C.BLOCK_V, C)
            produced += 2
        _load_kv(kv_pipe, produced + 1, v_desc, block, first + (ranges.num_tiles - 1) * C.BLOCK_N, C.BLOCK_V, C)

        program, works_produced, produced = programs, works_produced + 1, produced + 2
        if programs > gl.num_programs(0):
            program = gl.num_programs(0) + gl.atomic_add(work_counter, 1, sem="relaxed")
    last_stage = producer_acquire(q_pipe, works_produced)
    _publish_work(memory, last_stage, works_produced, WorkTile(-1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))


@gluon.jit
def _kv_tile(kv_pipe: Pipeline, stage: gl.tensor, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """Keys by channels, without the descriptor's axes for the batch and the head."""
    return _stage_buffer(kv_pipe, stage, WIDTH).reshape([kv_pipe.buffers.shape[2], WIDTH])


@gluon.jit
def _masked_runs(
    scores: gl.tensor, first: gl.tensor, ranges: KeyRanges, inputs: Inputs, PAGE: gl.constexpr
) -> gl.tensor:
    """As `_masked_tile`, with pages. Each run has moved back by itself, or not at all."""
    BLOCK_N: gl.constexpr = scores.shape[1]
    if (first < ranges.unmasked[0]) | (first + BLOCK_N > ranges.unmasked[1]):
        columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
        own, runs, columns = columns & 6, columns // RUN, columns % RUN & ~6
        if ranges.row_with_gaps >= 0:
            for run in gl.static_range(BLOCK_N // RUN):
                page = page_of(_table_row(inputs, ranges.row_with_gaps), first + run * RUN, ranges.span[1], PAGE)
                scores = gl.where((runs == run) & ~is_in_pool(page, inputs.pool), _gap_score(page), scores)
        for run in gl.static_range(BLOCK_N // RUN):
            origin = gl.minimum(first + run * RUN, ranges.last_first) + own
            lows = gl.maximum(ranges.bounds[0], first + run * RUN)[:, None] - origin
            highs = ranges.bounds[1][:, None] - origin
            scores = gl.where((runs != run) | ((columns >= lows) & (columns < highs)), scores, -float("inf"))
    return scores


@gluon.jit
def _masked(scores: gl.tensor, tile: gl.tensor, ranges: KeyRanges, inputs: Inputs, C: gl.constexpr) -> gl.tensor:
    if C.PAGE > 0:
        scores = _masked_runs(scores, ranges.span[0] + tile * C.BLOCK_N, ranges, inputs, C.PAGE)
    else:
        scores = _masked_tile(scores, tile, ranges)
    return scores


@gluon.jit
def _masked_tile(scores: gl.tensor, tile: gl.tensor, ranges: KeyRanges) -> gl.tensor:
    """Only a tile on an edge is masked, or one that has moved back over keys that are done."""
    BLOCK_N: gl.constexpr = scores.shape[1]
    first_new = ranges.span[0] + tile * BLOCK_N
    first = gl.minimum(first_new, ranges.last_first)
    if (first < gl.maximum(ranges.unmasked[0], first_new)) | (first + BLOCK_N > ranges.unmasked[1]):
        # Two bits of a column are its thread's. Without them it is a constant, and needs no register.
        columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))[None, :]
        origin, columns = first + (columns & 6), columns & ~6
        lows, highs = gl.maximum(ranges.bounds[0], first_new)[:, None] - origin, ranges.bounds[1][:, None] - origin
        scores = gl.where((columns >= lows) & (columns < highs), scores, -float("inf"))
    return scores


@gluon.jit
def _mainloop(
    queries: gl.shared_memory_descriptor,
    q_empty: gl.shared_memory_descriptor,
    kv_pipe: Pipeline,
    consumed: gl.tensor,
    ranges: KeyRanges,
    start: gl.tuple,
    inputs: Inputs,
    C: gl.constexpr,
) -> gl.tuple:
    """acc, row max and row sum after a block's tiles, which follow `consumed` others through the pipeline."""
    row_max, row_sum = start
    DTYPE: gl.constexpr = queries.dtype
    ACC_LAYOUT: gl.constexpr = wgmma_layout(C.BLOCK_V)
    P_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, ACC_LAYOUT, 2)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, ACC_LAYOUT)
    unused = gl.zeros([CONSUMER_M, C.BLOCK_N], gl.float32, wgmma_layout(C.BLOCK_N))
    acc = gl.zeros([CONSUMER_M, C.BLOCK_V], gl.float32, ACC_LAYOUT)

    stage = consumer_wait(kv_pipe, consumed)
    scores = warpgroup_mma(queries, _kv_tile(kv_pipe, stage, C.BLOCK_D).permute((1, 0)), unused, use_acc=False)
    mbarrier.arrive(kv_pipe.empty.index(stage))
    mbarrier.arrive(q_empty, pred=ranges.num_tiles == 1)
    scores, factor = _softcapped(scores, inputs, C.NEGATED)
    scores = _masked(scores, 0, ranges, inputs, C)
    probs, rescale, row_max, row_sum = softmax_step(scores, factor, row_max, row_sum)
    p = gl.convert_layout(probs.to(DTYPE), P_LAYOUT)
    stage = consumer_wait(kv_pipe, consumed + 1)
    for tile in range(1, ranges.num_tiles):
        keys = _kv_tile(kv_pipe, stage, C.BLOCK_D).permute((1, 0))
        qk = warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)
        v_stage = consumer_wait(kv_pipe, consumed + 2)
        pv = warpgroup_mma(p, _kv_tile(kv_pipe, v_stage, C.BLOCK_V), acc, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[qk])
        mbarrier.arrive(kv_pipe.empty.index(stage))
        mbarrier.arrive(q_empty, pred=tile == ranges.num_tiles - 1)
        scores, factor = _softcapped(scores, inputs, C.NEGATED)
        scores = _masked(scores, tile, ranges, inputs, C)
        probs, rescale, row_max, row_sum = softmax_step(scores, factor, row_max, row_sum)
        # Here, the branch in this wait keeps ptxas from moving the next one ahead of the softmax.
        stage = consumer_wait(kv_pipe, consumed + 3)
        acc, p, probs = warpgroup_mma_wait(0, deps=[pv, p, probs])
        mbarrier.arrive(kv_pipe.empty.index(v_stage))
        acc *= gl.convert_layout(rescale, ROW_LAYOUT)[:, None]
        p = gl.convert_layout(probs.to(DTYPE), P_LAYOUT)
        consumed += 2
    acc = warpgroup_mma(p, _kv_tile(kv_pipe, stage, C.BLOCK_V), acc)
    mbarrier.arrive(kv_pipe.empty.index(stage))
    return acc, gl.convert_layout(row_max, ROW_LAYOUT), gl.convert_layout(row_sum, ROW_LAYOUT)


@gluon.jit
def consumer(CONSUMER: gl.constexpr, memory: gl.tuple, inputs: Inputs, outputs: gl.tuple, C: gl.constexpr) -> None:
    work_smem, q_pipe, kv_pipe = memory
    works_consumed, consumed = gl.to_tensor(0), gl.to_tensor(0)
    stage = consumer_wait(q_pipe, works_consumed)
    work = load_work(work_smem, works_consumed)
    while work.rank >= 0:
        rows = rows_of(work, CONSUMER * CONSUMER_M, CONSUMER_M, C.GROUP, wgmma_layout(C.BLOCK_N))
        ranges = keys_of(work, rows, inputs, C)
        if CONSUMER > 0 and work.rank == 0 and (work.q_len * C.GROUP - 1) % BLOCK_M < CONSUMER * CONSUMER_M:
            # The sequence ends before this consumer's rows.
            mbarrier.arrive(q_pipe.empty.index(stage))
            for index in range(consumed, consumed + 2 * ranges.num_tiles):
                mbarrier.arrive(kv_pipe.empty.index(consumer_wait(kv_pipe, index)))
        else:
            # cp.async wrote Q through the generic proxy, and wgmma reads it through the async proxy.
            fence_async_shared()
            acc, row_max, row_sum = _mainloop(
                q_pipe.buffers.index(stage * CONSUMERS + CONSUMER), q_pipe.empty.index(stage), kv_pipe, consumed,
                ranges, initial_max_and_sum(inputs.sinks, work, rows[1]), inputs, C,
            )  # fmt: skip
            # Read again, so that the loop holds none of it in registers.
            reloaded = load_work(work_smem, works_consumed)
            # A value that is not finite reaches rows that mask it, as 0 × NaN. A row with a NaN score is NaN anyway.
            check = gl.sum(acc, axis=1)
            if gl.max(((check != check) & (row_sum == row_sum)).to(gl.int32), axis=0) > 0:
                nan_safe_loop(reloaded, CONSUMER * CONSUMER_M, inputs, outputs, C)
            else:
                epilogue((acc, row_max, row_sum), reloaded, CONSUMER * CONSUMER_M, outputs, C)
        works_consumed, consumed = works_consumed + 1, consumed + 2 * ranges.num_tiles
        stage = consumer_wait(q_pipe, works_consumed)
        work = load_work(work_smem, works_consumed)


@triton.jit
def clear_counter(counter: tl.tensor, USE_PDL: tl.constexpr) -> None:
    release_and_wait(USE_PDL)
    tl.store(counter, 0)


@gluon.jit(do_not_specialize=[*stride_names(*"qkv"), *OFFSET_NAMES, *_SIZES])
def hopper_prefill(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    work_counter: gl.tensor,  # counts the work tiles claimed after each program's first
    block_table: gl.tensor,
    pool: gl.tensor,
    table_stride: gl.tensor,
    sinks: gl.tensor,
    kv_start: gl.tensor,
    kv_len: gl.tensor,
    q_start: gl.tensor,
    schedule: gl.tensor,
    q_offsets: gl.tensor,
    kv_offsets: gl.tensor,
    sequences: gl.tensor,
    max_q_len: gl.tensor,
    max_kv_len: gl.tensor,
    out: gl.tensor,
    out_partials: gl.tensor,
    lse: gl.tensor,
    flag: gl.tensor,
    q_batch_stride: gl.tensor,
    q_stride: gl.tensor,
    q_head_stride: gl.tensor,
    k_batch_stride: gl.tensor,
    k_stride: gl.tensor,
    k_head_stride: gl.tensor,
    v_batch_stride: gl.tensor,
    v_stride: gl.tensor,
    v_head_stride: gl.tensor,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    window: gl.tensor,
    splits: gl.tensor,
    scale: float,
    softcap: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    V_DIM: gl.constexpr,
    OUT_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
    NEGATED: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_D: gl.constexpr,
    BLOCK_V: gl.constexpr,
    PAGE: gl.constexpr,
    SWIZZLE: gl.constexpr,
    KV_STAGES: gl.constexpr,
    Q_STAGES: gl.constexpr,
    CONSUMER_REGS: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    C: gl.constexpr = Constants(
        KV_HEADS, GROUP, DIM, V_DIM, OUT_DIM, CAUSAL, NEGATED, BLOCK_N, BLOCK_D, BLOCK_V, PAGE, SWIZZLE,
        q_start is not None, flag is not None,
    )  # fmt: skip
    DTYPE: gl.constexpr = q.dtype.element_ty
    # One more stage than Q: a consumer still reads its work tile after it has released Q.
    work_smem = gl.allocate_shared_memory(gl.int32, [Q_STAGES + 1, WORK_WORDS], UNSWIZZLED)
    q_smem = gl.allocate_shared_memory(
        DTYPE, [Q_STAGES * CONSUMERS, CONSUMER_M, BLOCK_D], gl.NVMMASharedLayout(128, 16)
    )
    kv_smem = gl.allocate_shared_memory(DTYPE, [KV_STAGES, 1, BLOCK_N, 1, BLOCK_D], k_desc.layout)
    memory = work_smem, new_pipeline(q_smem, Q_STAGES, 1, CONSUMERS), new_pipeline(kv_smem, KV_STAGES, 1, CONSUMERS)
    fence_async_shared()
    q = operand(q, q_batch_stride, q_stride, q_head_stride, 8)
    k = operand(k, k_batch_stride, k_stride, k_head_stride, 8)
    v = operand(v, v_batch_stride, v_stride, v_head_stride, 8)
    inputs = Inputs(q, k, v, sinks, window, splits, scale, softcap, block_table, pool, table_stride)
    outputs = out, out_partials, lse, (batch, tokens), splits
    offsets = Offsets((q_offsets, tokens, max_q_len), (kv_offsets, capacity, max_kv_len), sequences)
    scheduling = schedule, offsets, work_counter, (batch, tokens, capacity), kv_start, kv_len, q_start, flag
    release_and_wait(USE_PDL)
    gl.warp_specialize(
        [
            (consumer, (0, memory, inputs, outputs, C)),
            (consumer, (1, memory, inputs, outputs, C)),
            (producer, (memory, inputs, (k_desc, v_desc), scheduling, C)),
        ],
        [4, 4],
        [CONSUMER_REGS, 3 * LAUNCH_REGS - CONSUMERS * CONSUMER_REGS],
    )


def launch_prefill(
    config: HopperConfig,
    max_blocks: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    common: tuple[Any, ...],
    constants: dict[str, Any],
) -> None:
    """`max_blocks` counts every head and split. `common` and `constants` are what `flash_attention` takes too."""
    work_counter, num_sms = new_output(q, (1,), torch.int32), target_of(q.device).num_sms
    if max_blocks > num_sms:
        launch(clear_counter, 1, work_counter, num_warps=1, **with_pdl(q.device))
    block_d, block_v = max(tile_widths(k, v)), max(tile_widths(k, v)[1], 128)
    boxes = [(RUN.value, SLAB.value) if constants["PAGE"] else (config.block_n, n) for n in (block_d, block_v)]
    descs = [
        TensorDescriptor.from_tensor(x, [1, keys, 1, channels], TILE_LAYOUT.value)
        for x, (keys, channels) in zip((k, v), boxes, strict=True)
    ]
    launch(
        hopper_prefill, min(max_blocks, num_sms), q, k, v, *descs, work_counter, *common,
        SWIZZLE=max(config.swizzle_heads // k.shape[2], 1), KV_STAGES=config.kv_stages, Q_STAGES=config.q_stages,
        BLOCK_D=block_d, BLOCK_V=block_v, CONSUMER_REGS=config.consumer_regs,
        num_warps=4, maxnreg=LAUNCH_REGS.value, **constants,
    )  # fmt: skip
