"""Sums a gradient's duplicates and updates the touched rows, in one pass. docs/optimizers.md has the formulas.

A program takes a few sorted positions of `rows/triton/segments.py`. Each touched row has one head, which sums its
segment in registers, so its weights and state are read and written once, with no atomics and no coalesced copy.
One program first counts the step and works out its scalars, so a CUDA graph needs nothing from the host.
A 16-bit table is rounded stochastically, by the reference's hash of the key, the step, the row and the column.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.triton.segments import segment_heads, segment_sums, with_max_registers
from tilewright.ops.sparse_optimizer import contract
from tilewright.ops.sparse_optimizer.triton.gradient import entry_segments
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_FIRST_MULTIPLIER = tl.constexpr(contract.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(contract.SECOND_MULTIPLIER)
_COLUMN_STEP = tl.constexpr(contract.COLUMN_STEP)
_SMALLEST_NORMAL_FLOAT16 = tl.constexpr(contract.SMALLEST_NORMAL_FLOAT16)
_LEAST_DECAY = tl.constexpr(contract.LEAST_DECAY)
_UNSPECIALIZED = ["count", "key", "first_row"]


class Config(NamedTuple):
    block_n: int
    block_m: int
    num_warps: int
    max_registers: int


@launch_rule("triton.adamw")
def adamw_config(width: int) -> Config:
    """Eight elements to a thread, and few positions to a program, because all wait for the longest segment."""
    block_n = min(next_power_of_two(width), 256)
    return Config(block_n, block_m=clamp(256 // block_n, 1, 32), num_warps=1, max_registers=80)


@launch_rule("triton.rowwise")
def rowwise_config(width: int) -> Config:
    """A whole row where it fits in registers. A wider one is summed twice: for its moment, then for its update."""
    block_n = min(next_power_of_two(width), 4096)
    return Config(
        block_n, block_m=clamp(256 // block_n, 1, 32), num_warps=clamp(block_n // 512, 1, 8), max_registers=96
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 13)) * _SECOND_MULTIPLIER
    return x ^ (x >> 16)


@triton.jit
def _noise_keys(key: tl.tensor, step: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`rows` are int64, and count from the start of the whole table."""
    step_key = _mix(key.to(tl.uint32) ^ _mix(step.to(tl.uint32)))
    return _mix(_mix(step_key ^ rows.to(tl.uint32)) ^ (rows >> 32).to(tl.uint32))


