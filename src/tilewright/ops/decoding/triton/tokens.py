"""Carries tokens from one step to the next. Both kernels run in every decode step, so each is one warp a block."""

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.decoding.contract import COMMIT_FAULT, INPUT_FAULT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_BLOCK = 64


@triton.jit(do_not_specialize=["count", "previous_count"])
def input_tokens_kernel(
    given: tl.tensor,
    previous: tl.tensor,
    tokens: tl.tensor,
    fault: tl.tensor,
    count: tl.tensor,
    previous_count: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    token = tl.load(given + at, mask=at < count, other=-1)
    is_pending, row = token < -1, -2 - tl.minimum(token, -2)
    is_bad = is_pending & (row >= previous_count)
    sampled = tl.load(previous + row, mask=is_pending & ~is_bad, other=-1)
    tl.store(tokens + at, tl.where(is_pending, sampled, token), mask=at < count)
    tl.store(fault + tl.zeros_like(at), FAULT, mask=is_bad)


@triton.jit(do_not_specialize=["rows", "lines", "vocab", "row_stride", "line_stride"])
def commit_tokens_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    dst: tl.tensor,
    slots: tl.tensor,
    state: tl.tensor,
    fault: tl.tensor,
    rows: tl.tensor,
    lines: tl.tensor,
    vocab: tl.tensor,
    dst_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    line_stride: tl.tensor,
    count_stride: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(USE_PDL)
    token = tl.load(tokens + row, mask=row < rows, other=-1)
    is_token, column = (token >= 0) & (token < vocab), token.to(tl.int64)
    is_bad = (row < rows) & ~is_token
    logit = tl.load(logits + row * row_stride + column * column_stride, mask=is_token, other=float("nan"))
    tl.store(dst + row * dst_stride, tl.where(logit == logit, token, -1), mask=row < rows)
    if slots is not None:
        slot = tl.load(slots + row, mask=row < rows, other=-1).to(tl.int64)
        has_line = (slot >= 0) & (slot < lines)
        is_bad |= ~has_line & (slot != -1)
        count = state + slot * line_stride + column * count_stride
        tl.atomic_add(count, 2, mask=has_line & is_token, sem="relaxed")
    tl.store(fault + tl.zeros_like(row), FAULT, mask=is_bad)


def resolve(given: torch.Tensor, previous: torch.Tensor) -> torch.Tensor:
    tokens, count = new_output(given, given.shape), given.numel()
    launch(
        input_tokens_kernel, ceil_div(count, _BLOCK),
        given.contiguous(), previous.contiguous(), tokens, fault_flag(given), count, previous.shape[0],
        BLOCK=_BLOCK, FAULT=INPUT_FAULT.code, num_warps=1, **with_pdl(given.device),
    )  # fmt: skip
    return tokens


def commit(
    logits: torch.Tensor,
    tokens: torch.Tensor,
    dst: torch.Tensor,
    slots: torch.Tensor | None,
    state: torch.Tensor | None,
) -> None:
    refuse_float64("commit_tokens", logits)
    rows, vocab = logits.shape
    lines, state_strides = (0, (0, 0)) if state is None else (state.shape[0], state.stride())
    launch(
        commit_tokens_kernel, ceil_div(rows, _BLOCK),
        logits, tokens.contiguous(), dst, None if slots is None else slots.contiguous(), state, fault_flag(logits),
        rows, lines, vocab, dst.stride(0), *logits.stride(), *state_strides,
        BLOCK=_BLOCK, FAULT=COMMIT_FAULT.code, num_warps=1, **with_pdl(logits.device),
    )  # fmt: skip
