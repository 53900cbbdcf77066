"""Merges a gradient's duplicates and updates the touched rows, in one pass. docs/optimizers.md has the formulas.

A program takes a few sorted positions of `rows/triton_segments.py`. Each touched row has one head, which sums its
run in registers, so its weights and state are read and written once, with no atomics and no merged copy.
One program first counts the step and works out its scalars, so a captured graph needs nothing from the host.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rows.triton.segments import run_heads, run_sums, with_registers
from tilewright.ops.sparse_optimizer import contract
from tilewright.ops.sparse_optimizer.triton.gradient import runs_of
from tilewright.ops.sparse_optimizer.triton.rounding import row_keys, store_weights
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_LEAST_DECAY = tl.constexpr(contract.LEAST_DECAY)
_CHANGING = ["count", "key", "first_row"]


class Plan(NamedTuple):
    block: int
    rows: int
    warps: int
    registers: int


@launch_rule("triton.adamw")
def adamw_plan(width: int) -> Plan:
    """Eight elements to a thread, and few positions to a program, because all wait for the longest run among them."""
    block = min(next_power_of_two(width), 256)
    return Plan(block, rows=clamp(256 // block, 1, 32), warps=1, registers=80)


@launch_rule("triton.rowwise")
def rowwise_plan(width: int) -> Plan:
    """A whole row where it fits in registers. A wider one is summed twice: for its moment, then for its update."""
    block = min(next_power_of_two(width), 4096)
    return Plan(block, rows=clamp(256 // block, 1, 32), warps=clamp(block // 512, 1, 8), registers=96)


@triton.jit
def advance_kernel(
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
    now = tl.load(step) + 1
    rate = tl.load(lr).to(tl.float64)
    decay = 1.0 - rate * weight_decay
    tl.store(scalars, (rate / (1.0 - tl.exp(now.to(tl.float64) * log_beta1))).to(tl.float32))
    tl.store(scalars + 1, tl.sqrt(1.0 - tl.exp(now.to(tl.float64) * log_beta2)).to(tl.float32))
    tl.store(scalars + 2, decay.to(tl.float32))
    if log_decay is not None:
        total = tl.load(log_decay).to(tl.float64) + tl.load(log_decay_rest).to(tl.float64)
        total += tl.log(tl.maximum(decay, _LEAST_DECAY))
        tl.store(log_decay, total.to(tl.float32))
        tl.store(log_decay_rest, (total - total.to(tl.float32).to(tl.float64)).to(tl.float32))
    tl.store(step, now)


@triton.jit(do_not_specialize=_CHANGING)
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
    first_share: tl.tensor,
    second_share: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    positions = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % BLOCKS) * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    rows, lengths, firsts = run_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        owned = (lengths > 0) & (columns < WIDTH)
        target = weight + rows * ROW_STRIDE + columns.to(tl.int64) * COLUMN_STRIDE
        # Asked for first, so that they are in flight together with the gradient.
        before = tl.load(target, mask=owned, other=0.0)
        first = tl.load(exp_avg + rows * WIDTH + columns, mask=owned, other=0.0)
        second = tl.load(exp_avg_sq + rows * WIDTH + columns, mask=owned, other=1.0)
        rate, decay, now = tl.load(scalars) * tl.load(scalars + 1), tl.load(scalars + 2), tl.load(step)
        g = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, columns,
                     WIDTH, SRC_STRIDE, CHUNK, UNROLL)  # fmt: skip
        first += (g - first) * first_share
        second += (g * g - second) * second_share
        after = before.to(tl.float32) * decay - rate * (first / (tl.sqrt(second) + eps))
        # Several warps may hold copies of a small tile, and each must have read it before one writes.
        tl.debug_barrier()
        tl.store(exp_avg + rows * WIDTH + columns, first, mask=owned)
        tl.store(exp_avg_sq + rows * WIDTH + columns, second, mask=owned)
        store_weights(target, after, row_keys(key, now, rows + first_row), columns, owned)


@triton.jit(do_not_specialize=_CHANGING)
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
    second_share: tl.tensor,
    WIDTH: tl.constexpr,
    SRC_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    UNROLL: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """RowwiseAdam, or without `last_step` Adagrad, which is the same with nothing decaying."""
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(USE_PDL)
    rows, lengths, firsts = run_heads(keys, spans, order, count, positions)
    if tl.max(lengths) > 0:
        is_head = lengths > 0
        target = weight + rows * ROW_STRIDE + columns.to(tl.int64) * COLUMN_STRIDE
        before = tl.load(target, mask=is_head & (columns < WIDTH), other=0.0)
        moment = tl.load(moments + rows, mask=is_head, other=1.0)
        rate, correction, now = tl.load(scalars), tl.load(scalars + 1), tl.load(step)
        if last_step is not None:
            then = tl.load(last_step + rows, mask=is_head, other=0)
            total_then, total = tl.load(last_log_decay + rows, mask=is_head, other=0.0), tl.load(log_decay)
        g = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, columns,
                     WIDTH, SRC_STRIDE, CHUNK, UNROLL)  # fmt: skip
        squares = g * g
        for start in range(BLOCK, BLOCKS * BLOCK, BLOCK):
            more = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, start + columns,
                            WIDTH, SRC_STRIDE, CHUNK, UNROLL)  # fmt: skip
            squares += more * more
        decay = tl.full((ROWS, 1), 1.0, tl.float32)
        if last_step is not None:
            moment *= tl.exp((now.to(tl.int32) - then).to(tl.float32) * log_beta2)
            decay = tl.exp(total - total_then)
        moment += tl.sum(squares, axis=1, keep_dims=True) * (second_share / WIDTH)
        factor = rate / (tl.sqrt(moment) / correction + eps)

        # Every warp reads a row's state, and must have done so before one of them writes it.
        tl.debug_barrier()
        tl.store(moments + rows, moment, mask=is_head)
        if last_step is not None:
            tl.store(last_step + rows, now.to(tl.int32), mask=is_head)
            tl.store(last_log_decay + rows, total, mask=is_head)
        noise = row_keys(key, now, rows + first_row)
        store_weights(target, before.to(tl.float32) * decay - factor * g, noise, columns, is_head & (columns < WIDTH))
        for start in range(BLOCK, BLOCKS * BLOCK, BLOCK):
            further = start + columns
            place = weight + rows * ROW_STRIDE + further.to(tl.int64) * COLUMN_STRIDE
            owned = is_head & (further < WIDTH)
            old = tl.load(place, mask=owned, other=0.0)
            more = run_sums(src, order, chunk_carries, group_carries, positions, lengths, firsts, further,
                            WIDTH, SRC_STRIDE, CHUNK, UNROLL)  # fmt: skip
            store_weights(place, old.to(tl.float32) * decay - factor * more, noise, further, owned)


def update(
    weight: torch.Tensor, state: contract.State, ids: torch.Tensor, values: torch.Tensor, settings: contract.Update
) -> None:
    """`settings.lr` is a tensor."""
    (rows, width), pdl = weight.shape, with_pdl(weight.device)
    segments = runs_of(ids, values, rows)
    scalars, log_beta2 = new_output(weight, (3,), torch.float32), contract.log_of(settings.beta2)
    launch(
        advance_kernel, 1, state["step"], scalars, state.get("log_decay"), state.get("log_decay_rest"),
        settings.lr, contract.log_of(settings.beta1), log_beta2, settings.weight_decay, num_warps=1, **pdl,
    )  # fmt: skip

    tile = adamw_plan(width) if settings.method == "SparseAdamW" else rowwise_plan(width)
    tiles, blocks = ceil_div(len(ids), tile.rows), ceil_div(width, tile.block)
    shared = *segments.arguments, weight, state["step"], scalars, settings.noise_key, settings.first_row, settings.eps
    constants = dict(
        segments.constants, ROW_STRIDE=weight.stride(0), COLUMN_STRIDE=weight.stride(1),
        BLOCKS=blocks, BLOCK=tile.block, ROWS=tile.rows, num_warps=tile.warps,
        **with_registers(weight.device, tile.registers), **pdl,
    )  # fmt: skip
    if settings.method == "SparseAdamW":
        moments = state["exp_avg"], state["exp_avg_sq"]
        launch(adamw_kernel, tiles * blocks, *shared, *moments, 1 - settings.beta1, 1 - settings.beta2, **constants)
    else:
        moment = state["exp_avg_sq" if settings.method == "RowwiseAdam" else "sum"]
        history = state.get("last_step"), state.get("last_log_decay"), state.get("log_decay")
        launch(rowwise_kernel, tiles, *shared, moment, *history, log_beta2, 1 - settings.beta2, **constants)
