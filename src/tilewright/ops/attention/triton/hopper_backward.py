"""The backward pass for dense batches of long 16-bit sequences on Hopper, with warp specialisation and TMA.

The formulas are those of backward.py. The kernel is persistent, and a work tile is a block of one head's keys. Its
*steps* each take TILE queries of one head, from the last queries to the first. Scores are transposed, so that the left
operands of dk and dv are in registers. One warp, the producer, claims work tiles and loads their operands.

Up to 128 channels, this is a single pass of five matmuls. Each of two consumer warpgroups has TILE keys, and leaves
its dS in shared memory. They take turns to multiply a step's whole dS by K, one step later, so that neither waits for
the other. A writer warp for each then adds that term to dq's sums (dq_sums.py) by TMA. It first waits until the cell
has the terms of all earlier keys, so the bits repeat. That cannot deadlock, however few programs run at once:
work tiles are claimed in the order of their keys, so a writer only ever waits for a program that has started.

With 256 channels, one accumulator fills a warpgroup's registers. So the consumers share TILE keys: one makes P and dv,
and the other dS and dk. `attention_dq` has run before.

A NaN may have come through a mask, as 0 × NaN. So it only sets a flag, and backward.py's kernels then start again.
"""

from typing import Any, NamedTuple

import torch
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

from tilewright.ops.attention.triton.config import HopperBackwardConfig
from tilewright.ops.attention.triton.dq_sums import CLAIMED, SAW_NAN, TERMS, TILE, cell_of, finish_cells, prepare_cells
from tilewright.ops.attention.triton.hopper_pipeline import (
    LAUNCH_REGS,
    TILE_LAYOUT,
    WORK_WORDS,
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    producer_commit,
    tma_add,
)
from tilewright.ops.attention.triton.schedule import valid_keys
from tilewright.ops.attention.triton.tiles import apply_softcap
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.hopper import (
    UNSWIZZLED,
    barrier,
    cp_async,
    load_fields,
    store_fields,
    tma_load,
    tma_store,
    wgmma_layout,
)
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.ptxas import always_constant_descriptors, edit_ptx
from tilewright.spec import ceil_div

# A cell's sums are rows of this many numbers, which is the swizzle's width.
_SUMS_WIDTH = gl.constexpr(32)


class Constants(NamedTuple):
    KV_HEADS: gl.constexpr
    GROUP: gl.constexpr
    QK_DIM: gl.constexpr
    OUT_DIM: gl.constexpr
    CAUSAL: gl.constexpr
    BLOCK_N: gl.constexpr
    BLOCK_D: gl.constexpr


class Inputs(NamedTuple):
    counters: gl.tensor
    batch: gl.tensor
    tokens: gl.tensor
    capacity: gl.tensor
    window: gl.tensor
    scale: gl.tensor
    softcap: gl.tensor


class Memory(NamedTuple):
    work: gl.shared_memory_descriptor
    k: Pipeline  # of one stage, which also guards `work` and `v`
    v: gl.shared_memory_descriptor
    q: Pipeline
    lses: gl.shared_memory_descriptor  # go with q
    dout: Pipeline
    deltas: gl.shared_memory_descriptor  # go with dout
    scores: Pipeline  # dS for dq, or with 256 channels, P for dk
    dq: Pipeline  # a stage for each consumer; unused with 256 channels


class WorkTile(NamedTuple):
    """After the last, `steps` is -1."""

    steps: gl.tensor
    last_tile: gl.tensor  # of queries
    batch_idx: gl.tensor
    kv_head: gl.tensor
    first_key: gl.tensor
    start: gl.tensor
    length: gl.tensor
    position: gl.tensor


_FIELDS = gl.constexpr(len(WorkTile._fields))