@triton.jit
def _store_weights(pointers: tl.tensor, x: tl.tensor, keys: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> None:
    """Store float32 `x`. A 16-bit table gets one of its two neighbours, with the odds that keep its mean."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if tl.float32 != DTYPE:
        DROPPED: tl.constexpr = 16 if tl.bfloat16 == DTYPE else 13
        noise = _mix(keys + columns.to(tl.uint32) * _COLUMN_STEP) >> (32 - DROPPED)
        magnitude = tl.abs(x)
        if tl.float16 == DTYPE:
            # Subnormals are spaced as the first normal numbers are, so they are rounded among those.
            lift = tl.where(magnitude < _SMALLEST_NORMAL_FLOAT16, _SMALLEST_NORMAL_FLOAT16, 0.0)
            magnitude += lift
        magnitude = ((magnitude.to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
        if tl.float16 == DTYPE:
            magnitude -= lift
        signed = magnitude.to(tl.uint32, bitcast=True) | (x.to(tl.uint32, bitcast=True) >> 31 << 31)
        x = tl.where(x == x, signed.to(tl.float32, bitcast=True), x)
    store_float(pointers, x, mask)


@triton.jit
def advance_step_kernel(
    step: tl.tensor,
    scalars: tl.tensor,
    log_decay: tl.tensor,
    log_decay_rest: tl.tensor,
    lr: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    weight_decay: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """`scalars` gets lr / (1 - beta1^t), sqrt(1 - beta2^t) and 1 - lr * weight_decay. These cancel, hence float64."""
    wait_for_inputs(USE_PDL)
    t = tl.load(step) + 1
    rate = tl.load(lr).to(tl.float64)
    decay = 1.0 - rate * weight_decay
    tl.store(scalars, (rate / (1.0 - tl.exp(t.to(tl.float64) * log_beta1))).to(tl.float32))
    tl.store(scalars + 1, tl.sqrt(1.0 - tl.exp(t.to(tl.float64) * log_beta2)).to(tl.float32))
    tl.store(scalars + 2, decay.to(tl.float32))
    if log_decay is not None:
        total = tl.load(log_decay).to(tl.float64) + tl.load(log_decay_rest).to(tl.float64)
        total += tl.log(tl.maximum(decay, _LEAST_DECAY))
        tl.store(log_decay, total.to(tl.float32))
        tl.store(log_decay_rest, (total - total.to(tl.float32).to(tl.float64)).to(tl.float32))
    tl.store(step, t)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def adamw_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    step: tl.tensor,
    scalars: tl.tensor,
    key: tl.tensor,
    first_row: tl.tensor,
    eps: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    one_minus_beta1: tl.tensor,
    one_minus_beta2: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (tl.program_id(0) % BLOCKS_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sources = src, order, chunk_carries, group_carries
    wait_for_inputs(USE_PDL)
    rows, lengths, first_src = segment_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        mask = (lengths > 0) & (columns < WIDTH)
        target = weight + rows * ROW_STRIDE + columns.to(tl.int64) * COLUMN_STRIDE
        # Loaded first, so that they are in flight together with the gradient.
        old = tl.load(target, mask=mask, other=0.0)
        m = tl.load(exp_avg + rows * WIDTH + columns, mask=mask, other=0.0)
        v = tl.load(exp_avg_sq + rows * WIDTH + columns, mask=mask, other=1.0)
        rate, decay, t = tl.load(scalars) * tl.load(scalars + 1), tl.load(scalars + 2), tl.load(step)
        g = segment_sums(sources, positions, lengths, first_src, columns, WIDTH, SRC_STRIDE, CHUNK, UNROLL)
        m += (g - m) * one_minus_beta1
        v += (g * g - v) * one_minus_beta2
        new = old.to(tl.float32) * decay - rate * (m / (tl.sqrt(v) + eps))
        # Several warps may hold copies of a small tile, and each must have read it before one writes.
        tl.debug_barrier()
        tl.store(exp_avg + rows * WIDTH + columns, m, mask=mask)
        tl.store(exp_avg_sq + rows * WIDTH + columns, v, mask=mask)
        _store_weights(target, new, _noise_keys(key, t, rows + first_row), columns, mask)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def rowwise_kernel(
    src: tl.tensor,
    keys: tl.tensor,
    spans: tl.tensor,
    order: tl.tensor,
    chunk_carries: tl.tensor,
    group_carries: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    step: tl.tensor,
    scalars: tl.tensor,
    key: tl.tensor,
    first_row: tl.tensor,
    eps: tl.tensor,
    moments: tl.tensor,
    last_step: tl.tensor,
    last_log_decay: tl.tensor,
    log_decay: tl.tensor,
    log_beta2: tl.tensor,
    one_minus_beta2: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCKS_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """RowwiseAdam, or without `last_step` Adagrad, which is the same with nothing decaying."""
    positions = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :]
    sources = src, order, chunk_carries, group_carries
    wait_for_inputs(USE_PDL)
    rows, lengths, first_src = segment_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        is_head = lengths > 0
        target = weight + rows * ROW_STRIDE + columns.to(tl.int64) * COLUMN_STRIDE
        old = tl.load(target, mask=is_head & (columns < WIDTH), other=0.0)
        moment = tl.load(moments + rows, mask=is_head, other=1.0)
        rate, correction, t = tl.load(scalars), tl.load(scalars + 1), tl.load(step)
        if last_step is not None:
            t_last = tl.load(last_step + rows, mask=is_head, other=0)
            last_total, total = tl.load(last_log_decay + rows, mask=is_head, other=0.0), tl.load(log_decay)
        g = segment_sums(sources, positions, lengths, first_src, columns, WIDTH, SRC_STRIDE, CHUNK, UNROLL)
        squares = g * g
        for start in range(BLOCK_N, BLOCKS_N * BLOCK_N, BLOCK_N):
            more = segment_sums(
                sources, positions, lengths, first_src, start + columns, WIDTH, SRC_STRIDE, CHUNK, UNROLL
            )
            squares += more * more
        decay = tl.full((BLOCK_M, 1), 1.0, tl.float32)
        if last_step is not None:
            moment *= tl.exp((t.to(tl.int32) - t_last).to(tl.float32) * log_beta2)
            decay = tl.exp(total - last_total)
        moment += tl.sum(squares, axis=1, keep_dims=True) * (one_minus_beta2 / WIDTH)
        factor = rate / (tl.sqrt(moment) / correction + eps)

        # Every warp reads a row's state, and must have done so before one of them writes it.
        tl.debug_barrier()
        tl.store(moments + rows, moment, mask=is_head)
        if last_step is not None:
            tl.store(last_step + rows, t.to(tl.int32), mask=is_head)
            tl.store(last_log_decay + rows, total, mask=is_head)
        noise = _noise_keys(key, t, rows + first_row)
        _store_weights(target, old.to(tl.float32) * decay - factor * g, noise, columns, is_head & (columns < WIDTH))
        for start in range(BLOCK_N, BLOCKS_N * BLOCK_N, BLOCK_N):
            more_columns = start + columns
            place = weight + rows * ROW_STRIDE + more_columns.to(tl.int64) * COLUMN_STRIDE
            mask = is_head & (more_columns < WIDTH)
            more_old = tl.load(place, mask=mask, other=0.0)
            more = segment_sums(sources, positions, lengths, first_src, more_columns, WIDTH, SRC_STRIDE, CHUNK, UNROLL)
            _store_weights(place, more_old.to(tl.float32) * decay - factor * more, noise, more_columns, mask)


def update_rows(
    weight: torch.Tensor, state: contract.State, ids: torch.Tensor, values: torch.Tensor, settings: contract.Update
) -> None:
    """`settings.lr` is a tensor."""
    (rows, width), pdl = weight.shape, with_pdl(weight.device)
    segments = entry_segments(ids, values, rows)
    scalars, log_beta2 = new_output(weight, (3,), torch.float32), contract.log_of(settings.beta2)
    launch(
        advance_step_kernel, 1, state["step"], scalars, state.get("log_decay"), state.get("log_decay_rest"),
        settings.lr, contract.log_of(settings.beta1), log_beta2, settings.weight_decay, num_warps=1, **pdl,
    )  # fmt: skip

    tile = adamw_config(width) if settings.method == "SparseAdamW" else rowwise_config(width)
    tiles, blocks = ceil_div(len(ids), tile.block_m), ceil_div(width, tile.block_n)
    shared = *segments.arguments, weight, state["step"], scalars, settings.noise_key, settings.first_row, settings.eps
    constants = dict(
        segments.constants, ROW_STRIDE=weight.stride(0), COLUMN_STRIDE=weight.stride(1),
        BLOCKS_N=blocks, BLOCK_N=tile.block_n, BLOCK_M=tile.block_m, num_warps=tile.num_warps,
        **with_max_registers(weight.device, tile.max_registers), **pdl,
    )  # fmt: skip
    if settings.method == "SparseAdamW":
        moments = state["exp_avg"], state["exp_avg_sq"]
        launch(adamw_kernel, tiles * blocks, *shared, *moments, 1 - settings.beta1, 1 - settings.beta2, **constants)
    else:
        moment = state["exp_avg_sq" if settings.method == "RowwiseAdam" else "sum"]
        history = state.get("last_step"), state.get("last_log_decay"), state.get("log_decay")
        launch(rowwise_kernel, tiles, *shared, moment, *history, log_beta2, 1 - settings.beta2, **constants)
