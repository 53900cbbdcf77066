"""The grouped GEMM of quantised experts, which finds an expert's weight, and runs `linear`'s main loop on it.

A tile decodes its own weights. With many rows for each expert, each of its tiles would decode them again. So a slab of
experts is then dequantised into a bounded scratch, and the dense kernels multiply its rows. A stack's words have a row
for each weight row of each expert.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.triton.quantized_gemm import BLOCK_K, GROUP_M, gemm_config, gemm_mainloop
from tilewright.ops.moe.triton import grouped_gemm
from tilewright.ops.moe.triton.gate import Gate, store_gated
from tilewright.ops.moe.triton.schedule import Groups, find_tile, source_rows
from tilewright.quant.triton.decode import codebook_for
from tilewright.quant.triton.dequantize import dequantize_into
from tilewright.quant.weight import Rows
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch, target_of
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div


class SlabConfig(NamedTuple):
    enabled: bool
    max_bytes: int  # or one expert, if that is more


@launch_rule("triton.moe_slabs")
def slab_config(typical_rows: int) -> SlabConfig:
    return SlabConfig(enabled=typical_rows >= 256, max_bytes=256 << 20)


@triton.jit(do_not_specialize=["steps"])
def moe_quantized_gemm(
    x: tl.tensor,
    words: tl.tensor,
    codebook: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    steps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    GATE: tl.constexpr,
    N: tl.constexpr,
    LAYOUT: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    USE_PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    expert, first, end, tile_n = find_tile(table, (N + BLOCK_N - 1) // BLOCK_N, GROUP_M)
    if first == end:
        return
    # Rows that no expert owns get zeros.
    end_step, owned_end = tl.where(expert < 0, 0, steps), tl.where(expert < 0, 0, end)
    words += tl.maximum(expert, 0) * N * LAYOUT.row_words
    rows = first.to(tl.int64) + tl.arange(0, BLOCK_M)
    in_rows = rows < end
    # A row past the end repeats the last, which spares the loop a mask.
    x_rows = x + source_rows(tokens, tl.minimum(rows, end - 1), rows < owned_end) * x_stride
    first_n = tile_n * BLOCK_N
    acc = gemm_mainloop(
        x_rows, words, first_n, 0, end_step, N, GATE.gated, LAYOUT, PRECISION, BLOCK_N, WARPS, codebook, USE_PTX
    )
    store_gated(acc, rows, in_rows, first_n, N, expert, bias, out, None, N, GATE)


def _gemm(
    x: torch.Tensor,
    stack: Rows,
    groups: Groups,
    out: torch.Tensor,
    gate: Gate,
    bias: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
) -> None:
    n, k = len(stack.words) // groups.num_experts, x.shape[-1]
    config = gemm_config(groups.typical_rows, len(stack.words), k, x.element_size(), target_of(x.device))
    table = groups.tiles(config.block_m, out).table
    x, x_stride = as_rows(x)
    launch(
        moe_quantized_gemm, len(table) * ceil_div(n, config.block_n),
        x, stack.words, codebook_for(*stack), table, tokens, x_stride, ceil_div(k, BLOCK_K.value), bias, out,
        GATE=gate, N=n, **config.constants(x, stack.format), **with_pdl(x.device),
    )  # fmt: skip


def _takes_slabs(stack: Rows, groups: Groups) -> bool:
    return slab_config(groups.typical_rows).enabled and stack.words.numel() > 0


def _slabs(x: torch.Tensor, stack: Rows, groups: Groups) -> Iterator[tuple[torch.Tensor, Groups, int]]:
    """Each slab's weights in x's dtype, which the next slab overwrites, the rows that it owns, and its first expert."""
    num_experts, n, k = groups.num_experts, len(stack.words) // groups.num_experts, x.shape[-1]
    most = max(slab_config(groups.typical_rows).max_bytes // (n * k * x.element_size()), 1)
    slab_experts = ceil_div(num_experts, ceil_div(num_experts, most))
    scratch = new_output(x, (slab_experts, n, k))
    for first in range(0, num_experts, slab_experts):
        end = min(first + slab_experts, num_experts)
        slab = scratch[: end - first]
        dequantize_into([stack._replace(words=stack.words[first * n : end * n])], slab)
        yield slab, groups.part(first, end), first


def multiply_gate_up(
    x: torch.Tensor, gate_up: Rows, bias: torch.Tensor | None, tokens: torch.Tensor, groups: Groups, gate: Gate
) -> torch.Tensor:
    gated = new_output(x, (groups.row_count, len(gate_up.words) // groups.num_experts // gate.sides))
    if _takes_slabs(gate_up, groups):
        for slab, part, first in _slabs(x, gate_up, groups):
            own_bias = None if bias is None else bias[first:]
            grouped_gemm.multiply_gate_up(x, slab, own_bias, tokens, part, gate, out=gated)
    else:
        _gemm(x, gate_up, groups, gated, gate, bias, tokens)
    return gated


def multiply(x: torch.Tensor, stack: Rows, groups: Groups) -> torch.Tensor:
    out = new_output(x, (groups.row_count, len(stack.words) // groups.num_experts))
    if _takes_slabs(stack, groups):
        if not groups.is_trusted:
            out.zero_()
        for slab, part, _ in _slabs(x, stack, groups):
            grouped_gemm.multiply(x, slab, part, out=out)
        groups.check(out)
    else:
        _gemm(x, stack, groups, out, Gate())
    return out
