"""out[r] = x[r] @ weight[e].T, for the expert e that owns row r: the grouped GEMM, on tensor cores

A program takes one tile of one expert's rows from the table of `schedule.py`, and one tile of N. x may hold a row for
each token, and be gathered, so its sorted copy is never made. The weight may have any strides, so the gradient of x is
the same kernel on its transpose. An expert's last tile is often nearly empty, and then runs with TAIL_M rows.

The gate-up kernel ends in `gate.py`'s epilogue. Its tiles interleave rows of gate and of up, which leaves each pair
in one thread. Many 16-bit rows on Hopper go to `hopper.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import weight_row
from tilewright.ops.moe.triton.gate import Gate, store_gated
from tilewright.ops.moe.triton.operands import gemm_operands, operand_format, promoted_dot, wants_transposing
from tilewright.ops.moe.triton.schedule import Groups, find_tile, source_rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import HAS_KNOWN_GLUON, Target, launch, target_of
from tilewright.runtime.triton.numerics import store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.runtime.triton.tma import suit_tma
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    group_m: int
    tail_m: int  # a lower tile for an expert's last few rows, or 0 for none

    def constants(self) -> dict[str, int]:
        tile = {"BLOCK_M": self.block_m, "TAIL_M": self.tail_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return tile | {"GROUP_M": self.group_m, "num_warps": self.warps, "num_stages": self.stages}


def _config(target: Target, itemsize: int, m: int, n: int, k: int) -> Config:
    """`m` is a typical expert's number of rows."""
    if itemsize == 4:
        limits = 64, 64, 32
    elif m < 64:
        # Bound by the weights' bytes: many narrow programs with a long BLOCK_K keep the most loads in flight.
        limits = 64, 64, 128
    else:
        limits = 128, 256 if target.is_hopper else 128, 64
    # An expert often has more rows than is typical, and a second tile would read its weights again.
    block_m, block_n, block_k = (
        clamp(next_power_of_two(size), 16, limit) for size, limit in zip((2 * m, n, k), limits, strict=True)
    )
    stages = clamp(target.shared_bytes // ((block_m + block_n) * block_k * itemsize), 2, 4)
    tail_m = 64 if block_m == 128 and target.is_hopper else 0
    return Config(block_m, block_n, block_k, 8 if block_m * block_n >= 128 * 128 else 4, stages, 1, tail_m)


# Each GEMM has a rule of its own, so that it can be tuned alone.
gate_up_config = launch_rule("triton.moe_gate_up")(_config)
forward_config = launch_rule("triton.moe_gemm")(_config)
gated_gradient_config = launch_rule("triton.moe_gated_gradient")(_config)
input_gradient_config = launch_rule("triton.moe_input_gradient")(_config)


class Plan(NamedTuple):
    hopper: bool


@launch_rule("triton.moe_plan")
def plan(target: Target, m: int, n: int) -> Plan:
    """The Hopper kernel has one size of tile, which narrow or short matrices would leave mostly empty."""
    return Plan(HAS_KNOWN_GLUON and target.is_hopper and m >= 64 and n > 128)


def suits_hopper(m: int, n: int, *operands: torch.Tensor) -> bool:
    is_narrow = all(each.dtype == operands[0].dtype and each.element_size() == 2 for each in operands)
    return plan(target_of(operands[0].device), m, n).hopper and is_narrow and suit_tma(*operands)


@triton.jit
def _mainloop(
    x_rows: tl.tensor,
    in_rows: tl.tensor,
    weight_rows: tl.tensor,
    in_n: tl.tensor,
    k_stride: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """x @ weight.T in float32, given a pointer to each row of both. Elements of x's rows are adjacent."""
    k = tl.arange(0, BLOCK_K)
    x_tile = x_rows[:, None] + k[None, :]
    weight_tile = weight_rows[None, :] + k.to(tl.int64)[:, None] * k_stride
    acc = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        x_mask, weight_mask = in_rows[:, None], in_n[None, :]
        if K % BLOCK_K != 0:
            x_mask &= (k < K - start)[None, :]
            weight_mask &= (k < K - start)[:, None]
        a, b = tl.load(x_tile, mask=x_mask, other=0.0), tl.load(weight_tile, mask=weight_mask, other=0.0)
        acc = promoted_dot(a, b, acc, PRECISION)
        x_tile += BLOCK_K
        weight_tile += BLOCK_K * tl.cast(k_stride, tl.int64)
    return acc


@triton.jit
def moe_grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    K: tl.constexpr,
    ZERO_UNOWNED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAIL_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    expert, first, end, tile_n = find_tile(table, (N + BLOCK_N - 1) // BLOCK_N, GROUP_M)
    if first == end or (expert < 0 and not ZERO_UNOWNED):
        return
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = weight + expert * expert_stride + n.to(tl.int64) * n_stride
    in_n = n < N
    # A tile that no expert owns loads nothing.
    owned_end, owned_n = tl.where(expert < 0, 0, end), n < tl.where(expert < 0, 0, PADDED_N)
    for is_tail in tl.static_range(2 if TAIL_M else 1):
        if (end - first <= TAIL_M) == (is_tail == 1):
            rows = first.to(tl.int64) + tl.arange(0, TAIL_M if is_tail else BLOCK_M)
            in_rows, is_owned = rows < end, rows < owned_end
            x_rows = x + source_rows(tokens, rows, is_owned) * x_stride
            acc = _mainloop(x_rows, is_owned, weight_rows, owned_n, k_stride, K, BLOCK_K, PRECISION)
            store_float(out + rows[:, None] * N + n[None, :], acc, in_rows[:, None] & in_n[None, :])


@triton.jit
def moe_gate_up_gemm(
    x: tl.tensor,
    gate_up: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    gated: tl.tensor,
    preact: tl.tensor,
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    n_stride: tl.tensor,
    k_stride: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAIL_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    expert, first, end, tile_n = find_tile(table, (N + BLOCK_N - 1) // BLOCK_N, GROUP_M)
    if first == end or expert < 0:
        return
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    stored_n = n if INTERLEAVED else weight_row(n, N, GATE.gated)
    weight_rows = gate_up + expert * expert_stride + stored_n.to(tl.int64) * n_stride
    for is_tail in tl.static_range(2 if TAIL_M else 1):
        if (end - first <= TAIL_M) == (is_tail == 1):
            rows = first.to(tl.int64) + tl.arange(0, TAIL_M if is_tail else BLOCK_M)
            in_rows = rows < end
            x_rows = x + source_rows(tokens, rows, in_rows) * x_stride
            acc = _mainloop(x_rows, in_rows, weight_rows, n < PADDED_N, k_stride, K, BLOCK_K, PRECISION)
            store_gated(acc, rows, in_rows, tile_n * BLOCK_N, N, expert, bias, gated, preact, N, GATE)


def multiply(
    x: torch.Tensor,
    weight: torch.Tensor,
    groups: Groups,
    rule: Callable[[Target, int, int, int, int], Config] = forward_config,
    *,
    tokens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    n, target = weight.shape[1], target_of(x.device)
    out = new_output(x, (groups.row_count, n)) if out is None else out
    x, weight = gemm_operands(x, weight, groups.typical_rows)
    _, padded_n, k = weight.shape
    if suits_hopper(groups.typical_rows, n, x, weight if weight.stride(2) == 1 else weight.mT, out):
        from tilewright.ops.moe.triton import hopper

        hopper.multiply(x, weight, groups, tokens, out, Gate())
        return out
    itemsize, precision = operand_format(x, weight)
    config = rule(target, itemsize, groups.typical_rows, n, k)
    table = groups.tiles(config.block_m, out).table
    launch(
        moe_grouped_gemm, len(table) * ceil_div(n, config.block_n),
        x, weight, tokens, out, table, x.stride(0), *weight.stride(),
        N=n, PADDED_N=padded_n, K=k, ZERO_UNOWNED=not groups.is_trusted, PRECISION=precision,
        **config.constants(), **with_pdl(x.device),
    )  # fmt: skip
    return out


def multiply_gate_up(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    bias: torch.Tensor | None,
    tokens: torch.Tensor,
    groups: Groups,
    gate: Gate,
    *,
    preact: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Row r is of token `tokens[r]`. Also fills `preact`, if it is given, with gate beside up."""
    x, n = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), gate_up.shape[1]
    # A transposed copy is made in a tile's order, so that its columns are adjacent.
    interleaved = gate.gated and wants_transposing(x, gate_up, groups.typical_rows)
    x, gate_up = gemm_operands(x, gate_up, groups.typical_rows, interleave=interleaved)
    _, padded_n, k = gate_up.shape
    gated = new_output(x, (groups.row_count, n // gate.sides)) if out is None else out
    # That kernel rounds gate and up before it gates them, and they may not fit in float16.
    if x.dtype == torch.bfloat16 and suits_hopper(groups.typical_rows, n, x, gate_up, gated):
        from tilewright.ops.moe.triton import hopper

        hopper.multiply(x, gate_up, groups, tokens, gated, gate, bias, preact)
        return gated
    itemsize, precision = operand_format(x, gate_up)
    config = gate_up_config(target_of(x.device), itemsize, groups.typical_rows, n, k)
    table = groups.tiles(config.block_m, gated).table
    launch(
        moe_gate_up_gemm, len(table) * ceil_div(n, config.block_n),
        x, gate_up, bias, tokens, table, gated, preact, x.stride(0), *gate_up.stride(),
        K=k, N=n, PADDED_N=padded_n, INTERLEAVED=interleaved,
        GATE=gate, PRECISION=precision, **config.constants(), **with_pdl(x.device),
    )  # fmt: skip
    return gated
