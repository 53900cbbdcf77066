"""y[t] = activation(bias + Σ_j weight[:, j] * x[t - (taps - 1) + j]), and the final state, in one launch.

The op is memory-bound. A tile is loaded once for each tap, all but once from L1, so any count of taps will do.
Only a sequence's first `taps - 1` tokens read its state. An *edge* program takes those, for a block of channels, and
then writes the final state, which may therefore replace the initial one. *Body* programs take all other tokens.
The mixers' kernels call these device functions too.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops._common.sequences import counts
from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.convolution.triton.sequences import Sequences, Span, check_offsets, sequence_of, span_of
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float, rounded, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two


class Config(NamedTuple):
    block_t: int
    block_c: int
    num_warps: int


@launch_rule("triton.conv")
def config(channels: int) -> Config:
    """With fewer channels than threads, each thread loads its own weights, and they skip shared memory."""
    return Config(block_t=64, block_c=min(next_power_of_two(channels), 64), num_warps=4)


class Form(NamedTuple):
    """What is compiled in. If GATED, a row of x is b, c and x, and the result is `c * conv(b * x)`."""

    CHANNELS: int
    TAPS: int
    UNROLL: int
    ACTIVATION: str
    GATED: bool
    ALIGN: int
    BLOCK_T: int
    BLOCK_C: int
    EDGE_T: int

    def programs(self, sequences: int, tokens: int, is_packed: bool) -> int:
        has_body = is_packed or tokens > sequences * (self.TAPS - 1)
        return (sequences + has_body * ceil_div(tokens, self.BLOCK_T)) * ceil_div(self.CHANNELS, self.BLOCK_C)


def form_of(weight: torch.Tensor, stride: int, activation: str | None, gated: bool = False) -> Form:
    channels, taps = weight.shape
    block_t, block_c, _ = config(max(channels, 1))
    unroll, edge_t = taps if taps <= 8 else 1, clamp(next_power_of_two(max(taps - 1, 1)), 1, block_t)
    return Form(channels, taps, unroll, activation or "", gated, math.gcd(8, stride), block_t, block_c, edge_t)


class Operands(NamedTuple):
    x: tl.tensor
    stride: tl.tensor
    weight: tl.tensor
    bias: tl.tensor
    initial: tl.tensor
    final: tl.tensor


@triton.jit
def load_input(
    conv: Operands, span: Span, position: tl.tensor, channels: tl.tensor, mask: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """The input at `position` in its sequence. Those before 0 are the initial state."""
    at = conv.x + (span.start + position) * aligned(conv.stride, F.ALIGN) + channels
    is_token = mask & (position + 0 * channels >= 0)
    value = load_float(at, is_token)
    if F.GATED:
        # Rounded as the state will hold it.
        value = rounded(value * load_float(at + 2 * F.CHANNELS, is_token), conv.final.dtype.element_ty).to(tl.float32)
    if conv.initial is not None:
        row = span.source * (F.TAPS - 1) + position + (F.TAPS - 1)
        is_kept = mask & (position + 0 * channels < 0) & (span.source + 0 * channels >= 0)
        value = tl.where(is_token, value, load_float(conv.initial + row * F.CHANNELS + channels, is_kept))
    return value


@triton.jit
def weighted_sum(
    conv: Operands, span: Span, position: tl.tensor, channels: tl.tensor, in_row: tl.tensor, mask: tl.tensor,
    F: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The result before its activation. `in_row` masks the channels, and `mask` those and the positions."""
    UNROLL: tl.constexpr = F.UNROLL
    total = tl.zeros(mask.shape, tl.float32)
    for first in range(0, F.TAPS, UNROLL):
        for step in tl.static_range(UNROLL):
            value = load_input(conv, span, position + (first + step) - (F.TAPS - 1), channels, mask, F)
            total += value * load_float(conv.weight + channels * F.TAPS + (first + step), in_row)
    if conv.bias is not None:
        total += load_float(conv.bias + channels, in_row)
    return total


