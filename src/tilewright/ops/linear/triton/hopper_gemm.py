"""y = epilogue(norm(x) · weightᵀ) for a 16-bit x and a quantised weight, on Hopper, with warp specialisation and TMA

Plain loads of a tile touch a cache line for each row of each plane, and on Hopper that takes longer than memory does.
So a producer warp moves a window of each plane, and of x, into a pipeline in shared memory. Consumers decode whole
groups from it into the MMA's A operand, with K in the order of `quantized_gemm.py`. A consumer's tile has two *sides*:
rows of gate and the same rows of up, or else two runs of rows.

For a few rows, one consumer's warps split K as well as the weight's rows, and use `mma.sync`, which takes x from
registers in any order. That is one launch, norm and all. For more rows, a consumer is a warpgroup that uses wgmma, on
an x that a first launch has normalised and permuted. Each waits for its wgmmas, and another decodes meanwhile.

This is in Gluon, which has no interpreter. K is a multiple of 128, and the weight starts at a multiple of 16 bytes.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewright.ops.linear.triton.epilogue import Epilogue, store_output
from tilewright.ops.linear.triton.quantized_gemm import BLOCK_K, add_splits
from tilewright.quant.triton.decode import SCALED_DOWN, Layout, layout_of
from tilewright.quant.triton.pairs import decode_words
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.hopper import tile_buffers, tma_load, wgmma_layout
from tilewright.runtime.triton.launch import Target, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    block_m: int
    warps_n: int  # of a consumer, each with 16 rows of each side
    warps_k: int
    steps: int  # of 128 along K, for each warp in a stage
    warpgroups: int  # consumers that use wgmma, or 0 for one that uses mma.sync
    registers: int  # of a thread, at launch. The producer's warpgroup then hands most of its own to the consumers
    warm_stages: int  # loaded and dropped while the kernel before still runs, which brings them into L2
    pipeline_kb: int  # with the registers, this sets how many programs share an SM
    split_k: int


@launch_rule("triton.hopper_gemm")
def config(block_m: int, tiles_m: int, n: int, k: int, is_normed: bool, target: Target) -> Config:
    is_wide = n >= 96 * target.num_sms
    if block_m <= 16:
        warps, warm_stages = (4, 2) if is_wide else (1, 8), 2 if k <= 8192 else 0
        return Config(block_m, *warps, 1, 0, registers=80, warm_stages=warm_stages, pipeline_kb=110, split_k=1)
    if block_m == 32 and n <= 32 * target.num_sms and not is_normed:
        # One wave, and one launch in place of three.
        return Config(block_m, 1, 8, 1, 0, registers=168, warm_stages=0, pipeline_kb=190, split_k=1)
    if block_m <= 64:
        split_k = clamp(2 * target.num_sms // ceil_div(n, 128), 1, ceil_div(k, 512))
        steps, pipeline_kb = (2, 102) if block_m == 32 and is_wide else (1, 94)
        return Config(block_m, 4, 1, steps, 1, registers=128, warm_stages=0, pipeline_kb=pipeline_kb, split_k=split_k)
    split_k = clamp(target.num_sms // (tiles_m * ceil_div(n, 256)), 1, ceil_div(k, 512))
    return Config(block_m, 4, 1, 1, 2, registers=168, warm_stages=0, pipeline_kb=192, split_k=split_k)


@dataclass(frozen=True)
class Tiling:
    """What a kernel needs of a `Config`, as one constant."""

    block_m: int
    warps_n: int
    warps_k: int
    steps: int
    warpgroups: int
    registers: int
    warm_stages: int
    stages: int

    @property
    def consumers(self) -> int:
        return max(self.warpgroups, 1)

    @property
    def side_rows(self) -> int:
        return 16 * self.warps_n

    @property
    def groups(self) -> int:
        """Of a row, in a stage."""
        return 4 * self.warps_k * self.steps


@dataclass(frozen=True)
class Part:
    """Rows of one format, which have tiles of their own."""

    layout: Layout
    rows: int
    first_row: int
    first_tile: int
    end_tile: int


@dataclass(frozen=True)
class Parts:
    """A kernel's constant. Triton 3.6 takes no plain tuple of dataclasses."""

    each: tuple[Part, ...]
    rows: int
    tiles: int


