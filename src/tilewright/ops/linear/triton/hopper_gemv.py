"""y = epilogue(norm(x) · weightᵀ) in a model's decode on Hopper: up to 4 rows of bfloat16, and a `settled` weight

A decode loses its time between kernels. So this one has a program on each SM, in half of its room, and fills a pipeline
with weights while the kernel before runs in the other half. It does that a stage at a time, since a burst would delay
that kernel's own few loads by microseconds. Two programs of one launch must not share an SM, or all the rest would wait
for them. So a launch with a norm takes over half of the registers, and any other over half of the shared memory.

A program takes a run of tiles of 16 rows, and a producer warp loads windows of them as in `hopper_gemm.py`. The
consumer's warps split K. A step of K keeps its x in registers, and goes through all the tiles of a *pass*, whose sums
lie side by side in the columns that so few rows leave spare. Warps meet at the end of a pass.

One row of x multiplies integer codes as they are, read as subnormals, with x scaled up by 2^75 to meet them. Each
thread of a quad has two columns of the MMA to itself, with zeros for the others' K, so it gets its own groups' sums.

This is in Gluon, which has no interpreter. x times the norm's weight is rounded to bfloat16.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright.ops.linear.triton.epilogue import Epilogue, bias_and_activate
from tilewright.ops.linear.triton.hopper_gemm import (
    Part,
    Plane,
    Tiling,
    as_operand,
    doubling,
    group_layout,
    linear_layout,
    load_windows,
    mma_layout,
    part_at,
    plane_at,
    planes_of,
    read_words,
    tile_parts,
    unstack,
)
from tilewright.quant.triton.decode import SCALED_DOWN, half_scales
from tilewright.quant.triton.pairs import decode_words, quad_of
from tilewright.quant.weight import Rows
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.hopper import new_barriers, tile_buffers
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.ptxas import EVICT_FIRST, edit_ptx, hint_evict_first
from tilewright.spec import ceil_div, clamp, next_power_of_two

_SCALED_UP = gl.constexpr(75)
_EVICT_FIRST = gl.constexpr(EVICT_FIRST)
_WARPS = 8
# With more shared memory than this, two programs do not fit on an SM.
_HALF_BYTES = 113 << 10
_MOST_STAGES = 12


class Config(NamedTuple):
    steps: int  # of 128 along K, for each warp in a stage
    pass_tiles: int
    registers: int  # of a thread, at launch. The producer's warpgroup then hands most of its own to the consumer
    shared_kb: int
    in_flight: int  # stages, once the pipeline has been filled
    lead: int  # the next kernel is launched so many stages before this one's last load
    evicts: bool  # its weights leave L2 first. The windows of a packed weight share sectors, which should stay


@launch_rule("triton.hopper_gemv")
def config(block_m: int, k: int, bits: int, is_normed: bool) -> Config:
    steps, is_dense = 2 if bits <= 6 and -k % 2048 < 1024 else 1, bits > 8
    registers, shared_kb = (88, 110) if is_normed else (80, 116)
    return Config(steps, min(32 // block_m, 16), registers, shared_kb, 3, lead=1 if is_dense else 2, evicts=is_dense)


@dataclass(frozen=True)
class Work:
    """The kernel's other constants."""

    block_m: int
    pass_tiles: int
    pair: int  # 2 if tiles of gate and up take turns
    activation: str | None
    in_flight: int
    lead: int
    evicts: bool
    padding: int  # of shared memory, in barriers


@gluon.constexpr_function
def _stage_bytes(part: Part, tiling: Tiling) -> int:
    return 64 * sum(plane.window for plane in planes_of(part.layout, tiling.groups) if plane)


@gluon.constexpr_function
def _is_exact(part: Part, work: Work) -> bool:
    return work.block_m == 1 and part.layout.has_integer_codes


