"""The matmuls of quantised experts. The kernels find an expert's weight, and run `linear`'s main loops on it.

A few tokens take a GEMV for each route. Sorted rows take a grouped GEMM, in which a tile decodes its own weights. With
many rows for each expert, each of its tiles would decode them again. So a slab of experts is then dequantised into a
bounded scratch, and the dense kernels multiply its rows. A stack's words have a row for each weight row of each expert.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.epilogue import Epilogue, store_interleaved
from tilewright.ops.linear.triton.quantized_gemm import BLOCK_K, GROUP_M, gemm_config, gemm_mainloop
from tilewright.ops.linear.triton.quantized_gemv import find_work, gemv_mainloop, gemv_settings
from tilewright.ops.moe.contract import BAD_EXPERT, SLOT_OF_BAD_EXPERT
from tilewright.ops.moe.triton import grouped_gemm
from tilewright.ops.moe.triton.schedule import Groups, find_tile, source_rows
from tilewright.quant.triton.dequantize import dequantize_into
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_BAD_EXPERT, _SLOT_OF_BAD_EXPERT = tl.constexpr(BAD_EXPERT.code), tl.constexpr(SLOT_OF_BAD_EXPERT)


class SlabConfig(NamedTuple):
    enabled: bool
    max_bytes: int  # or one expert, if that is more


@launch_rule("triton.moe_slabs")
def slab_config(typical_rows: int) -> SlabConfig:
    return SlabConfig(enabled=typical_rows >= 256, max_bytes=256 << 20)


@triton.jit(do_not_specialize=["route_count", "passes", "first_column"])
def moe_quantized_gemv(
    x: tl.tensor,
    words: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    fault: tl.tensor,
    route_count: tl.tensor,
    x_stride: tl.tensor,
    passes: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    route, first_n, end_n = find_work(route_count, passes, N, BLOCK_N)
    wait_for_inputs(USE_PDL)
    expert = tl.load(experts + route).to(tl.int64)
    is_bad = (expert < -1) | (expert >= EXPERTS)
    if slots is not None:
        tl.store(fault, _BAD_EXPERT, mask=is_bad)
        tl.store(slots + route, tl.where(is_bad, _SLOT_OF_BAD_EXPERT, tl.where(expert < 0, -1, route)).to(tl.int32))
    if (expert < 0) | (expert >= EXPERTS):
        return
    words += expert * N * LAYOUT.row_words
    x_row = x + route // TOP_K * x_stride
    acc, _ = gemv_mainloop(x_row, words, None, 0.0, first_n, end_n, N, GATED, LAYOUT, BLOCK_N, BLOCK_GROUPS, USE_PDL)
    rows = route + tl.zeros((1,), tl.int64)
    epilogue = y, bias, residual, residual_stride, scale
    store_interleaved(acc, rows, rows >= 0, first_n, end_n, epilogue, y_stride, first_column, N, GATED, ACTIVATION)


@triton.jit(do_not_specialize=["steps", "first_column"])
def moe_quantized_gemm(
    x: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    routes: tl.tensor,
    x_stride: tl.tensor,
    steps: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    scale: float,
    y_stride: tl.tensor,
    first_column: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    expert, first, end, tile_n = find_tile(table, (N + BLOCK_N - 1) // BLOCK_N, GROUP_M)
    if first == end:
        return
    # Rows that no expert owns get zeros.
    end_step, owned_end = tl.where(expert < 0, 0, steps), tl.where(expert < 0, 0, end)
    words += expert * N * LAYOUT.row_words
    rows = first.to(tl.int64) + tl.arange(0, BLOCK_M)
    in_rows = rows < end
    # A row past the end repeats the last, which spares the loop a mask.
    x_rows = x + source_rows(routes, tl.minimum(rows, end - 1), rows < owned_end, TOP_K) * x_stride
    first_n = tile_n * BLOCK_N
    acc = gemm_mainloop(x_rows, words, first_n, 0, end_step, N, GATED, LAYOUT, PRECISION, BLOCK_N, WARPS)
    epilogue = y, bias, residual, residual_stride, scale
    store_interleaved(acc, rows, in_rows, first_n, N, epilogue, y_stride, first_column, N, GATED, ACTIVATION)


def _gemv(
    x: torch.Tensor,
    stack: Rows,
    num_experts: int,
    experts: torch.Tensor,
    top_k: int,
    epilogue: Epilogue,
    slots: torch.Tensor | None = None,
) -> None:
    """Route r takes `x[r // top_k]`. With `slots`, this also checks the experts, and gives route r the slot r."""
    programs, passes, constants = gemv_settings(x, experts.numel(), len(stack.words) // num_experts, stack.format)
    x, x_stride = as_rows(x)
    launch(
        moe_quantized_gemv, programs,
        x, stack.words, experts, slots, None if slots is None else fault_flag(x), experts.numel(), x_stride, passes,
        *epilogue.arguments(), epilogue.y.shape[-1], 0,
        **epilogue.constants(), EXPERTS=num_experts, TOP_K=top_k, **constants,
    )  # fmt: skip


def unsorted_rows(
    x: torch.Tensor, gate_up: Rows, down: Rows, num_experts: int, experts: torch.Tensor, activation: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each route's output, and the slots with which to combine them."""
    experts, slots = experts.contiguous(), new_output(x, experts.shape, torch.int32)
    gated = new_output(x, (experts.numel(), len(gate_up.words) // num_experts // 2))
    _gemv(
        x, gate_up, num_experts, experts, experts.shape[-1], Epilogue(gated, activation=activation, gated=True), slots
    )
    rows = new_output(x, (experts.numel(), x.shape[-1]))
    _gemv(gated, down, num_experts, experts, 1, Epilogue(rows))
    return rows, slots


def _gemm(
    x: torch.Tensor, stack: Rows, groups: Groups, epilogue: Epilogue, routes: torch.Tensor | None = None, top_k: int = 1
) -> None:
    n, k = len(stack.words) // groups.num_experts, x.shape[-1]
    config = gemm_config(groups.typical_rows, len(stack.words), k, x.element_size(), target_of(x.device))
    table = groups.tiles(config.block_m, epilogue.y).table
    x, x_stride = as_rows(x)
    launch(
        moe_quantized_gemm, len(table) * ceil_div(n, config.block_n),
        x, stack.words, table, routes, x_stride, ceil_div(k, BLOCK_K.value),
        *epilogue.arguments(), epilogue.y.shape[-1], 0,
        **epilogue.constants(), TOP_K=top_k, N=n, **config.constants(x, stack.format), **with_pdl(x.device),
    )  # fmt: skip


def _takes_slabs(stack: Rows, groups: Groups) -> bool:
    return slab_config(groups.typical_rows).enabled and stack.words.numel() > 0


def _slabs(x: torch.Tensor, stack: Rows, groups: Groups) -> Iterator[tuple[torch.Tensor, Groups]]:
    """Each slab's weights in x's dtype, which the next slab overwrites, and the rows that it owns."""
    num_experts, n, k = groups.num_experts, len(stack.words) // groups.num_experts, x.shape[-1]
    most = max(slab_config(groups.typical_rows).max_bytes // (n * k * x.element_size()), 1)
    slab_experts = ceil_div(num_experts, ceil_div(num_experts, most))
    scratch = new_output(x, (slab_experts, n, k))
    for first in range(0, num_experts, slab_experts):
        end = min(first + slab_experts, num_experts)
        slab = scratch[: end - first]
        dequantize_into([stack._replace(words=stack.words[first * n : end * n])], slab)
        yield slab, groups.part(first, end)


def multiply_gate_up(
    x: torch.Tensor, gate_up: Rows, routes: torch.Tensor, groups: Groups, top_k: int, activation: str | None
) -> torch.Tensor:
    gated = new_output(x, (groups.row_count, len(gate_up.words) // groups.num_experts // 2))
    if _takes_slabs(gate_up, groups):
        for slab, part in _slabs(x, gate_up, groups):
            grouped_gemm.multiply_gate_up(x, slab, routes, part, top_k, activation, out=gated)
    else:
        _gemm(x, gate_up, groups, Epilogue(gated, activation=activation, gated=True), routes, top_k)
    return gated


def multiply(x: torch.Tensor, stack: Rows, groups: Groups) -> torch.Tensor:
    out = new_output(x, (groups.row_count, len(stack.words) // groups.num_experts))
    if _takes_slabs(stack, groups):
        if not groups.is_trusted:
            out.zero_()
        for slab, part in _slabs(x, stack, groups):
            grouped_gemm.multiply(x, slab, part, out=out)
        groups.check(out)
    else:
        _gemm(x, stack, groups, Epilogue(out))
    return out