def tile_parts(weight: list[Rows], k: int, block_n: int) -> Parts:
    each, rows, tiles = [], 0, 0
    for words, format in weight:
        each.append(Part(layout_of(format, k), len(words), rows, tiles, tiles + ceil_div(len(words), block_n)))
        rows, tiles = rows + len(words), each[-1].end_tile
    return Parts(tuple(each), rows, tiles)


@gluon.constexpr_function
def part_at(parts: Parts, index: int) -> Part:
    return parts.each[index]


@dataclass(frozen=True)
class Ending:
    """The epilogue's constants."""

    gated: bool
    activation: str | None
    n: int


@dataclass(frozen=True)
class Plane:
    """A plane of a row, in words. Each `share` groups of a stage have `count` words."""

    start: int
    end: int
    count: int
    share: int
    window: int  # that TMA moves for a stage, which is at least 16 bytes


@gluon.constexpr_function
def planes_of(layout: Layout, groups: int) -> list[Plane | None]:
    """Low, high, sub-scales and scales."""
    starts = 0, layout.high, layout.sub_scales, layout.scales, layout.row_words
    low_words = layout.high // layout.groups
    high_words = 0 if layout.kind == "table" else layout.bits - low_words
    entries = (layout.sub_entries, layout.scale_entries)
    sizes = [(low_words, 1), (high_words, 1), *((min(e.bits, 1), 32 // (e.bits or 32) << e.shift) for e in entries)]
    return [
        Plane(start, end, count, share, max(groups * count // share, 4)) if count else None
        for start, end, (count, share) in zip(starts[:-1], starts[1:], sizes, strict=True)
    ]


@gluon.constexpr_function
def plane_at(part: Part, tiling: Tiling, index: int) -> Plane | None:
    return planes_of(part.layout, tiling.groups)[index]


@gluon.constexpr_function
def doubling(start: int, stop: int) -> list[int]:
    return [start << bit for bit in range((stop // start).bit_length() - 1)]


@gluon.constexpr_function
def linear_layout(tiling: Tiling, shape: list[int], place: Any, own: list[list[int]], rows: int = 0) -> Any:
    """Gives a thread whole groups as an MMA would, with the registers `own` for each.

    `place` maps a row and a group to an index of `shape`. With `rows`, they are x's, which all warps need.
    """
    more_rows = doubling(8, rows or 16)
    registers = [(row, 0) for row in more_rows] + [(0, group) for group in doubling(4 * tiling.warps_k, tiling.groups)]
    lanes = [(0, 1), (0, 2), (1, 0), (2, 0), (4, 0)]
    warps = [(0 if rows else row, 0) for row in doubling(16, tiling.side_rows)]
    warps += [(0, group) for group in doubling(4, 4 * tiling.warps_k)]
    registers, lanes, warps = ([place(*basis) for basis in bases] for bases in (registers, lanes, warps))
    return gl.DistributedLinearLayout(own + registers, lanes, warps, [], shape)


@gluon.constexpr_function
def group_layout(tiling: Tiling) -> Any:
    return linear_layout(tiling, [tiling.side_rows, tiling.groups], lambda row, group: [row, group], [])


@gluon.constexpr_function
def _window_layout(tiling: Tiling, plane: Plane) -> Any:
    """For a window, with one more axis for the groups that share a word."""
    share = min(plane.share, tiling.groups)
    words = doubling(1, plane.count) + doubling(tiling.groups * plane.count // share, plane.window)

    def place(row: int, group: int) -> list[int]:
        return [row, group // share * plane.count, group % share]

    return linear_layout(tiling, [tiling.side_rows, plane.window, share], place, [[0, word, 0] for word in words])


@gluon.constexpr_function
def _input_layout(tiling: Tiling) -> Any:
    """For x as `(steps, rows, 2, 64)`, a shape in which its swizzle keeps the threads on different banks."""

    def place(row: int, group: int) -> list[int]:
        return [group // 4, row, group // 2 % 2, group % 2 * 32]

    own = [[0, 0, 0, each] for each in doubling(1, 32)]
    return linear_layout(tiling, [tiling.groups // 4, tiling.block_m, 2, 64], place, own, tiling.block_m)


@gluon.constexpr_function
def _gain_layout(tiling: Tiling) -> Any:
    own = [[0, each] for each in doubling(1, 32)]
    shape = [tiling.block_m, 32 * tiling.groups]
    return linear_layout(tiling, shape, lambda row, group: [row, 32 * group], own, tiling.block_m)


@gluon.constexpr_function
def mma_layout(tiling: Tiling) -> Any:
    if tiling.warpgroups:
        return wgmma_layout(tiling.block_m)
    return gl.NVMMADistributedLayout([2, 0], [tiling.warps_k, tiling.warps_n, 1], [1, 16, 8])


@gluon.constexpr_function
def _result_layout(tiling: Tiling) -> Any:
    """For a side as `(warps along K, its rows, x's rows)`. A thread has all the terms of its sums."""
    warps = tiling.warps_n * tiling.warps_k
    width = max(min(tiling.side_rows * tiling.block_m // (32 * warps), 8), 1)
    lanes = tiling.side_rows // width
    return gl.BlockedLayout(
        [tiling.warps_k, width, 1], [1, min(lanes, 32), max(32 // lanes, 1)], [1, 1, warps], [1, 2, 0]
    )


@gluon.jit
def unstack(words: gl.tensor) -> gl.tuple:
    """The slices along the last of three axes."""
    if words.shape[2] == 1:
        slices = (words.reshape(words.shape[0], words.shape[1]),)
    else:
        lower, upper = gl.split(
            words.reshape(words.shape[0], words.shape[1], 2, words.shape[2] // 2).permute(0, 1, 3, 2)
        )
        slices = unstack(lower) + unstack(upper)
    return slices


@gluon.jit
def _read(
    window: gl.shared_memory_descriptor, first_group: gl.tensor, PLANE: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """Each group's words of a plane."""
    LAYOUT: gl.constexpr = _window_layout(T, PLANE)
    SHARE: gl.constexpr = min(PLANE.share, T.groups)
    # The window may be wider than a stage needs.
    STAGES: gl.constexpr = PLANE.window * SHARE // (T.groups * PLANE.count)
    words = window.load(gl.SliceLayout(2, LAYOUT))[:, :, None].broadcast_to(T.side_rows, PLANE.window, SHARE)
    words = words.reshape(T.side_rows, STAGES, T.groups, PLANE.count).permute(0, 2, 3, 1)
    choices = unstack(words.reshape(T.side_rows, T.groups, PLANE.count * STAGES))
    stage = first_group // max(PLANE.share, T.groups) % STAGES
    result: gl.tuple = ()
    for index in gl.static_range(gl.constexpr(PLANE.count)):
        word = gl.convert_layout(choices[index * STAGES], group_layout(T), assert_trivial=True)
        for other in gl.static_range(1, STAGES):
            choice = gl.convert_layout(choices[index * STAGES + other], group_layout(T), assert_trivial=True)
            word = gl.where(stage == other, choice, word)
        result += (word,)
    return result


@gluon.jit
def read_words(
    windows: gl.tuple, slot: gl.tensor, first_group: gl.tensor, PART: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """A side's words of codes, of sub-scales and of scales in a stage, and each one's group."""
    codes: gl.tuple = ()
    for index in gl.static_range(2):
        if plane_at(PART, T, index) is not None:
            words = _read(windows[index].index(slot), first_group, plane_at(PART, T, index), T)
            for word in gl.static_range(len(words)):
                codes += (words[word].to(gl.uint32, bitcast=True),)
    scales = _read(windows[3].index(slot), first_group, plane_at(PART, T, 3), T)[0]
    sub_scales = scales
    if plane_at(PART, T, 2) is not None:
        sub_scales = _read(windows[2].index(slot), first_group, plane_at(PART, T, 2), T)[0]
    groups = first_group + gl.arange(0, T.groups, gl.SliceLayout(0, group_layout(T)))[None, :]
    LAYOUT: gl.constexpr = PART.layout
    if LAYOUT.groups % T.groups != 0:
        # x is 0 past a row's end, but the padding there may read as NaN.
        scales = gl.where(groups < LAYOUT.groups, scales, 0)
    return codes, sub_scales, scales, groups.broadcast_to(T.side_rows, T.groups)


@gluon.jit
def _decode(
    windows: gl.tuple, slot: gl.tensor, first_group: gl.tensor, dtype: gl.constexpr, PART: gl.constexpr, T: gl.constexpr
) -> gl.tensor:
    codes, sub_scales, scales, groups = read_words(windows, slot, first_group, PART, T)
    LAYOUT: gl.constexpr = PART.layout
    return decode_words(codes, sub_scales, scales, groups, LAYOUT, dtype)


@gluon.jit
def as_operand(values: gl.tensor, INDEX: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """Rows of a stage, with K in the order in which an MMA holds it. No value leaves its thread."""
    ROWS: gl.constexpr = values.shape[0]
    values = values.reshape(ROWS, T.steps, T.warps_k, 4, 16, 2).permute(2, 0, 1, 4, 3, 5)
    if T.warpgroups > 0:
        values = values.reshape(ROWS, 128 * T.steps)
    else:
        values = values.reshape(T.warps_k, ROWS, 128 * T.steps).permute(0, 1 + INDEX, 2 - INDEX)
    return gl.convert_layout(values, gl.DotOperandLayout(INDEX, mma_layout(T), 2), assert_trivial=True)


@gluon.jit
def load_windows(
    windows: gl.tuple, slot: gl.tensor, descs: gl.tuple, row: gl.tensor, step: gl.tensor,
    full: gl.shared_memory_descriptor, PART: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """A side's window of each plane, from a multiple of 16 bytes. A dense plane's descriptor counts half words."""
    for index in gl.static_range(4):
        if plane_at(PART, T, index) is not None:
            word = step * (T.groups * plane_at(PART, T, index).count) // plane_at(PART, T, index).share // 4 * 4
            tma_load(descs[index], [row, word * (1 + PART.layout.is_dense)], full, windows[index].index(slot))


@gluon.jit
def _load_stage(
    memory: gl.tuple,
    descs: gl.tuple,
    work: gl.tuple,
    step: gl.tensor,
    stage: gl.tensor,
    full: gl.shared_memory_descriptor,
    GATED: gl.constexpr,
    PART: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Boxes that are out of bounds give zeros, and count their bytes like any other."""
    inputs, windows = memory[0], memory[1]
    x_desc, plane_descs = descs
    first_row, first_column = work[0], work[1]
    mbarrier.expect(full, _stage_bytes(PART, T))
    for slot in gl.static_range(2 * T.consumers):
        row = first_column + (slot // 2 * T.side_rows + slot % 2 * (PART.rows // 2) if GATED else slot * T.side_rows)
        load_windows(windows, stage * 2 * T.consumers + slot, plane_descs, row, step, full, PART, T)
    if T.warpgroups > 0:
        tma_load(x_desc, [first_row, step * 32 * T.groups], full, inputs.index(stage))
    else:
        tma_load(x_desc, [step * (T.groups // 4), first_row, 0, 0], full, inputs.index(stage))


@gluon.constexpr_function
def _stage_bytes(part: Part, tiling: Tiling) -> int:
    words = sum(plane.window for plane in planes_of(part.layout, tiling.groups) if plane)
    return 8 * words * tiling.consumers * tiling.side_rows + 64 * tiling.groups * tiling.block_m


@gluon.jit
def _producer(
    memory: gl.tuple,
    descs: gl.tuple,
    work: gl.tuple,
    GATED: gl.constexpr,
    PART: gl.constexpr,
    T: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    full, empty = memory[2], memory[3]
    first_step, steps = work[2], work[3]
    if USE_PDL and T.warm_stages > 0:
        # The kernel before may be writing any of this, so it is loaded again. These have barriers of their own.
        for stage in range(T.warm_stages):
            _load_stage(memory, descs, work, first_step + stage, stage, full.index(T.stages + stage), GATED, PART, T)
        for stage in range(T.warm_stages):
            mbarrier.wait(full.index(T.stages + stage), 0)
    wait_for_inputs(USE_PDL)
    for index in range(steps):
        stage = index % T.stages
        # Waiting for phase 1 of a new barrier ends at once.
        mbarrier.wait(empty.index(stage), index // T.stages & 1 ^ 1)
        _load_stage(memory, descs, work, first_step + index, stage, full.index(stage), GATED, PART, T)


@gluon.jit
def _multiply_few(
    memory: gl.tuple, work: gl.tuple, norm: gl.tuple, PART: gl.constexpr, T: gl.constexpr, USE_PDL: gl.constexpr
) -> gl.tuple:
    """Each warp's sums for both sides, and x · xᵀ if there is a norm."""
    inputs, windows, full, empty = memory
    gain, eps, weight_offset = norm
    dtype: gl.constexpr = inputs.dtype
    lower = gl.full([T.warps_k, T.side_rows, T.block_m], 0, gl.float32, mma_layout(T))
    upper = gl.full([T.warps_k, T.side_rows, T.block_m], 0, gl.float32, mma_layout(T))
    products = gl.full([T.warps_k, T.block_m, T.block_m], 0, gl.float32, mma_layout(T))
    wait_for_inputs(USE_PDL)
    for index in range(work[3]):
        stage, first_group = index % T.stages, (work[2] + index) * T.groups
        if gain is not None:
            k = 32 * first_group + gl.arange(0, 32 * T.groups, gl.SliceLayout(0, _gain_layout(T)))
            gains = gl.load(gain + k, k < 32 * PART.layout.groups, 0.0)[None, :]
        mbarrier.wait(full.index(stage), index // T.stages & 1)
        values = inputs.index(stage).load(_input_layout(T)).permute(1, 0, 2, 3).reshape(T.block_m, 32 * T.groups)
        if eps is not None:
            products = mma_v2(as_operand(values, 0, T), as_operand(values, 1, T), products)
        if gain is not None:
            values = gl.convert_layout(values, _gain_layout(T), assert_trivial=True)
            if weight_offset is None:
                values *= gains
            else:
                values = gl.fma(values, gains, values * weight_offset.to(dtype))
        operand = as_operand(values, 1, T)
        lower = mma_v2(as_operand(_decode(windows, 2 * stage, first_group, dtype, PART, T), 0, T), operand, lower)
        upper = mma_v2(as_operand(_decode(windows, 2 * stage + 1, first_group, dtype, PART, T), 0, T), operand, upper)
        # The loads above may still be in flight, and only this orders them before the TMA that refills the stage.
        fence_async_shared()
        mbarrier.arrive(empty.index(stage))
    return lower, upper, products


@gluon.jit
def _add_warps(sums: gl.tuple, eps: gl.tensor, dtype: gl.constexpr, PART: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Both sides, from what `_multiply_few` gives. The norm's divisor is applied here."""
    lower, upper, products = sums
    RESULT: gl.constexpr = _result_layout(T)
    factor = gl.to_tensor(2.0**SCALED_DOWN if dtype == gl.bfloat16 else 1.0)
    if eps is not None:
        rows = gl.arange(0, T.block_m, gl.SliceLayout(0, gl.SliceLayout(2, mma_layout(T))))[None, :, None]
        others = gl.arange(0, T.block_m, gl.SliceLayout(0, gl.SliceLayout(1, mma_layout(T))))[None, None, :]
        squares = gl.convert_layout(gl.sum(gl.where(rows == others, products, 0.0), axis=2), gl.SliceLayout(1, RESULT))
        factor *= gl.rsqrt(gl.sum(squares[:, None, :], axis=0) / (32 * PART.layout.groups) + eps)
    lower = gl.sum(gl.convert_layout(lower, RESULT), axis=0)
    return lower * factor, gl.sum(gl.convert_layout(upper, RESULT), axis=0) * factor


@gluon.jit
def _multiply_many(
    CONSUMER: gl.constexpr, memory: gl.tuple, work: gl.tuple, PART: gl.constexpr, T: gl.constexpr, USE_PDL: gl.constexpr
) -> gl.tuple:
    inputs, windows, full, empty = memory
    lower = gl.full([T.side_rows, T.block_m], 0, gl.float32, mma_layout(T))
    upper = gl.full([T.side_rows, T.block_m], 0, gl.float32, mma_layout(T))
    wait_for_inputs(USE_PDL)
    for index in range(work[3]):
        stage, first_group = index % T.stages, (work[2] + index) * T.groups
        slot, operand = 2 * (stage * T.consumers + CONSUMER), inputs.index(stage).permute((1, 0))
        mbarrier.wait(full.index(stage), index // T.stages & 1)
        weights = as_operand(_decode(windows, slot, first_group, inputs.dtype, PART, T), 0, T)
        lower = warpgroup_mma(weights, operand, lower)
        weights = as_operand(_decode(windows, slot + 1, first_group, inputs.dtype, PART, T), 0, T)
        upper = warpgroup_mma(weights, operand, upper)
        fence_async_shared()
        mbarrier.arrive(empty.index(stage))
    return lower, upper


@gluon.jit
def _store(
    sides: gl.tuple,
    first_row: gl.tensor,
    first_column: gl.tensor,
    outputs: gl.tuple,
    E: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    """Each side is `(its rows, x's rows)`."""
    M, partials, split, split_k, epilogue, y_stride, y_column = outputs
    LAYOUT: gl.constexpr = sides[0].type.layout
    ACTIVATION: gl.constexpr = E.activation
    OUTPUTS: gl.constexpr = PART.rows // (1 + E.gated)
    rows = (first_row + gl.arange(0, sides[0].shape[1], gl.SliceLayout(0, LAYOUT))).to(gl.int64)[None, :]
    for side in gl.static_range(2):
        columns = gl.arange(0, sides[0].shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
        columns += first_column + (0 if E.gated else side * sides[0].shape[0])
        in_columns = columns < OUTPUTS
        mask = in_columns & (rows < M)
        if partials is not None:
            n = 2 * columns + side if E.gated else PART.first_row + columns
            gl.store(partials + (rows * split_k + split) * E.n + n, sides[side], mask)
        elif side == 0 or not E.gated:
            columns += y_column + PART.first_row
            store_output(
                sides[side], sides[1], rows, columns, in_columns, mask, epilogue, y_stride, OUTPUTS, E.gated, ACTIVATION
            )


@gluon.jit
def _warpgroup(
    CONSUMER: gl.constexpr,
    memory: gl.tuple,
    work: gl.tuple,
    outputs: gl.tuple,
    E: gl.constexpr,
    PART: gl.constexpr,
    T: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    lower, upper = _multiply_many(CONSUMER, memory, work, PART, T, USE_PDL)
    UNIT: gl.constexpr = 2.0**SCALED_DOWN if memory[0].dtype == gl.bfloat16 else 1.0
    first_column = work[1] + CONSUMER * T.side_rows * (1 if E.gated else 2)
    WIDE_STORES: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    lower, upper = gl.convert_layout(lower, WIDE_STORES), gl.convert_layout(upper, WIDE_STORES)
    _store((lower * UNIT, upper * UNIT), work[0], first_column, outputs, E, PART)


@gluon.jit
def _multiply_tile(
    descs: gl.tuple,
    work: gl.tuple,
    norm: gl.tuple,
    outputs: gl.tuple,
    E: gl.constexpr,
    PART: gl.constexpr,
    T: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    x_desc, plane_descs = descs
    inputs = tile_buffers(x_desc, T.stages)
    windows: gl.tuple = ()
    for index in gl.static_range(4):
        if plane_at(PART, T, index) is None:
            windows += (inputs,)
        else:
            windows += (tile_buffers(plane_descs[index], 2 * T.consumers * T.stages),)
    full = gl.allocate_shared_memory(gl.int64, [T.stages + T.warm_stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(T.stages + T.warm_stages):
        mbarrier.init(full.index(stage), count=1)
    for stage in gl.static_range(gl.constexpr(T.stages)):
        mbarrier.init(empty.index(stage), count=T.consumers)
    fence_async_shared()
    memory = inputs, windows, full, empty
    first_row, tile, first_step, steps = work
    work = first_row, (tile - PART.first_tile) * T.consumers * T.side_rows * (1 if E.gated else 2), first_step, steps
    GATED: gl.constexpr = E.gated
    if T.consumers == 2:
        gl.warp_specialize(
            [
                (_warpgroup, (0, memory, work, outputs, E, PART, T, USE_PDL)),
                (_warpgroup, (1, memory, work, outputs, E, PART, T, USE_PDL)),
                (_producer, (memory, descs, work, GATED, PART, T, USE_PDL)),
            ],
            [4, 1],
            [(3 * T.registers - 40) // 16 * 8, 40],
        )
    elif T.warpgroups > 0:
        gl.warp_specialize(
            [
                (_warpgroup, (0, memory, work, outputs, E, PART, T, USE_PDL)),
                (_producer, (memory, descs, work, GATED, PART, T, USE_PDL)),
            ],
            [1],
            [40],
        )
    else:
        sums = gl.warp_specialize(
            [
                (_multiply_few, (memory, work, norm, PART, T, USE_PDL)),
                (_producer, (memory, descs, work, GATED, PART, T, USE_PDL)),
            ],
            [1],
            [32],
        )
        _store(_add_warps(sums, norm[1], x_desc.dtype, PART, T), first_row, work[1], outputs, E, PART)


@gluon.jit(do_not_specialize=["M", "split_k", "steps_per_split"])
def quantized_hopper_gemm(
    y: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    residual_stride: gl.tensor,
    scale: float,
    y_stride: gl.tensor,
    first_column: gl.tensor,
    partials: gl.tensor,
    M: gl.tensor,
    split_k: gl.tensor,
    steps_per_split: gl.tensor,
    gain: gl.tensor,
    eps: gl.tensor,
    weight_offset: gl.tensor,
    x: tma.tensor_descriptor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,
    sub_scales: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    next_low: tma.tensor_descriptor,  # of a second part, if any
    next_high: tma.tensor_descriptor,
    next_sub_scales: tma.tensor_descriptor,
    next_scales: tma.tensor_descriptor,
    E: gl.constexpr,
    PARTS: gl.constexpr,
    T: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    # Tiles of x vary fastest, so that they share the weight in cache.
    tiles_m, program = gl.cdiv(M, T.block_m), gl.program_id(0)
    split, tile = program // tiles_m % split_k, program // tiles_m // split_k
    first_step = split * steps_per_split
    steps = gl.minimum(steps_per_split, gl.cdiv(part_at(PARTS, 0).layout.groups, T.groups) - first_step)
    work, norm = (program % tiles_m * T.block_m, tile, first_step, steps), (gain, eps, weight_offset)
    outputs = M, partials, split, split_k, (y, bias, residual, residual_stride, scale), y_stride, first_column
    if next_low is None or tile < part_at(PARTS, 0).end_tile:
        _multiply_tile((x, (low, high, sub_scales, scales)), work, norm, outputs, E, part_at(PARTS, 0), T, USE_PDL)
    else:
        planes = next_low, next_high, next_sub_scales, next_scales
        _multiply_tile((x, planes), work, norm, outputs, E, part_at(PARTS, 1), T, USE_PDL)


@triton.jit
def permute_inputs(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    eps: float,
    weight_offset: float,
    NORMED: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """out = norm(x), with each step of K in the order in which an MMA holds it."""
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    steps = tl.program_id(0) % BLOCKS * BLOCK + BLOCK_K * tl.arange(0, BLOCK // BLOCK_K)[:, None]
    k = steps + tl.arange(0, BLOCK_K)[None, :]
    wait_for_inputs(USE_PDL)
    values = load_float(x + row * x_stride + k, k < K)
    squares = values * values
    if gain is not None:
        values *= load_float(gain + k, k < K) + weight_offset
    if NORMED:
        if BLOCKS > 1:
            squares = tl.zeros_like(squares)
            for start in range(0, K, BLOCK):
                others = load_float(x + row * x_stride + start + k % BLOCK, start + k % BLOCK < K)
                squares += others * others
        values *= tl.rsqrt(tl.sum(squares) / K + eps)
    values = tl.reshape(tl.permute(tl.reshape(values, (BLOCK // BLOCK_K, 4, 16, 2)), (0, 2, 1, 3)), values.shape)
    store_float(out + row * K + k, values, k < K)


def _permuted(x: torch.Tensor, gain: torch.Tensor | None, eps: float | None, weight_offset: float) -> torch.Tensor:
    m, k = x.numel() // x.shape[-1], x.shape[-1]
    out = new_output(x, (m, k))
    block = clamp(next_power_of_two(k), BLOCK_K.value, 2048 if eps is None else 8192)
    x, x_stride = as_rows(x)
    launch(
        permute_inputs, m * ceil_div(k, block),
        x, None if gain is None else gain.contiguous(), out, x_stride, eps or 0.0, weight_offset,
        NORMED=eps is not None, K=k, BLOCK=block, num_warps=8, **with_pdl(x.device),
    )  # fmt: skip
    return out


def _descriptor(base: torch.Tensor, shape: list[int], strides: list[int], box: list[int]) -> TensorDescriptor:
    row_bytes = box[-1] * base.element_size()
    layout = gl.NVMMASharedLayout(min(row_bytes, 128) if row_bytes > 16 else 0, 8 * base.element_size(), len(box))
    return TensorDescriptor(base, shape, strides, box, layout)


def _input_descriptor(x: torch.Tensor, tiling: Tiling) -> TensorDescriptor:
    m, k = x.numel() // x.shape[-1], x.shape[-1]
    x, stride = as_rows(x)
    if stride < k or stride % 8 or x.data_ptr() % 16:
        x, stride = x.clone(memory_format=torch.contiguous_format), k
    if tiling.warpgroups:
        return _descriptor(x, [m, k], [stride, 1], [tiling.block_m, 32 * tiling.groups])
    return _descriptor(x, [k // 128, m, 2, 64], [128, stride, 64, 1], [tiling.groups // 4, tiling.block_m, 2, 64])


def _plane_descriptor(words: torch.Tensor, plane: Plane | None, tiling: Tiling) -> TensorDescriptor | None:
    if plane is None:
        return None
    shape, box = [len(words), plane.end - plane.start], [tiling.side_rows, plane.window]
    return _descriptor(words[:, plane.start :], shape, [words.shape[1], 1], box)


def multiply(
    x: torch.Tensor,
    parts: list[Rows],
    epilogue: Epilogue,
    first_column: int,
    gain: torch.Tensor | None,
    eps: float | None,
    weight_offset: float,
) -> None:
    """One launch for one or two `parts`. There is a norm if `eps` is given, as `quantized.fuses_norm` allows."""
    m, n, k = x.numel() // x.shape[-1], sum(len(part.words) for part in parts), x.shape[-1]
    block_m = clamp(next_power_of_two(m), 8, 128)
    *shape, pipeline_kb, split_k = config(block_m, ceil_div(m, block_m), n, k, eps is not None, target_of(x.device))
    tiling = Tiling(*shape, stages=0)  # type: ignore[misc]
    tiled = tile_parts(parts, k, 2 * tiling.consumers * tiling.side_rows)
    stages = clamp(1024 * pipeline_kb // max(_stage_bytes(part, tiling) for part in tiled.each), 2, 8)
    tiling = replace(tiling, stages=stages, warm_stages=min(tiling.warm_stages, stages))
    steps = ceil_div(k, 32 * tiling.groups)
    steps_per_split = ceil_div(steps, split_k)
    split_k = ceil_div(steps, steps_per_split)
    partials = None if split_k == 1 else new_output(x, (m, split_k, n), torch.float32)
    if tiling.warpgroups:
        x, gain, eps, weight_offset = _permuted(x, gain, eps, weight_offset), None, None, 0.0
    planes = [
        _plane_descriptor(words, plane, tiling)
        for (words, _), part in zip(parts, tiled.each, strict=True)
        for plane in planes_of(part.layout, tiling.groups)
    ]
    launch(
        quantized_hopper_gemm, ceil_div(m, tiling.block_m) * tiled.tiles * split_k,
        *epilogue.arguments(), epilogue.y.shape[-1], first_column, partials, m, split_k, steps_per_split,
        None if gain is None else gain.contiguous(), eps, weight_offset or None,
        _input_descriptor(x, tiling), *planes, *[None] * (8 - len(planes)),
        E=Ending(epilogue.gated, epilogue.activation, n), PARTS=tiled, T=tiling,
        num_warps=tiling.warps_n * tiling.warps_k, maxnreg=tiling.registers, **with_pdl(x.device),
    )  # fmt: skip
    if partials is not None:
        add_splits(partials, epilogue, first_column)