@gluon.constexpr_function
def _staged_layout(tiling: Tiling, block_m: int) -> Any:
    """For x in lines of 128 bytes, in an order whose swizzle keeps the threads on different banks."""

    def place(row: int, group: int) -> list[int]:
        return [(group // 4 * block_m + row % block_m) * 2 + group // 2 % 2, group % 2 * 32]

    return linear_layout(tiling, [tiling.groups // 2 * block_m, 64], place, [[0, at] for at in doubling(1, 32)], 8)


@gluon.constexpr_function
def _columns_layout(tiling: Tiling, block_m: int) -> Any:
    """For x as `(copies, rows, K)`, which fill an MMA's 8 columns."""

    def place(row: int, group: int) -> list[int]:
        return [row // block_m, row % block_m, 32 * group]

    own = [[0, 0, at] for at in doubling(1, 32)]
    return linear_layout(tiling, [8 // block_m, block_m, 32 * tiling.groups], place, own, 8)


@gluon.constexpr_function
def _dense_layout(tiling: Tiling) -> Any:
    """A quad's threads take turns at 16 bytes, since whole groups would put them on the same banks."""
    own = [[0, at] for at in (1, 2, 4, 32, 64)]
    return linear_layout(
        tiling, [16, 32 * tiling.groups], lambda row, group: [row, group // 4 * 128 + group % 4 * 8], own
    )


@gluon.jit
def _in_turns(rows: gl.tensor) -> gl.tensor:
    """Reorders K so that a thread's values in `_dense_layout` are a group."""
    return rows.reshape(rows.shape[0], rows.shape[1] // 128, 4, 4, 8).permute(0, 1, 3, 2, 4).reshape(rows.shape)


@gluon.constexpr_function
def _staged_halves_layout(tiling: Tiling) -> Any:
    """For one row of x, as words in lines of 128 bytes. Odd columns of the MMA take the groups' second halves."""

    def place(row: int, group: int) -> list[int]:
        return [group // 2, group % 2 * 16 + row % 2 * 8]

    return linear_layout(tiling, [tiling.groups // 2, 32], place, [[0, at] for at in doubling(1, 8)], 8)


@gluon.constexpr_function
def _halves_layout(tiling: Tiling) -> Any:
    return linear_layout(tiling, [4, 2, tiling.groups], lambda row, group: [row // 2, row % 2, group], [], 8)


@gluon.constexpr_function
def _register_layout(tiling: Tiling) -> Any:
    """For one register of an MMA's operand, by 8 rows and by groups."""
    return linear_layout(tiling, [8, tiling.groups], lambda row, group: [row, group], [], 8)


@gluon.constexpr_function
def _output_layout(tiling: Tiling, work: Work, terms: int, pair: int) -> Any:
    """For `(terms, rows of x, columns)`. A thread has all the terms of its sums, of gate and of up."""
    columns = 16 * work.pass_tiles // work.pair
    lanes, warps = min(columns, 32), min(max(columns // 32, 1), tiling.warps_k)
    return gl.BlockedLayout([terms, 1, pair], [1, 32 // lanes, lanes], [1, tiling.warps_k // warps, warps], [2, 1, 0])


@gluon.jit
def _producer(
    memory: gl.tuple, descs: gl.tuple, run: gl.tuple, PART: gl.constexpr, W: gl.constexpr, T: gl.constexpr
) -> None:
    windows, full, empty = memory
    index = 0
    if W.evicts:
        gl.inline_asm_elementwise(_EVICT_FIRST, "=r", [], gl.int32, is_pure=False, pack=1)
    for first in range(run[0], run[1], W.pass_tiles):
        for step in range(gl.cdiv(PART.layout.groups, T.groups)):
            for tile in range(first, gl.minimum(first + W.pass_tiles, run[1])):
                stage, row = index % T.stages, tile // W.pair * 16 + tile % W.pair * (PART.rows // 2)
                # Waiting for phase 1 of a new barrier ends at once.
                mbarrier.wait(empty.index(stage), index // T.stages & 1 ^ 1)
                landed = index - gl.where(index < T.stages, 1, min(W.in_flight, T.stages))
                if landed >= 0:
                    mbarrier.wait(full.index(landed % T.stages), landed // T.stages & 1)
                mbarrier.expect(full.index(stage), _stage_bytes(PART, T))
                load_windows(windows, stage, descs, row, step, full.index(stage), PART, T)
                index += 1


@gluon.jit
def _unpacked(words: gl.tensor) -> gl.tensor:
    """Rows of pairs of bfloat16, in float32. Triton would carry each of a pair through a loop in its own register."""
    both = gl.join(words << 16, words & -0x10000).to(gl.float32, bitcast=True)
    return both.reshape(words.shape[0], 2 * words.shape[1])


@gluon.jit
def _share_rows(values: gl.tensor, T: gl.constexpr) -> gl.tensor:
    """A step of x, as each warp's B operand."""
    M: gl.constexpr = values.shape[0]
    lines = values.to(gl.bfloat16).reshape(M, T.groups // 4, 2, 64).permute(1, 0, 2, 3).reshape(T.groups // 2 * M, 64)
    staged = gl.allocate_shared_memory(gl.bfloat16, lines.shape, gl.SwizzledSharedLayout(8, 1, 8, [1, 0]), lines)
    rows = staged.load(_staged_layout(T, M)).reshape(T.groups // 4, M, 2, 64).permute(1, 0, 2, 3).reshape(values.shape)
    rows = gl.convert_layout(rows, gl.SliceLayout(0, _columns_layout(T, M)), assert_trivial=True)
    return as_operand(rows[None, :, :].broadcast_to(8 // M, M, 32 * T.groups).reshape(8, 32 * T.groups), 1, T)


@gluon.jit
def _mma(a: gl.tuple, b: gl.tuple, c: gl.tuple) -> gl.tuple:
    """One instruction, by its registers. `c` is rows 0 to 7 and 8 to 15 of a thread's two columns."""
    return gl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", a + b + c, (gl.float32,) * 4, is_pure=True, pack=1,
    )  # fmt: skip


@gluon.jit
def _as_registers(values: gl.tensor, T: gl.constexpr) -> gl.tuple:
    """A tile's rows 0 to 7, and 8 to 15."""
    lower, upper = gl.split(values.reshape(2, 8, T.groups).permute(1, 2, 0))
    REGISTER: gl.constexpr = _register_layout(T)
    return gl.convert_layout(lower, REGISTER, assert_trivial=True), gl.convert_layout(
        upper, REGISTER, assert_trivial=True
    )


@gluon.jit
def _as_tile(lower: gl.tensor, upper: gl.tensor, T: gl.constexpr) -> gl.tensor:
    tile = gl.join(lower, upper).permute(2, 0, 1).reshape(16, T.groups)
    return gl.convert_layout(tile, group_layout(T), assert_trivial=True)


@gluon.jit
def _share_row(values: gl.tensor, T: gl.constexpr) -> gl.tuple:
    """For `_exact_dots`: the B operands of a half group's four quads, and the sum of each half."""
    REGISTER: gl.constexpr = _register_layout(T)
    # A quad's pairs are its bytes 0 and 2, then 1 and 3.
    first, second = gl.split((values * 2.0**_SCALED_UP).reshape(8 * T.groups, 2, 2).permute(0, 2, 1))
    words = gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [first, second], gl.int32, is_pure=True, pack=1
    ).reshape(T.groups // 2, 32)
    staged = gl.allocate_shared_memory(gl.int32, words.shape, gl.SwizzledSharedLayout(4, 1, 8, [1, 0]), words)
    halves = unstack(staged.load(_staged_halves_layout(T)).reshape(T.groups, 2, 8).permute(1, 0, 2))
    columns, groups = gl.arange(0, 8, gl.SliceLayout(1, REGISTER)), gl.arange(0, T.groups, gl.SliceLayout(0, REGISTER))
    pairs: gl.tuple = ()
    for index in gl.static_range(8):
        pair = gl.convert_layout(halves[index], gl.SliceLayout(0, _halves_layout(T)), assert_trivial=True)
        pair = pair[None, :, :].broadcast_to(4, 2, T.groups).reshape(8, T.groups)
        pair = gl.convert_layout(pair, REGISTER, assert_trivial=True)
        pairs += (gl.where(columns[:, None] // 2 == groups[None, :] % 4, pair, 0),)
    ones, zeros = gl.full([8, T.groups], 0x10001, gl.int32, REGISTER), gl.full([8, T.groups], 0, gl.float32, REGISTER)
    sums = zeros, zeros, zeros, zeros
    for quad in gl.static_range(4):
        sums = _mma((ones, ones, ones, ones), (pairs[2 * quad], pairs[2 * quad + 1]), sums)
    return pairs, (_as_tile(sums[0], sums[0], T), _as_tile(sums[1], sums[1], T))


@gluon.jit
def _exact_dots(tile: gl.tuple, operand: gl.tuple, LAYOUT: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Each warp's Σ x * weight for each row, times 2^(_SCALED_UP - 133)."""
    codes, sub_scales, scales, groups = tile
    pairs, input_sums = operand
    zeros = gl.full([8, T.groups], 0, gl.float32, _register_layout(T))
    dots: gl.tuple = ()
    for half in gl.static_range(2):
        sums = zeros, zeros, zeros, zeros
        for index in gl.static_range(4):
            quad = quad_of(codes, 4 * half + index, LAYOUT)
            if LAYOUT.bits == 4:
                odd = codes[index] >> 8 & 0x000F000F << 4 * half
            else:
                odd = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4341;", "=r,r", [quad], gl.uint32, True, 1)
            weights = _as_registers(quad & 0x00FF00FF, T) + _as_registers(odd, T)
            sums = _mma(weights, (pairs[2 * index], pairs[2 * index + 1]), sums)
        # Upper nibbles are not moved down.
        dots += (_as_tile(sums[half], sums[2 + half], T) * (1 / 16 if half and LAYOUT.bits == 4 else 1.0),)
    if not LAYOUT.halves_differ:
        dots, input_sums = (dots[0] + dots[1],), (input_sums[0] + input_sums[1],)
    scaled: gl.tuple = ()
    for half in gl.static_range(len(dots)):
        scale, shift = half_scales(sub_scales, scales, groups, half, LAYOUT)
        offset = shift * input_sums[half]
        scaled += (scale * dots[half] - offset if LAYOUT.has_min else scale * (dots[half] - offset),)
    terms = scaled[0] + scaled[1] if LAYOUT.halves_differ else scaled[0]
    totals = gl.sum(gl.sum(terms.reshape(16, T.steps, T.warps_k, 4), axis=1), axis=2).permute(1, 0)
    return gl.convert_layout(totals, gl.SliceLayout(2, mma_layout(T)))[:, :, None]


@gluon.jit
def _dots(
    windows: gl.tuple,
    stage: gl.tensor,
    step: gl.tensor,
    operand: gl.tuple,
    PART: gl.constexpr,
    W: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """Each warp's sums for a stage, repeated for every tile of a pass."""
    LAYOUT: gl.constexpr = PART.layout
    if _is_exact(PART, W):
        sums = _exact_dots(read_words(windows, stage, step * T.groups, PART, T), operand, LAYOUT, T)
    else:
        if LAYOUT.is_dense:
            weights = _in_turns(windows[0].index(stage).load(_dense_layout(T)))
        else:
            codes, sub_scales, scales, groups = read_words(windows, stage, step * T.groups, PART, T)
            weights = decode_words(codes, sub_scales, scales, groups, LAYOUT, gl.bfloat16)
        sums = mma_v2(as_operand(weights, 0, T), operand, gl.full([T.warps_k, 16, 8], 0, gl.float32, mma_layout(T)))
        WIDTH: gl.constexpr = W.pass_tiles * W.block_m
        sums = (
            sums.reshape(T.warps_k, 16, 1, 8).broadcast_to(T.warps_k, 16, WIDTH // 8, 8).reshape(T.warps_k, 16, WIDTH)
        )
        sums = gl.convert_layout(sums, mma_layout(T), assert_trivial=True)
    return sums


@gluon.jit
def _add_warps(acc: gl.tensor, OUTPUT: gl.constexpr, W: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """A pass's sums as `(rows of x, columns)`, and those of up."""
    acc = acc.reshape(T.warps_k, 16, W.pass_tiles // W.pair, W.pair, W.block_m).permute(0, 4, 2, 1, 3)
    acc = acc.reshape(T.warps_k, W.block_m, 16 * W.pass_tiles)
    sums = gl.sum(gl.convert_layout(acc, _output_layout(T, W, T.warps_k, W.pair)), axis=0)
    up = sums
    if W.pair == 2:
        sums, up = gl.split(sums.reshape(W.block_m, 8 * W.pass_tiles, 2))
    return gl.convert_layout(sums, OUTPUT), gl.convert_layout(up, OUTPUT)


@gluon.jit
def _consumer(
    memory: gl.tuple, inputs: gl.tuple, outputs: gl.tuple, run: gl.tuple,
    PART: gl.constexpr, W: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    windows, full, empty = memory
    x, M, gain, eps, weight_offset = inputs
    y, bias, residual, residual_stride, scale, y_stride, first_column = outputs
    # x and the gain are read as words.
    K: gl.constexpr = 16 * PART.layout.groups
    BLOCK_K: gl.constexpr = 16 * T.groups
    STEPS: gl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    LOADED: gl.constexpr = gl.BlockedLayout([1, 2 * T.steps], [1, 32], [1, T.warps_k], [1, 0])
    LAYOUT: gl.constexpr = PART.layout
    MMA: gl.constexpr = mma_layout(T)
    OUTPUT: gl.constexpr = gl.SliceLayout(0, _output_layout(T, W, 1, 1))
    OUTPUTS: gl.constexpr = PART.rows // W.pair
    ACTIVATION: gl.constexpr = W.activation
    UNIT: gl.constexpr = 133 - _SCALED_UP if _is_exact(PART, W) else 0 if LAYOUT.is_dense else SCALED_DOWN
    k = gl.arange(0, BLOCK_K, gl.SliceLayout(0, LOADED))[None, :]
    x_rows = gl.arange(0, W.block_m, gl.SliceLayout(1, LOADED))[:, None]
    # Over half of the rows always exist.
    in_rows = (x_rows < M) | (x_rows <= W.block_m // 2)
    x = x.to(gl.pointer_type(gl.int32))
    if gain is not None:
        gain = gain.to(gl.pointer_type(gl.int32))
        gains = gl.load(gain + k, k < K, 0)
    rows = gl.arange(0, W.block_m, gl.SliceLayout(1, OUTPUT)).to(gl.int64)[:, None]
    own = gl.arange(0, 16 * W.pass_tiles // W.pair, gl.SliceLayout(0, OUTPUT))[None, :]
    owners = gl.arange(0, W.pass_tiles * W.block_m, gl.SliceLayout(0, gl.SliceLayout(1, MMA))) // W.block_m
    until_release = gl.maximum((run[1] - run[0]) * STEPS - T.stages - W.lead, 0)
    # `lora` counts on a bare matmul to wait before it releases the next kernel.
    IS_BARE: gl.constexpr = eps is None and residual is None
    if not IS_BARE and until_release == 0:
        gdc_launch_dependents()
    gdc_wait()
    words = gl.load(x + k + x_rows * K, in_rows & (k < K), 0, cache_modifier=".cg")
    if IS_BARE and until_release == 0:
        gdc_launch_dependents()

    used, stage, phase = -1, 0, 0
    for first in tl.range(run[0], run[1], W.pass_tiles, disable_licm=True):
        tiles = gl.minimum(run[1] - first, W.pass_tiles)
        columns = first // W.pair * 16 + own
        in_columns = (columns < OUTPUTS) & (own < tiles // W.pair * 16)
        columns, mask = columns + first_column + PART.first_row, in_columns & (rows < M)
        if residual is not None:
            addend = gl.load(residual + rows * residual_stride + columns, mask, 0.0, cache_modifier=".cg")
        acc = gl.full([T.warps_k, 16, W.pass_tiles * W.block_m], 0, gl.float32, MMA)
        squares = gl.sum(_unpacked(0 * words).reshape(W.block_m, 32 * T.warps_k, 4 * T.steps), axis=2)
        for step in tl.range(STEPS, disable_licm=True):
            values = _unpacked(words)
            if eps is not None:
                squares += gl.sum((values * values).reshape(W.block_m, 32 * T.warps_k, 4 * T.steps), axis=2)
            if gain is not None:
                values *= gl.convert_layout(_unpacked(gains), values.type.layout) + weight_offset
            if LAYOUT.is_dense:
                values = _in_turns(values)
            operand = _share_row(values, T) if _is_exact(PART, W) else _share_rows(values, T)
            if STEPS > 1:
                # The next step's, which after the last is the next pass's first.
                later = gl.where(step + 1 < STEPS, step + 1, 0) * BLOCK_K
                words = gl.load(x + later + k + x_rows * K, in_rows & (later + k < K), 0, cache_modifier=".cg")
                if gain is not None:
                    gains = gl.load(gain + later + k, later + k < K, 0)
            for tile in range(tiles):
                # The last stage is given back only now that its words have been used, so the fence finds them read.
                fence_async_shared()
                mbarrier.arrive(empty.index(gl.maximum(used, 0)), pred=used >= 0)
                mbarrier.wait(full.index(stage), phase)
                sums = _dots(windows, stage, step, operand, PART, W, T)
                acc = gl.where(owners[None, None, :] == tile, acc + sums, acc)
                used, stage, until_release = stage, stage + 1, until_release - 1
                if stage == T.stages:
                    stage, phase = 0, phase ^ 1
                if until_release == 0:
                    gdc_launch_dependents()

        result, up = _add_warps(acc, OUTPUT, W, T)
        factor = gl.to_tensor(2.0**UNIT)
        if eps is not None:
            inverse_rms = gl.rsqrt(gl.sum(squares, axis=1) / (2 * K) + eps)
            factor *= gl.convert_layout(inverse_rms, gl.SliceLayout(1, OUTPUT))[:, None]
        result, up = result * factor, up * factor
        result = bias_and_activate(result, up, columns, in_columns, bias, OUTPUTS, W.pair == 2, ACTIVATION) * scale
        if residual is not None:
            result += addend.to(gl.float32)
        store_float(y + rows * y_stride + columns, result, mask)


@gluon.jit
def _multiply_part(
    descs: gl.tuple,
    operands: gl.tuple,
    program: gl.tensor,
    programs: gl.tensor,
    PART: gl.constexpr,
    W: gl.constexpr,
    T: gl.constexpr,
) -> None:
    inputs, outputs = operands
    windows: gl.tuple = ()
    for index in gl.static_range(4):
        windows += (windows[0] if plane_at(PART, T, index) is None else tile_buffers(descs[index], T.stages),)
    full, empty = new_barriers(T.stages, 1, 1, W.padding)
    fence_async_shared()
    UNITS: gl.constexpr = PART.end_tile - PART.first_tile
    run = program * UNITS // programs * W.pair, (program + 1) * UNITS // programs * W.pair
    memory = windows, full, empty
    gl.warp_specialize(
        [(_consumer, (memory, inputs, outputs, run, PART, W, T)), (_producer, (memory, descs, run, PART, W, T))],
        [1],
        [32 if PART.layout.is_dense else 24],
    )


@edit_ptx(hint_evict_first)
@gluon.jit(do_not_specialize=["M", "first_column", "first_programs"])
def hopper_gemv(
    y: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    residual_stride: gl.tensor,
    scale: float,
    y_stride: gl.tensor,
    first_column: gl.tensor,
    x: gl.tensor,
    M: gl.tensor,
    gain: gl.tensor,
    eps: gl.tensor,
    weight_offset: float,
    first_programs: gl.tensor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,
    sub_scales: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    next_low: tma.tensor_descriptor,  # of a second part, if any
    next_high: tma.tensor_descriptor,
    next_sub_scales: tma.tensor_descriptor,
    next_scales: tma.tensor_descriptor,
    W: gl.constexpr,
    PARTS: gl.constexpr,
    T: gl.constexpr,
    NEXT_T: gl.constexpr,
) -> None:
    inputs = x, M, gain, eps, weight_offset
    operands = inputs, (y, bias, residual, residual_stride, scale, y_stride, first_column)
    program = gl.program_id(0)
    if next_low is None or program < first_programs:
        _multiply_part((low, high, sub_scales, scales), operands, program, first_programs, part_at(PARTS, 0), W, T)
    else:
        planes, programs = (next_low, next_high, next_sub_scales, next_scales), gl.num_programs(0) - first_programs
        _multiply_part(planes, operands, program - first_programs, programs, part_at(PARTS, 1), W, NEXT_T)


def _descriptor(weight: Rows, plane: Plane | None) -> TensorDescriptor | None:
    """A swizzle would cut a wide window into boxes of 128 bytes, which load more slowly."""
    if plane is None:
        return None
    words, box = weight.words[:, plane.start : plane.end], plane.window
    swizzle = 4 * box if 4 < box <= 32 else 0
    if weight.format.element.is_dense:
        words, box = words.view(torch.bfloat16), 2 * box
    layout = gl.NVMMASharedLayout(swizzle, 8 * words.element_size(), 2)
    return TensorDescriptor(words, list(words.shape), list(words.stride()), [16, box], layout)


def multiply(
    x: torch.Tensor,
    parts: list[Rows],
    epilogue: Epilogue,
    first_column: int,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
) -> None:
    """One launch for one or two `parts`, as `quantized.suits_hopper_gemv` allows. There is a norm if `eps` is given."""
    m, k, pair, sms = x.numel() // x.shape[-1], x.shape[-1], 1 + epilogue.gated, target_of(x.device).num_sms
    block_m, tiled = next_power_of_two(m), tile_parts(parts, k, 16 * pair)
    bits = max(part.format.bits for part in parts)
    steps, pass_tiles, registers, shared_kb, in_flight, lead, evicts = config(block_m, k, bits, eps is not None)
    # Each part has programs of its own.
    counts = [part.end_tile - part.first_tile for part in tiled.each]
    longest = ceil_div(tiled.tiles, sms - len(parts) + 1)
    first_programs = ceil_div(counts[0], longest) if len(parts) > 1 else 0
    programs = first_programs + min(counts[-1], sms - first_programs)
    pass_tiles = clamp(next_power_of_two(longest * pair), 8 // block_m, pass_tiles)

    tiling = Tiling(8, 1, _WARPS, steps, warpgroups=0, registers=registers, warm_stages=0, stages=0)
    # For a step of x, and later for the warps' sums.
    scratch = 64 * block_m * max(tiling.groups, _WARPS * pass_tiles)
    room, sizes = 1024 * shared_kb - scratch - 512, [_stage_bytes(part, tiling) for part in tiled.each]
    tilings = [replace(tiling, stages=min(room // size, _MOST_STAGES)) for size in sizes]
    used = scratch + max(size * each.stages for size, each in zip(sizes, tilings, strict=True))
    padding = max(_HALF_BYTES - used, 0) // 8 if 1024 * shared_kb > _HALF_BYTES else 0
    planes = [
        _descriptor(weight, plane)
        for weight, part in zip(parts, tiled.each, strict=True)
        for plane in planes_of(part.layout, tiling.groups)
    ]
    launch(
        hopper_gemv, programs,
        *epilogue.arguments(), epilogue.y.shape[-1], first_column, x, m, gain, eps, weight_offset,
        first_programs or programs, *planes, *[None] * (8 - len(planes)),
        W=Work(block_m, pass_tiles, pair, epilogue.activation, in_flight, lead, evicts, padding),
        PARTS=tiled, T=tilings[0], NEXT_T=tilings[-1], num_warps=_WARPS, maxnreg=registers, launch_pdl=True,
    )  # fmt: skip
