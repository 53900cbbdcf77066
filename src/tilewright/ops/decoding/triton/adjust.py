"""The bias, the penalties and the mask, in one pass. A program takes a block of a row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.decoding import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_MASK_BITS = tl.constexpr(contract.MASK_BITS)


class Config(NamedTuple):
    block: int
    num_warps: int


@launch_rule("triton.adjust_logits")
def config(vocab: int) -> Config:
    block = clamp(next_power_of_two(vocab), 32, 1024)
    return Config(block, num_warps=clamp(block // 256, 1, 4))


@triton.jit(do_not_specialize=["lines", "mask_stride"])
def adjust_logits_kernel(
    logits: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    bias: tl.tensor,
    penalties: tl.tensor,
    mask: tl.tensor,
    adjusted: tl.tensor,
    fault: tl.tensor,
    lines: tl.tensor,
    row_stride: tl.tensor,
    counts_stride: tl.tensor,
    bias_stride: tl.tensor,
    mask_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    in_row = columns < VOCAB
    wait_for_inputs(USE_PDL)
    x = tl.load(logits + row * row_stride + columns, mask=in_row, other=0.0)
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
        if (slot >= 0) & (slot < lines):
            seen = tl.load(counts + slot * counts_stride + columns, mask=in_row, other=0)
            x += tl.load(bias + slot * bias_stride + columns, mask=in_row, other=0.0)
            repetition = tl.load(penalties + 3 * row)
            presence, frequency = tl.load(penalties + 3 * row + 1), tl.load(penalties + 3 * row + 2)
            x = tl.where(seen > 0, tl.where(x < 0, x * repetition, tl.div_rn(x, repetition)), x)
            x = tl.where(seen > 1, x - (presence + frequency * (seen >> 1).to(tl.float32)), x)
        elif slot != -1:
            x = tl.full([BLOCK], float("nan"), tl.float32)
            tl.store(fault, FAULT)
    if mask is not None:
        words = tl.load(mask + row * mask_stride + columns // _MASK_BITS, mask=in_row, other=0)
        x = tl.where((words >> (columns % _MASK_BITS)) & 1 != 0, x, float("-inf"))
    tl.store(adjusted + row * VOCAB + columns, x, mask=in_row)


def adjust(
    logits: torch.Tensor,
    slots: torch.Tensor | None,
    counts: torch.Tensor | None,
    bias: torch.Tensor | None,
    penalties: torch.Tensor | None,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    refuse_float64("adjust_logits", logits)
    adjusted, (rows, vocab) = new_output(logits, logits.shape), logits.shape
    lines = 0 if counts is None else counts.shape[0]
    (source, counts, bias, mask), strides = zip(
        *((None, 0) if x is None else as_rows(x) for x in (logits, counts, bias, mask)), strict=True
    )
    slots, penalties = (None if x is None else x.contiguous() for x in (slots, penalties))
    block, num_warps = config(vocab)
    launch(
        adjust_logits_kernel, rows * ceil_div(vocab, block),
        source, slots, counts, bias, penalties, mask, adjusted, fault_flag(logits), lines, *strides,
        VOCAB=vocab, BLOCK=block, FAULT=contract.ADJUST_FAULT.code, num_warps=num_warps, **with_pdl(logits.device),
    )  # fmt: skip
    return adjusted