@gluon.jit
def _claim(inputs: Inputs, ranges: gl.tuple, band: gl.tensor, C: gl.constexpr) -> WorkTile:
    """The blocks of `band` heads are interleaved. Those of the first keys, which have the most work, start first."""
    kv_start, kv_len, q_start, flag = ranges
    ticket, heads = gl.atomic_add(inputs.counters + CLAIMED, 1, sem="relaxed"), inputs.batch * C.KV_HEADS
    blocks = gl.cdiv(inputs.capacity, C.BLOCK_N)
    is_past, ticket = ticket >= heads * blocks, gl.minimum(ticket, heads * blocks - 1)
    # A band with fewer heads comes first. As the last, its longest blocks would leave SMs idle.
    next_head = heads - (heads - 1 - ticket // blocks) // band * band
    first_head = gl.maximum(next_head - band, 0)
    members, within = next_head - first_head, ticket - first_head * blocks
    head, first_key = first_head + within % members, within // members * C.BLOCK_N
    place = head // C.KV_HEADS, 0, 0, inputs.tokens, 0, inputs.capacity, 1 + 0 * head
    start, length, position, status = valid_keys(place, kv_start, kv_len, q_start, flag)
    if flag is not None:
        gl.store(inputs.counters + SAW_NAN, 1, mask=status < 0)
    first, last = gl.maximum(first_key, start), gl.minimum(first_key + C.BLOCK_N, length) - 1
    low, high = 0, inputs.tokens
    if C.CAUSAL:
        low = gl.maximum(first - position, 0)
        if inputs.window is not None:
            high = gl.minimum(last - position + inputs.window, high)
    steps = gl.where((first <= last) & (low < high), (gl.cdiv(high, TILE) - low // TILE) * C.GROUP, 0)
    steps, last_tile = gl.where(is_past, -1, steps), (high - 1) // TILE
    return WorkTile(steps, last_tile, head // C.KV_HEADS, head % C.KV_HEADS, first_key, start, length, position)


@gluon.jit
def _await_work(memory: Memory, index: gl.tensor) -> WorkTile:
    consumer_wait(memory.k, index)
    return WorkTile(*load_fields(memory.work, _FIELDS))


@gluon.jit
def _queries_of(work: WorkTile, step: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """Their tile and their head."""
    tiles, member = (step.to(gl.uint32) // GROUP).to(gl.int32), (step.to(gl.uint32) % GROUP).to(gl.int32)
    return work.last_tile - tiles, work.kv_head * GROUP + member


@gluon.jit
def _load_queries(
    pipe: Pipeline, stats_smem: gl.shared_memory_descriptor, index: gl.tensor, sources: gl.tuple, place: gl.tuple
) -> None:
    """A tile of q or dout, and a number for each row. Rows past the last are zeros, which add nothing to dk and dv."""
    descriptor, stats, exists = sources
    stage = producer_acquire(pipe, index)
    full = pipe.full.index(stage)
    cp_async(stats_smem.index(stage), stats, mask=exists)
    async_copy.mbarrier_arrive(full)
    barrier()
    mbarrier.expect(full, 2 * TILE * pipe.buffers.shape[4])
    tma_load(descriptor, place, full, pipe.buffers.index(stage))


@gluon.jit
def producer(
    memory: Memory,
    descs: gl.tuple,
    row_stats: gl.tensor,
    ranges: gl.tuple,
    band: gl.tensor,
    inputs: Inputs,
    C: gl.constexpr,
) -> None:
    q_desc, k_desc, v_desc, dout_desc = descs
    lanes, kv_full = gl.arange(0, TILE, gl.BlockedLayout([1], [32], [1], [0])), memory.k.full.index(0)
    works, done = gl.to_tensor(0), gl.to_tensor(0)
    work = _claim(inputs, ranges, band, C)
    while work.steps >= 0:
        store_fields(memory.work, work)
        barrier()
        mbarrier.expect(kv_full, 4 * C.BLOCK_N * C.BLOCK_D)
        for part in gl.static_range(C.BLOCK_N // TILE):
            keys = work.batch_idx, work.first_key + part * TILE, work.kv_head, 0
            tma_load(k_desc, keys, kv_full, memory.k.buffers.index(part))
            tma_load(v_desc, keys, kv_full, memory.v.index(part))
        for step in range(work.steps):
            tile, head = _queries_of(work, step, C.GROUP)
            row = (work.batch_idx * (C.KV_HEADS * C.GROUP) + head).to(gl.int64) * inputs.tokens + tile * TILE
            lses, exists = row_stats + 2 * row + 2 * lanes, lanes < inputs.tokens - tile * TILE
            queries = work.batch_idx, tile * TILE, head, 0
            # dout's stage is the first to be released.
            _load_queries(memory.dout, memory.deltas, done + step, (dout_desc, lses + 1, exists), queries)
            _load_queries(memory.q, memory.lses, done + step, (q_desc, lses, exists), queries)
        works, done = works + 1, done + work.steps
        producer_acquire(memory.k, works)
        work = _claim(inputs, ranges, band, C)
    store_fields(memory.work, work)
    producer_commit(memory.k, 0)


@gluon.jit
def _await_terms(counter: gl.tensor, count: gl.tensor) -> None:
    """Only lengths that change under a running kernel could withhold a term. Then it stops, with an error."""
    gl.inline_asm_elementwise(
        """{ .reg .pred is_early, is_lost; .reg .b32 polls; mov.b32 polls, 0;
        again: add.s32 polls, polls, 1; setp.eq.s32 is_lost, polls, 0x4000000; @is_lost trap;
        ld.acquire.gpu.global.b32 $0, [$1]; setp.lt.s32 is_early, $0, $2; @is_early bra again;
        fence.proxy.async.global; }""",
        "=&r,l,r", [counter, count], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def _count_term(counter: gl.tensor) -> None:
    """Once TMA has written it. Triton 3.6 can wait only until it has been read."""
    gl.inline_asm_elementwise(
        """{ .reg .pred is_first; cp.async.bulk.wait_group 0; fence.proxy.async.global; bar.warp.sync -1;
        mov.b32 $0, %laneid; setp.eq.s32 is_first, $0, 0; @is_first red.release.gpu.global.add.s32 [$1], 1; }""",
        "=&r,l", [counter], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def writer(
    CONSUMER: gl.constexpr, memory: Memory, sums_desc: tma.tensor_descriptor, inputs: Inputs, C: gl.constexpr
) -> None:
    term = memory.dq.buffers.index(CONSUMER)
    works, done = gl.to_tensor(0), gl.to_tensor(0)
    work = _await_work(memory, works)
    while work.steps >= 0:
        consumer_release(memory.k, 0)
        for step in range((done + CONSUMER) & 1, work.steps, 2):
            tile, head = _queries_of(work, step, C.GROUP)
            cell, first_seen = cell_of(work.batch_idx, head, tile, inputs.tokens, C.KV_HEADS * C.GROUP), work.start
            if inputs.window is not None:
                first_seen = gl.maximum(work.position + tile * TILE - inputs.window + 1, first_seen)
            # `_claim` gives this cell to each block from that of the first key that it sees.
            earlier = work.first_key // C.BLOCK_N - first_seen // C.BLOCK_N
            _await_terms(inputs.counters + TERMS + cell, earlier)
            consumer_wait(memory.dq, done + step)
            if earlier == 0:
                tma_store(sums_desc, [cell, 0, 0], term)
            else:
                tma_add(sums_desc, [cell, 0, 0], term)
            tma.store_wait(0)
            consumer_release(memory.dq, CONSUMER)
            _count_term(inputs.counters + TERMS + cell)
        works, done = works + 1, done + work.steps
        work = _await_work(memory, works)


@gluon.jit
def _tile(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    """Without the descriptor's axes for the batch and the head."""
    return buffers.index(index).reshape([TILE, buffers.shape[4]])


@gluon.jit
def _start_dots(keys: gl.shared_memory_descriptor, queries: gl.shared_memory_descriptor) -> gl.tensor:
    """K Qᵀ, or V doutᵀ."""
    unused = gl.zeros([TILE, TILE], gl.float32, wgmma_layout(TILE))
    return warpgroup_mma(keys, queries.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _by_query(stats: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.tensor:
    return stats.index(stage).load(gl.SliceLayout(0, wgmma_layout(TILE)))[None, :]


@gluon.jit
def _left_operand(tile: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(tile.to(right.dtype), gl.DotOperandLayout(0, wgmma_layout(right.shape[1]), 2))


@gluon.jit
def _probabilities(
    scores: gl.tensor,
    lses: gl.tensor,
    work: WorkTile,
    first_key: gl.tensor,
    step: gl.tensor,
    inputs: Inputs,
    C: gl.constexpr,
) -> gl.tuple:
    """P, and the factor that takes dP - delta to dS. Only a tile on an edge is masked."""
    scores, factor = apply_softcap(scores, inputs.scale, inputs.softcap)
    probs = gl.exp2(scores * factor - lses)
    # How far the first query stands past the first key.
    lead = work.position - first_key + _queries_of(work, step, C.GROUP)[0] * TILE
    is_edge = (first_key < work.start) | (first_key + TILE > work.length)
    if C.CAUSAL:
        is_edge |= lead < TILE - 1
    if inputs.window is not None:
        is_edge |= lead + TILE > inputs.window
    if is_edge:
        keys = gl.arange(0, TILE, gl.SliceLayout(1, scores.type.layout))[:, None]
        # Two bits of a column are its thread's. Without them it is a constant, and needs no register.
        columns = gl.arange(0, TILE, gl.SliceLayout(0, scores.type.layout))[None, :]
        lows, columns = keys - lead - (columns & 6) if C.CAUSAL else 0, columns & ~6
        is_valid = (keys >= work.start - first_key) & (keys < work.length - first_key)
        keep = columns >= gl.where(is_valid, lows, TILE)
        if inputs.window is not None:
            keep &= columns < lows + inputs.window
        probs = gl.where(keep, probs, 0.0)
    return probs, probs if inputs.softcap is None else probs * (1 - scores * scores)


@gluon.jit
def _store_keys(
    gradient: gl.tensor,
    acc: gl.tensor,
    work: WorkTile,
    first_key: gl.tensor,
    inputs: Inputs,
    DIM: gl.constexpr,
    C: gl.constexpr,
) -> None:
    key = first_key + gl.arange(0, TILE, gl.SliceLayout(1, acc.type.layout))
    channels = gl.arange(0, C.BLOCK_D, gl.SliceLayout(0, acc.type.layout))[None, :]
    at = ((work.batch_idx.to(gl.int64) * inputs.capacity + key) * C.KV_HEADS + work.kv_head) * DIM
    exists, check = key < inputs.capacity, gl.sum(acc, axis=1)
    gl.store(gradient + at[:, None] + channels, acc, mask=exists[:, None] & (channels < DIM))
    gl.store(inputs.counters + SAW_NAN + 0 * key, 1, mask=exists & (check != check))


@gluon.jit
def _dq_term(CONSUMER: gl.constexpr, memory: Memory, index: gl.tensor, BLOCK_D: gl.constexpr) -> None:
    """Hands dS K of the `index`th step to this consumer's writer."""
    consumer_wait(memory.scores, index)
    dq = gl.zeros([TILE, BLOCK_D], gl.float32, wgmma_layout(BLOCK_D))
    for part in gl.static_range(2):
        dscores = memory.scores.buffers.index(2 * CONSUMER + part).permute((1, 0))
        dq = warpgroup_mma(dscores, _tile(memory.k.buffers, part), dq, use_acc=part > 0, is_async=True)
    dq = warpgroup_mma_wait(0, deps=[dq])
    consumer_release(memory.scores, CONSUMER)
    producer_acquire(memory.dq, index)
    # Each thread stores four numbers side by side, so no banks conflict.
    by_thread = dq.reshape([4, 2, 8, BLOCK_D // 8, 4, 2]).permute((3, 0, 2, 4, 1, 5))
    term = memory.dq.buffers.index(CONSUMER)
    term.store(by_thread.reshape(term.shape))
    fence_async_shared()
    producer_commit(memory.dq, CONSUMER)


@gluon.jit
def consumer(CONSUMER: gl.constexpr, memory: Memory, outputs: gl.tuple, inputs: Inputs, C: gl.constexpr) -> None:
    works, done = gl.to_tensor(0), gl.to_tensor(0)
    work = _await_work(memory, works)
    while work.steps >= 0:
        first_key = work.first_key + CONSUMER * TILE
        dk = gl.zeros([TILE, C.BLOCK_D], gl.float32, wgmma_layout(C.BLOCK_D))
        dv = gl.zeros([TILE, C.BLOCK_D], gl.float32, wgmma_layout(C.BLOCK_D))
        for step in range(work.steps):
            index = done + step
            stage = consumer_wait(memory.dout, index)
            consumer_wait(memory.q, index)
            queries, douts = _tile(memory.q.buffers, stage), _tile(memory.dout.buffers, stage)
            scores = _start_dots(_tile(memory.k.buffers, CONSUMER), queries)
            dprobs = _start_dots(_tile(memory.v, CONSUMER), douts)
            lses = _by_query(memory.lses, stage)
            scores = warpgroup_mma_wait(1, deps=[scores])
            probs, slopes = _probabilities(scores, lses, work, first_key, step, inputs, C)
            deltas, p = _by_query(memory.deltas, stage), _left_operand(probs, douts)
            next_dv = warpgroup_mma(p, douts, dv, is_async=True)
            dscores = (slopes * (warpgroup_mma_wait(1, deps=[dprobs]) - deltas)).to(queries.dtype)
            ds = _left_operand(dscores, queries)
            next_dk = warpgroup_mma(ds, queries, dk, is_async=True)
            slot = producer_acquire(memory.scores, index)
            memory.scores.buffers.index(2 * slot + CONSUMER).store(dscores)
            fence_async_shared()
            producer_commit(memory.scores, slot)
            dk, dv, p, ds = warpgroup_mma_wait(0, deps=[next_dk, next_dv, p, ds])
            consumer_release(memory.dout, stage)
            mbarrier.arrive(memory.q.empty.index(stage))
            if (step > 0) & ((index - 1) % 2 == CONSUMER):
                _dq_term(CONSUMER, memory, index - 1, C.BLOCK_D)
        works, done = works + 1, done + work.steps
        if (work.steps > 0) & ((done - 1) % 2 == CONSUMER):
            _dq_term(CONSUMER, memory, done - 1, C.BLOCK_D)
        # Read again, so that the loop holds less in registers.
        work = WorkTile(*load_fields(memory.work, _FIELDS))
        consumer_release(memory.k, 0)
        _store_keys(outputs[0], dk * inputs.scale, work, first_key, inputs, C.QK_DIM, C)
        _store_keys(outputs[1], dv, work, first_key, inputs, C.OUT_DIM, C)
        work = _await_work(memory, works)


@gluon.jit
def _dv_step(
    dv: gl.tensor, memory: Memory, work: WorkTile, step: gl.tensor, index: gl.tensor, inputs: Inputs, C: gl.constexpr
) -> gl.tensor:
    stage = consumer_wait(memory.q, index)
    scores = _start_dots(_tile(memory.k.buffers, 0), _tile(memory.q.buffers, stage))
    lses = _by_query(memory.lses, stage)
    scores = warpgroup_mma_wait(0, deps=[scores])
    consumer_release(memory.q, stage)
    douts = _tile(memory.dout.buffers, consumer_wait(memory.dout, index))
    probs, slopes = _probabilities(scores, lses, work, work.first_key, step, inputs, C)
    p = _left_operand(probs, douts)
    next_dv = warpgroup_mma(p, douts, dv, is_async=True)
    slot = producer_acquire(memory.scores, index)
    memory.scores.buffers.index(slot).store(slopes)
    producer_commit(memory.scores, slot)
    dv, p = warpgroup_mma_wait(0, deps=[next_dv, p])
    consumer_release(memory.dout, stage)
    return dv


@gluon.jit
def _dk_step(dk: gl.tensor, memory: Memory, index: gl.tensor) -> gl.tensor:
    stage = consumer_wait(memory.dout, index)
    dprobs = _start_dots(_tile(memory.v, 0), _tile(memory.dout.buffers, stage))
    deltas = _by_query(memory.deltas, stage)
    dprobs = warpgroup_mma_wait(0, deps=[dprobs])
    consumer_release(memory.dout, stage)
    queries = _tile(memory.q.buffers, consumer_wait(memory.q, index))
    slot = consumer_wait(memory.scores, index)
    ds = _left_operand((dprobs - deltas) * memory.scores.buffers.index(slot).load(wgmma_layout(TILE)), queries)
    next_dk = warpgroup_mma(ds, queries, dk, is_async=True)
    consumer_release(memory.scores, slot)
    dk, ds = warpgroup_mma_wait(0, deps=[next_dk, ds])
    consumer_release(memory.q, stage)
    return dk


@gluon.jit
def wide_consumer(IS_DK: gl.constexpr, memory: Memory, gradient: gl.tensor, inputs: Inputs, C: gl.constexpr) -> None:
    works, done = gl.to_tensor(0), gl.to_tensor(0)
    work = _await_work(memory, works)
    while work.steps >= 0:
        acc = gl.zeros([TILE, C.BLOCK_D], gl.float32, wgmma_layout(C.BLOCK_D))
        for step in range(work.steps):
            index = done + step
            acc = _dk_step(acc, memory, index) if IS_DK else _dv_step(acc, memory, work, step, index, inputs, C)
        consumer_release(memory.k, 0)
        if IS_DK:
            acc *= inputs.scale
        _store_keys(gradient, acc, work, work.first_key, inputs, C.QK_DIM if IS_DK else C.OUT_DIM, C)
        works, done = works + 1, done + work.steps
        work = _await_work(memory, works)


@edit_ptx(always_constant_descriptors)
@gluon.jit(do_not_specialize=["band", "batch", "tokens", "capacity", "window"])
def hopper_backward(
    dk: gl.tensor,
    dv: gl.tensor,
    q_desc: tma.tensor_descriptor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    dout_desc: tma.tensor_descriptor,
    sums_desc: tma.tensor_descriptor,  # None with 256 channels
    counters: gl.tensor,
    band: gl.tensor,
    row_stats: gl.tensor,
    kv_start: gl.tensor,
    kv_len: gl.tensor,
    q_start: gl.tensor,
    flag: gl.tensor,
    batch: gl.tensor,
    tokens: gl.tensor,
    capacity: gl.tensor,
    window: gl.tensor,
    scale: float,
    softcap: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    QK_DIM: gl.constexpr,
    OUT_DIM: gl.constexpr,
    CAUSAL: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_D: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMER_REGS: gl.constexpr,
) -> None:
    C: gl.constexpr = Constants(KV_HEADS, GROUP, QK_DIM, OUT_DIM, CAUSAL, BLOCK_N, BLOCK_D)
    DTYPE: gl.constexpr = dk.dtype.element_ty
    SPARE_REGS: gl.constexpr = 3 * LAUNCH_REGS - 2 * CONSUMER_REGS
    k = gl.allocate_shared_memory(DTYPE, [BLOCK_N // TILE, 1, TILE, 1, BLOCK_D], TILE_LAYOUT)
    v = gl.allocate_shared_memory(DTYPE, [BLOCK_N // TILE, 1, TILE, 1, BLOCK_D], TILE_LAYOUT)
    q = gl.allocate_shared_memory(DTYPE, [STAGES, 1, TILE, 1, BLOCK_D], TILE_LAYOUT)
    dout = gl.allocate_shared_memory(DTYPE, [STAGES, 1, TILE, 1, BLOCK_D], TILE_LAYOUT)
    if sums_desc is None:
        scores = gl.allocate_shared_memory(gl.float32, [2, TILE, TILE], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
        dq = scores
    else:
        scores = gl.allocate_shared_memory(DTYPE, [4, TILE, TILE], gl.NVMMASharedLayout(128, 16))
        dq = gl.allocate_shared_memory(gl.float32, [2, 1, TILE * BLOCK_D // _SUMS_WIDTH, _SUMS_WIDTH], sums_desc.layout)
    memory = Memory(
        gl.allocate_shared_memory(gl.int32, [WORK_WORDS], UNSWIZZLED),
        new_pipeline(k, 1, 1, 2 if sums_desc is None else 4), v,
        new_pipeline(q, STAGES, 1, 2), gl.allocate_shared_memory(gl.float32, [STAGES, TILE], UNSWIZZLED),
        new_pipeline(dout, STAGES, 1, 2), gl.allocate_shared_memory(gl.float32, [STAGES, TILE], UNSWIZZLED),
        new_pipeline(scores, 2, BLOCK_N // TILE, 1), new_pipeline(dq, 2, 1, 1),
    )  # fmt: skip
    fence_async_shared()
    inputs = Inputs(counters, batch, tokens, capacity, window, scale, softcap)
    descs, ranges = (q_desc, k_desc, v_desc, dout_desc), (kv_start, kv_len, q_start, flag)
    if sums_desc is None:
        gl.warp_specialize(
            [
                (wide_consumer, (False, memory, dv, inputs, C)),
                (wide_consumer, (True, memory, dk, inputs, C)),
                (producer, (memory, descs, row_stats, ranges, band, inputs, C)),
            ],
            [4, 1],
            [CONSUMER_REGS, SPARE_REGS],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (0, memory, (dk, dv), inputs, C)),
                (consumer, (1, memory, (dk, dv), inputs, C)),
                (producer, (memory, descs, row_stats, ranges, band, inputs, C)),
                (writer, (0, memory, sums_desc, inputs, C)),
                (writer, (1, memory, sums_desc, inputs, C)),
            ],
            [4, 1, 1, 1],
            [CONSUMER_REGS, SPARE_REGS, SPARE_REGS, SPARE_REGS],
        )


def _launch(
    config: HopperBackwardConfig,
    gradients: tuple[torch.Tensor, ...],
    operands: tuple[torch.Tensor, ...],
    scratch: tuple[TensorDescriptor | None, torch.Tensor],
    problem: tuple[Any, ...],
    causal: bool,
) -> None:
    dq, dk, dv = gradients
    batch, capacity, kv_heads, dim = dk.shape
    box = [1, TILE.value, 1, config.block_d]
    descs = [TensorDescriptor.from_tensor(x, box, TILE_LAYOUT.value) for x in operands]
    launch(
        hopper_backward, min(batch * kv_heads * ceil_div(capacity, config.block_n), target_of(dk.device).num_sms),
        dk, dv, *descs, *scratch, config.band, *problem,
        KV_HEADS=kv_heads, GROUP=dq.shape[2] // kv_heads, QK_DIM=dim, OUT_DIM=dv.shape[3], CAUSAL=causal,
        BLOCK_N=config.block_n, BLOCK_D=config.block_d, STAGES=config.stages,
        CONSUMER_REGS=config.consumer_regs, num_warps=4, maxnreg=LAUNCH_REGS.value,
    )  # fmt: skip


def launch_single_pass(
    config: HopperBackwardConfig,
    gradients: tuple[torch.Tensor, ...],
    operands: tuple[torch.Tensor, ...],
    results: tuple[torch.Tensor | None, ...],
    problem: tuple[Any, ...],
    causal: bool,
) -> torch.Tensor:
    """Fills dq, dk, dv and `row_stats`, and returns the counters, of which the first flags a NaN.

    The `operands` are q, k, v and dout, and the `results` out, lse and dlse. `problem` is the kernel's last arguments.
    """
    (dq, _dk, dv), dout, (row_stats, *_, scale, _softcap) = gradients, operands[3], problem
    batch, tokens, heads, dim = dq.shape
    cells = batch * heads * ceil_div(tokens, TILE.value)
    box = TILE.value * config.block_d // _SUMS_WIDTH.value, _SUMS_WIDTH.value
    counters, sums = new_output(dq, (TERMS.value + cells,), torch.int32), new_output(row_stats, (cells, *box))
    sums_desc = TensorDescriptor.from_tensor(sums, [1, *box], gl.NVMMASharedLayout(128, 32, rank=3))
    launch(
        prepare_cells, cells, row_stats, counters, *results, dout, *dout.stride()[:3], tokens,
        HEADS=heads, OUT_DIM=dv.shape[3], BLOCK_D=config.block_d,
    )  # fmt: skip
    _launch(config, gradients, operands, (sums_desc, counters), problem, causal)
    launch(finish_cells, cells, dq, sums, counters, tokens, scale, HEADS=heads, QK_DIM=dim, BLOCK_D=config.block_d)
    return counters


def launch_dkdv(
    config: HopperBackwardConfig,
    gradients: tuple[torch.Tensor, ...],
    operands: tuple[torch.Tensor, ...],
    problem: tuple[Any, ...],
    causal: bool,
) -> torch.Tensor:
    """As `launch_single_pass`, with 256 channels, for dk and dv alone."""
    counters = new_output(gradients[0], (TERMS.value,), torch.int32).zero_()
    _launch(config, gradients, operands, (None, counters), problem, causal)
    return counters
