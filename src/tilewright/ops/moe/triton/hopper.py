"""The grouped GEMMs of wide 16-bit matrices on Hopper, with warp specialisation

One program on each SM takes tiles of 128 x 256 in turn. Its producer warpgroup fills a pipeline in shared memory: B by
TMA, and A by TMA or, if its rows are gathered, by `cp.async`. Each of two consumers multiplies 64 rows of A by all of
B, and sits out a tile that has no rows for it. It keeps a tile's sums in registers, rounded to 16 bits, and gates and
stores a chunk of them in each step of the next tile, so the tensor cores do not wait.

For `out = x @ weight[e].T`, A is rows of x. With a gate, B is rows of gate over the same rows of up. For a weight's
gradient, K is an expert's rows, and both operands lie transposed. A descriptor of rows is ragged: each copy names its
own end row, past which loads give 0 and stores are dropped. So a tile never touches the next expert's rows.

This is in Gluon, which has no interpreter. Every operand suits TMA, and a gathered one is `padded`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from tilewright.ops.moe.triton.gate import Gate, apply_gate
from tilewright.ops.moe.triton.schedule import Groups
from tilewright.runtime.triton.hopper import (
    UNSWIZZLED,
    barrier,
    cp_async,
    load_fields,
    new_barriers,
    store_fields,
    tile_buffers,
    tma_load,
    tma_store,
    wgmma_layout,
)
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

# These fill the registers and the shared memory. SIDE is a consumer's rows, a step of K, and a chunk's columns.
_SIDE, _BLOCK_N, _STAGES, _GROUP_M = map(gl.constexpr, (64, 256, 4, 8))
# A stage is full once the TMA's bytes have come, and each of the producer's threads has made its copies.
_GATHER_ARRIVALS = gl.constexpr(1 + 128)
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@dataclass(frozen=True)
class Problem:
    """A kernel's constant. `m` is given for a weight's gradient, and `k` otherwise."""

    m: int | None
    n: int
    k: int | None
    transposed: bool  # the weight, or its gradient
    gate: Gate
    is_gathered: bool

    @property
    def tiles_m(self) -> int:
        return ceil_div(self.m or 0, 2 * _SIDE.value)

    @property
    def tiles_n(self) -> int:
        return ceil_div(self.n, _BLOCK_N.value)

    @property
    def runs(self) -> int:
        """Of tokens, in the window that the producer holds: one for each consumer, or if K is the rows, for a step."""
        return 2 if self.m is None else 8


@gluon.jit
def _ragged(first: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    outer, inner, row = to_ragged_indices(first, end - first, 0)
    return gl.to_tensor(outer), inner, row, column


@gluon.jit
def _find_tile(schedule: gl.tuple, tile: gl.tensor, tiles_m: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """The first and end row to load, then the tile's work: its expert, first and end of M, first column and steps."""
    table, _, row_count, _ = schedule
    tile_m, tile_n = tile // P.tiles_n, tile % P.tiles_n
    if P.tiles_n > _GROUP_M:
        # The tiles that run at once form a block, which shares both operands in L2.
        top, within = tile_m // _GROUP_M * _GROUP_M, tile % (_GROUP_M * P.tiles_n)
        height = gl.maximum(gl.minimum(tiles_m - top, _GROUP_M), 1)
        tile_m, tile_n = top + within % height, within // height
    if P.m is None:
        entry = table + 3 * tile_m
        expert, first_m, end_m = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        # A tile that no expert owns loads zeros for both operands.
        first, end, steps = first_m, gl.where(expert < 0, first_m, end_m), gl.to_tensor((P.k + _SIDE - 1) // _SIDE)
    else:
        expert, first_m, end_m = tile_m // P.tiles_m, tile_m % P.tiles_m * 2 * _SIDE, gl.to_tensor(P.m)
        first = gl.minimum(gl.maximum(gl.load(table + expert), 0), row_count).to(gl.int32)
        end = gl.minimum(gl.maximum(gl.load(table + expert + 1), first), row_count).to(gl.int32)
        # An expert with no rows takes one step, of zeros.
        steps = gl.maximum((end - first + _SIDE - 1) // _SIDE, 1)
    return first, end, expert, first_m, end_m, tile_n * (_BLOCK_N // P.gate.sides), steps


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = stage == _STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _copied(values: gl.tuple) -> gl.tuple:
    """Triton 3.6 does not carry a second name for a value through a loop."""
    copies: gl.tuple = ()
    for index in gl.static_range(len(values)):
        copies += (values[index] + 0,)
    return copies


@gluon.jit
def _load_tokens(tokens: gl.tensor, first: gl.tensor, end: gl.tensor, P: gl.constexpr) -> gl.tuple:
    """A window of them. A load returns only after the copies before it, so one in each step would stall the gather."""
    runs: gl.tuple = ()
    if tokens is not None:
        for run in gl.static_range(gl.constexpr(P.runs)):
            rows = first + _SIDE * run + gl.arange(0, _SIDE, gl.BlockedLayout([1], [32], [4], [0]))
            runs += (gl.load(tokens + rows, rows < end, -1),)
    return runs


@gluon.jit
def _load_stage(
    memory: gl.tuple,
    operands: gl.tuple,
    found: gl.tuple,
    window: gl.shared_memory_descriptor,
    step: gl.tensor,
    stage: gl.tensor,
    P: gl.constexpr,
) -> None:
    a, tokens, a_stride, b = operands
    first, end, expert, first_m, end_m, first_n, _ = found
    b_tile, full, k = memory[1].index(stage), memory[3].index(stage), step * _SIDE
    mbarrier.expect(full, 2 * _SIDE * (_BLOCK_N + (2 * _SIDE if tokens is None else 0)))
    if P.m is not None:
        tma_load(b, _ragged(first + k, end, first_n), full, b_tile)
    elif P.transposed:
        tma_load(b, [expert, k, first_n], full, b_tile)
    else:
        tma_load(b, [expert, 0, first_n, k], full, b_tile)
    for consumer in gl.static_range(2):
        a_tile, own_m = memory[0].index(2 * stage + consumer), first_m + consumer * _SIDE
        if tokens is None:
            tma_load(a, _ragged(own_m, end, k) if P.m is None else _ragged(first + k, end, own_m), full, a_tile)
        elif own_m < end_m:
            run = window.index(consumer if P.m is None else step % P.runs)
            sources, start = run.load(gl.SliceLayout(1, _GATHERED))[:, None], k if P.m is None else own_m
            columns = gl.multiple_of(start, 8) + gl.arange(0, _SIDE, gl.SliceLayout(0, _GATHERED))[None, :]
            mask = sources >= 0
            if (P.k or P.m) % _SIDE != 0:
                mask &= columns < (P.k or P.m)
            cp_async(a_tile, a + columns + sources.to(gl.uint32).to(gl.int64) * a_stride, mask)
    if tokens is not None:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _producer(memory: gl.tuple, schedule: gl.tuple, operands: gl.tuple, P: gl.constexpr, USE_PDL: gl.constexpr) -> None:
    _, _, works, full, empty = memory
    tokens, counter = operands[1], schedule[3]
    window = gl.allocate_shared_memory(gl.int32, [P.runs, _SIDE], UNSWIZZLED)
    wait_for_inputs(USE_PDL)
    tiles_m = gl.load(schedule[1]) if P.m is None else schedule[1] * P.tiles_m
    # Waiting for phase 1 of a new barrier ends at once.
    tiles, tile, stage, phase = tiles_m * P.tiles_n, gl.program_id(0), 0, 1
    found = _find_tile(schedule, gl.where(tile < tiles, tile, 0), tiles_m, P)
    runs = _load_tokens(tokens, found[0], found[1], P)
    while tile < tiles:
        steps, next_found, next_runs = found[6], _copied(found), _copied(runs)
        for step in range(steps):
            mbarrier.wait(empty.index(stage), phase)
            if step == 0:
                # The consumers get a tile's work with its first stage.
                store_fields(works.index(stage), (found[2], found[3], found[4], found[5], steps, 0, 0, 0))
                barrier()
            if tokens is not None and (step if P.m is None else step % P.runs) == 0:
                for run in gl.static_range(len(runs)):
                    window.index(run).store(runs[run])
                barrier()
                if P.m is not None:
                    runs = _load_tokens(tokens, found[0] + (step + P.runs) * _SIDE, found[1], P)
            _load_stage(memory, operands, found, window, step, stage, P)
            stage, phase = _advance(stage, phase)
            # Finding the next tile takes three trips to memory, each of which hides behind two steps.
            if step == gl.maximum(steps - 7, 0):
                if counter is not None:
                    tile = gl.atomic_add(counter, 1, sem="relaxed")
                    # Each tile adds 1. The last leaves the counter ready for another launch.
                    gl.store(counter, 0, tile == tiles - 1)
                tile += gl.num_programs(0)
            if step == gl.maximum(steps - 5, 0):
                next_found = _find_tile(schedule, gl.minimum(tile, tiles - 1), tiles_m, P)
            if step == gl.maximum(steps - 3, 0):
                next_runs = _load_tokens(tokens, next_found[0], next_found[1], P)
        found, runs = next_found, next_runs
    # Work of no steps ends the consumers.
    mbarrier.wait(empty.index(stage), phase)
    store_fields(works.index(stage), (0, 0, 0, 0, 0, 0, 0, 0))
    barrier()
    mbarrier.arrive(full.index(stage), count=1 if tokens is None else _GATHER_ARRIVALS)


@gluon.jit
def _multiply_stage(
    CONSUMER: gl.constexpr, memory: gl.tuple, stage: gl.tensor, acc: gl.tensor, ADDS: gl.constexpr, P: gl.constexpr
) -> gl.tensor:
    if P.is_gathered:
        # `cp.async` writes through the generic proxy, and wgmma reads through the async one.
        fence_async_shared()
    a, b = memory[0].index(2 * stage + CONSUMER).reshape([_SIDE, _SIDE]), memory[1].index(stage)
    if P.m is not None:
        a = a.permute((1, 0))
    if P.m is not None or P.transposed:
        b = b.reshape([_SIDE, _BLOCK_N])
    else:
        b = b.reshape([_BLOCK_N, _SIDE]).permute((1, 0))
    return warpgroup_mma(a, b, acc, use_acc=ADDS, is_async=True)


@gluon.jit
def _chunks(tile: gl.tensor) -> gl.tuple:
    if tile.shape[1] == _SIDE:
        chunks = (tile,)
    else:
        left, right = gl.split(tile.reshape(_SIDE, 2, tile.shape[1] // 2).permute(0, 2, 1))
        chunks = _chunks(left) + _chunks(right)
    return chunks


@gluon.jit
def _round(sums: gl.tensor, work: gl.tuple, bias: gl.tensor, dtype: gl.constexpr, P: gl.constexpr) -> gl.tuple:
    """The four chunks, with neighbours packed in a word, or each would take a register."""
    CODE: gl.constexpr = "cvt.rn." + ("f16" if dtype == gl.float16 else "bf16") + "x2.f32 $0, $2, $1;"
    COUNT: gl.constexpr = 4 // P.gate.sides
    INNER: gl.constexpr = P.n // P.gate.sides
    chunks = _chunks(sums)
    words: gl.tuple = ()
    for index in gl.static_range(4):
        values = chunks[index]
        if bias is not None:
            n = work[3] + index % COUNT * _SIDE + gl.arange(0, _SIDE, gl.SliceLayout(0, values.type.layout))
            biases = gl.load(bias + work[0].to(gl.int64) * P.n + index // COUNT * INNER + n, n < INNER, 0.0)
            values += biases.to(gl.float32)[None, :]
        even, odd = gl.split(values.reshape(_SIDE, _SIDE // 2, 2))
        words += (gl.inline_asm_elementwise(CODE, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1),)
    return words


@gluon.jit
def _unpack(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    even, odd = gl.inline_asm_elementwise(CODE, "=h,=h,r", [words], (gl.int16, gl.int16), is_pure=False, pack=1)
    return gl.join(even, odd).reshape(_SIDE, _SIDE).to(dtype, bitcast=True)


@gluon.jit
def _store(values: gl.tensor, desc: tma.tensor_descriptor, at: gl.tuple, buffer: gl.shared_memory_descriptor) -> None:
    """A consumer's two buffers take turns, so only the last store may still be reading."""
    tma.store_wait(1)
    barrier()
    buffer.reshape([_SIDE, _SIDE]).store(values)
    fence_async_shared()
    barrier()
    tma_store(desc, at, buffer)


@gluon.jit
def _store_next(
    CONSUMER: gl.constexpr, held: gl.tuple, work: gl.tuple, stored: gl.tensor, outputs: gl.tuple, P: gl.constexpr
) -> gl.tuple:
    """Makes one store of the first chunk: its gate and its up if they are kept, then its result, which retires it."""
    out, gates, ups, _, buffers = outputs
    GATE: gl.constexpr = P.gate
    EACH: gl.constexpr = 1 if gates is None else 1 + GATE.sides
    expert, own_m, end_m, column = work[0], work[1] + CONSUMER * _SIDE, work[2], work[3] + stored // EACH * _SIDE
    buffer, is_result = buffers.index(2 * CONSUMER + stored % 2), stored % EACH == EACH - 1
    for side in gl.static_range(EACH - 1):
        if stored % EACH == side:
            _store(_unpack(held[2 * side], out.dtype), ups if side else gates, _ragged(own_m, end_m, column), buffer)
    if is_result:
        values = _unpack(held[0], out.dtype)
        if GATE.gated or GATE.activation is not None:
            up = _unpack(held[2], out.dtype) if GATE.gated else values
            values = apply_gate(values.to(gl.float32), up.to(gl.float32), GATE).to(out.dtype)
        if P.m is None:
            _store(values, out, _ragged(own_m, end_m, column), buffer)
        elif P.transposed:
            _store(values.permute(1, 0), out, (expert, column, own_m), buffer)
        else:
            _store(values, out, (expert, own_m, column), buffer)
        held = held[1], held[1] if GATE.gated else held[2], held[3], held[3]
    return held


@gluon.jit
def _consumer(CONSUMER: gl.constexpr, memory: gl.tuple, outputs: gl.tuple, P: gl.constexpr) -> None:
    works, full, empty = memory[2:]
    STORES: gl.constexpr = 4 // P.gate.sides + (0 if outputs[1] is None else 4)
    dtype: gl.constexpr = outputs[0].dtype
    zeros = gl.zeros([_SIDE, _BLOCK_N], gl.float32, wgmma_layout(_BLOCK_N))
    stage, phase, stored, steps = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(STORES), gl.to_tensor(1)
    held_work = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    held = _round(zeros, held_work, None, dtype, P)
    while steps > 0:
        mbarrier.wait(full.index(stage), phase)
        expert, first_m, end_m, first_n, steps = load_fields(works.index(stage), 5)
        has_rows = first_m + CONSUMER * _SIDE < end_m
        # The stores that the main loop has too few steps for.
        while stored < STORES - gl.where(has_rows, steps - 1, 0):
            held = _store_next(CONSUMER, held, held_work, stored, outputs, P)
            stored += 1
        if has_rows:
            acc = _multiply_stage(CONSUMER, memory, stage, zeros, False, P)
            for _ in range(1, steps):
                last = stage + 0
                stage, phase = _advance(stage, phase)
                mbarrier.wait(full.index(stage), phase)
                acc = _multiply_stage(CONSUMER, memory, stage, acc, True, P)
                warpgroup_mma_wait(1, deps=(acc,))
                mbarrier.arrive(empty.index(last))
                if stored < STORES:
                    held = _store_next(CONSUMER, held, held_work, stored, outputs, P)
                    stored += 1
            sums = warpgroup_mma_wait(0, deps=(acc,))
            mbarrier.arrive(empty.index(stage))
            stage, phase = _advance(stage, phase)
            held_work, stored = (expert, first_m, end_m, first_n), gl.to_tensor(0)
            held = _round(sums, held_work, outputs[3], dtype, P)
        else:
            for _ in range(steps):
                mbarrier.wait(full.index(stage), phase)
                barrier()
                mbarrier.arrive(empty.index(stage))
                stage, phase = _advance(stage, phase)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["count", "row_count"])
def moe_hopper_gemm(
    table: gl.tensor,  # of tiles, or for a weight's gradient, the offsets
    count: gl.tensor,  # of the table's tiles, in memory, or of experts
    row_count: gl.tensor,
    counter: gl.tensor,  # hands out the table's tiles
    a: gl.tensor,  # a descriptor, unless it is gathered
    tokens: gl.tensor,
    a_stride: gl.tensor,
    b: tma.tensor_descriptor,
    bias: gl.tensor,
    out: tma.tensor_descriptor,
    gates: tma.tensor_descriptor,
    ups: tma.tensor_descriptor,
    P: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    if tokens is None:
        a_tiles = tile_buffers(a, 2 * _STAGES)
    else:
        a_tiles = gl.allocate_shared_memory(b.dtype, [2 * _STAGES, _SIDE, _SIDE], gl.NVMMASharedLayout(128, 16, 2))
    b_tiles, buffers = tile_buffers(b, _STAGES), tile_buffers(out, 4)
    works = gl.allocate_shared_memory(gl.int32, [_STAGES, 8], UNSWIZZLED)
    full, empty = new_barriers(_STAGES, 1 if tokens is None else _GATHER_ARRIVALS, 2)
    fence_async_shared()
    memory, schedule = (a_tiles, b_tiles, works, full, empty), (table, count, row_count, counter)
    gl.warp_specialize(
        [
            (_consumer, (0, memory, (out, gates, ups, bias, buffers), P)),
            (_consumer, (1, memory, (out, gates, ups, bias, buffers), P)),
            (_producer, (memory, schedule, (a, tokens, a_stride, b), P, USE_PDL)),
        ],
        [4, 4],
        [224, 56],
    )


def _descriptor(base: torch.Tensor, shape: Any, strides: Any, box: list[int]) -> TensorDescriptor:
    return TensorDescriptor(base, list(shape), list(strides), box, gl.NVMMASharedLayout(128, 16, len(box)))


def _rows_descriptor(x: torch.Tensor, width: int = _SIDE.value) -> TensorDescriptor:
    ragged = create_ragged_descriptor(x, [_SIDE.value, width])
    return _descriptor(x, ragged.shape, ragged.strides, ragged.block_shape)


def _stack_descriptor(stack: torch.Tensor, *box: int) -> TensorDescriptor:
    return _descriptor(stack, stack.shape, stack.stride(), [1, *box])


def _launch(
    problem: Problem, schedule: tuple[Any, ...], a: torch.Tensor, tokens: torch.Tensor | None, *others: Any
) -> None:
    source = (_rows_descriptor(a), None, None) if tokens is None else (a, tokens, a.stride(0))
    launch(
        moe_hopper_gemm, target_of(a.device).num_sms, *schedule, *source, *others,
        P=problem, num_warps=4, maxnreg=168, **with_pdl(a.device),
    )  # fmt: skip


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    groups: Groups,
    tokens: torch.Tensor | None,
    out: torch.Tensor,
    gate: Gate,
    bias: torch.Tensor | None = None,
    preact: torch.Tensor | None = None,
) -> None:
    """A weight that lies transposed takes no gate."""
    (_, n, k), is_transposed = weight.shape, weight.stride(2) != 1
    if is_transposed:
        b = _stack_descriptor(weight.mT, _SIDE.value, _BLOCK_N.value)
    else:
        b = _stack_descriptor(
            weight.unflatten(1, (gate.sides, -1)), gate.sides, _BLOCK_N.value // gate.sides, _SIDE.value
        )
    results = [out, *(() if preact is None else preact.tensor_split(gate.sides, dim=1))]
    table, totals = groups.tiles(2 * _SIDE.value, out)
    schedule = table, totals[0 if groups.is_trusted else 1], None, totals[2]
    outputs = [*map(_rows_descriptor, results), None, None][:3]
    _launch(Problem(None, n, k, is_transposed, gate, tokens is not None), schedule, x, tokens, b, bias, *outputs)


def weight_gradient(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor,
    tokens: torch.Tensor | None,
    out: torch.Tensor,
    transposed: bool,
) -> None:
    problem = Problem(a.shape[1], b.shape[1], None, transposed, Gate(), tokens is not None)
    schedule = offsets, len(out), len(b), None
    outputs = _stack_descriptor(out, _SIDE.value, _SIDE.value), None, None
    _launch(problem, schedule, a, tokens, _rows_descriptor(b, _BLOCK_N.value), None, *outputs)