@triton.jit
def _outputs(
    conv: Operands, span: Span, position: tl.tensor, channels: tl.tensor, mask: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    ACTIVATION: tl.constexpr = F.ACTIVATION
    result = activate(weighted_sum(conv, span, position, channels, channels < F.CHANNELS, mask, F), ACTIVATION)
    if F.GATED:
        row = conv.x + (span.start + position) * aligned(conv.stride, F.ALIGN)
        result *= load_float(row + F.CHANNELS + channels, mask)
    return result


@triton.jit
def save_state(conv: Operands, span: Span, target: tl.tensor, channels: tl.tensor, F: tl.constexpr) -> None:
    """Writes the last inputs to row `target` of the final states, unless that is -1. `channels` is (1, block)."""
    for first in range(0, F.TAPS - 1, F.EDGE_T):
        rows = first + tl.arange(0, F.EDGE_T)[:, None]
        mask = (rows < F.TAPS - 1) & (channels < F.CHANNELS)
        is_live = mask & (span.target + 0 * rows >= 0)
        value = load_input(conv, span, span.length - (F.TAPS - 1) + rows, channels, is_live, F)
        # In place, a row moves over one that another thread reads.
        tl.debug_barrier()
        at = conv.final + (target * (F.TAPS - 1) + rows) * F.CHANNELS + channels
        store_float(at, tl.where(is_live, value, span.fill), mask & (target + 0 * rows >= 0))


@triton.jit
def convolve_block(
    program: tl.tensor, conv: Operands, y: tl.tensor, sequences: Sequences, flag: tl.tensor, F: tl.constexpr
) -> None:
    """One of `F.programs`."""
    BLOCKS: tl.constexpr = (F.CHANNELS + F.BLOCK_C - 1) // F.BLOCK_C
    block, channels = program // BLOCKS, program % BLOCKS * F.BLOCK_C + tl.arange(0, F.BLOCK_C)[None, :]
    if block < sequences.count:
        span = span_of(sequences, block, check_offsets(sequences, flag))
        for first in range(0, F.TAPS - 1, F.EDGE_T):
            position = first + tl.arange(0, F.EDGE_T)[:, None]
            is_edge = (position < tl.minimum(span.length, F.TAPS - 1)) & (channels < F.CHANNELS)
            edge = tl.where(span.target >= 0, _outputs(conv, span, position, channels, is_edge, F), span.fill)
            store_float(y + (span.start + position) * F.CHANNELS + channels, edge, is_edge)
        if conv.final is not None:
            # A state of the op's own shows a fault as NaN, and a pool is left as it was.
            save_state(conv, span, block.to(tl.int64) if sequences.slots is None else span.target, channels, F)
    else:
        # So that no load waits for the offsets, all tokens are taken for one sequence, and what is wrong is dropped.
        start = (block - sequences.count) * F.BLOCK_T
        token = start + tl.arange(0, F.BLOCK_T)[:, None]
        mask = (token < sequences.tokens) & (channels < F.CHANNELS)
        stateless = Operands(conv.x, conv.stride, conv.weight, conv.bias, None, conv.final)
        body = _outputs(stateless, Span(0, 0, -1, -1, 0.0), token.to(tl.int64), channels, mask, F)
        at, is_valid = y + token.to(tl.int64) * F.CHANNELS + channels, check_offsets(sequences, flag)
        own = span_of(sequences, sequence_of(sequences, start), is_valid)
        if (own.target >= 0) & (start - own.start >= F.TAPS - 1) & (start + F.BLOCK_T <= own.start + own.length):
            store_float(at, body, mask)
        else:
            spans = span_of(sequences, sequence_of(sequences, token), is_valid)
            is_body = (spans.length == 0) | (token - spans.start >= F.TAPS - 1)
            store_float(at, tl.where(spans.target >= 0, body, spans.fill), mask & is_body)


@triton.jit(do_not_specialize=["stride", "count", "tokens"])
def causal_conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    y: tl.tensor,
    offsets: tl.tensor,
    flag: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    conv = Operands(x, stride, weight, bias, initial, final)
    convolve_block(tl.program_id(0), conv, y, Sequences(offsets, None, count, tokens, count), flag, F)


def contiguous(*arrays: torch.Tensor | None) -> list[Any]:
    return [None if x is None else x.contiguous() for x in arrays]


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_state: torch.Tensor | None,
    offsets: torch.Tensor | None,
    activation: str | None,
    return_state: bool,
) -> list[torch.Tensor]:
    """Returns y, and then the final state if `return_state`."""
    refuse_float64("causal_conv", x, weight, bias, initial_state)
    (count, tokens), (channels, taps) = counts(x, offsets), weight.shape
    y = new_output(x, x.shape)
    final = new_output(x, (count, taps - 1, channels)) if return_state else None
    if channels:
        x, stride = as_rows(x)
        form = form_of(weight, stride, activation)
        launch(
            causal_conv_kernel, form.programs(count, tokens, offsets is not None),
            x, *contiguous(weight, bias, initial_state), final, y, *contiguous(offsets),
            None if offsets is None else fault_flag(x), stride, count, tokens,
            F=form, num_warps=config(channels).num_warps, **with_pdl(x.device),
        )  # fmt: skip
    return [y] if final is None else [y, final]
