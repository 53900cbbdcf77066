"""The convolution's gradients, in two passes over the forward kernel's tiles.

The first computes the sum again, passes dy back through the activation, and leaves each tile's share of the gradients
of weight and bias, which torch adds up in a fixed order. The second runs the convolution the other way. An initial
state is the tokens at positions below 0, so the same code gives its gradient.
"""

import math

import torch
import triton
import triton.language as tl

from tilewright.ops._common.sequences import counts
from tilewright.ops.activation.triton.functions import slope
from tilewright.ops.convolution.triton.forward import (
    Config,
    Operands,
    config,
    contiguous,
    form_of,
    load_input,
    weighted_sum,
)
from tilewright.ops.convolution.triton.sequences import Sequences, Span, check_offsets, sequence_of, span_of
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.spec import ceil_div, next_power_of_two


@launch_rule("triton.conv_dweight")
def dweight_config(channels: int) -> Config:
    """One warp's sums over a tile's tokens need no barrier."""
    return Config(block_t=32, block_c=min(next_power_of_two(channels), 32), num_warps=1)


@triton.jit(do_not_specialize=["stride", "dy_stride", "count", "tokens"])
def causal_conv_dweight(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: tl.tensor,
    dy: tl.tensor,
    dsum: tl.tensor,
    partials: tl.tensor,
    offsets: tl.tensor,
    flag: tl.tensor,
    stride: tl.tensor,
    dy_stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
) -> None:
    """`partials` is (tiles, taps + 1, channels), with the bias last."""
    BLOCKS: tl.constexpr = (F.CHANNELS + F.BLOCK_C - 1) // F.BLOCK_C
    ACTIVATION: tl.constexpr = F.ACTIVATION
    UNROLL: tl.constexpr = F.UNROLL
    tile, channels = (
        tl.program_id(0) // BLOCKS,
        tl.program_id(0) % BLOCKS * F.BLOCK_C + tl.arange(0, F.BLOCK_C)[None, :],
    )
    conv, sequences = Operands(x, stride, weight, bias, initial, None), Sequences(offsets, None, count, tokens, count)
    token = tile * F.BLOCK_T + tl.arange(0, F.BLOCK_T)[:, None]
    span = span_of(sequences, sequence_of(sequences, token), check_offsets(sequences, flag))
    position, in_row = token - span.start, channels < F.CHANNELS
    mask = in_row & (span.target >= 0)

    gradient = load_float(dy + token.to(tl.int64) * aligned(dy_stride, F.ALIGN) + channels, mask)
    if dsum is not None:
        gradient *= slope(weighted_sum(conv, span, position, channels, in_row, mask, F), ACTIVATION)
        store_float(dsum + token.to(tl.int64) * F.CHANNELS + channels, gradient, mask)
    if partials is not None:
        gradient = tl.where(mask, gradient, span.fill)
        partials += tile.to(tl.int64) * ((F.TAPS + 1) * F.CHANNELS) + channels
        for first in range(0, F.TAPS, UNROLL):
            for step in tl.static_range(UNROLL):
                value = load_input(conv, span, position + (first + step) - (F.TAPS - 1), channels, mask, F)
                tl.store(partials + (first + step) * F.CHANNELS, tl.sum(gradient * value, 0, keep_dims=True), in_row)
        tl.store(partials + F.TAPS * F.CHANNELS, tl.sum(gradient, 0, keep_dims=True), in_row)


@triton.jit
def _input_gradient(
    dsum: tl.tensor, stride: tl.tensor, weight: tl.tensor, dfinal: tl.tensor, span: Span, position: tl.tensor,
    channels: tl.tensor, F: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    UNROLL: tl.constexpr = F.UNROLL
    in_row = channels < F.CHANNELS
    total = tl.zeros((position + channels).shape, tl.float32)
    for first in range(0, F.TAPS, UNROLL):
        for step in tl.static_range(UNROLL):
            reader = position + (F.TAPS - 1) - (first + step)
            at = dsum + (span.start + reader) * aligned(stride, F.ALIGN) + channels
            gradient = load_float(at, in_row & (reader >= 0) & (reader < span.length))
            total += gradient * load_float(weight + channels * F.TAPS + (first + step), in_row)
    if dfinal is not None:
        row = position - span.length + (F.TAPS - 1)
        at = dfinal + (span.target * (F.TAPS - 1) + row) * F.CHANNELS + channels
        total += load_float(at, in_row & (row >= 0) & (span.target >= 0))
    return tl.where(span.target >= 0, total, span.fill)


@triton.jit(do_not_specialize=["stride", "count", "tokens"])
def causal_conv_dx(
    dsum: tl.tensor,
    weight: tl.tensor,
    dfinal: tl.tensor,
    dx: tl.tensor,
    dinitial: tl.tensor,
    offsets: tl.tensor,
    flag: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
) -> None:
    """The tiles of dx, and after them those of all the initial states' rows."""
    BLOCKS: tl.constexpr = (F.CHANNELS + F.BLOCK_C - 1) // F.BLOCK_C
    tile, channels = (
        tl.program_id(0) // BLOCKS,
        tl.program_id(0) % BLOCKS * F.BLOCK_C + tl.arange(0, F.BLOCK_C)[None, :],
    )
    sequences, tiles = Sequences(offsets, None, count, tokens, count), tl.cdiv(tokens, F.BLOCK_T)
    is_valid, in_row = check_offsets(sequences, flag), channels < F.CHANNELS
    if tile < tiles:
        token = tile * F.BLOCK_T + tl.arange(0, F.BLOCK_T)[:, None]
        span = span_of(sequences, sequence_of(sequences, token), is_valid)
        total = _input_gradient(dsum, stride, weight, dfinal, span, token - span.start, channels, F)
        store_float(dx + token.to(tl.int64) * F.CHANNELS + channels, total, in_row & (token < tokens))
    elif dinitial is not None:
        row = (tile - tiles).to(tl.int64) * F.BLOCK_T + tl.arange(0, F.BLOCK_T)[:, None]
        owner = span_of(sequences, row // (F.TAPS - 1), is_valid)
        kept = _input_gradient(dsum, stride, weight, dfinal, owner, row % (F.TAPS - 1) - (F.TAPS - 1), channels, F)
        store_float(dinitial + row * F.CHANNELS + channels, kept, in_row & (row // (F.TAPS - 1) < count))


def backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    initial_state: torch.Tensor | None,
    offsets: torch.Tensor | None,
    dy: torch.Tensor,
    dfinal: torch.Tensor | None,
    activation: str | None,
    needs_dweight: bool,
) -> list[torch.Tensor]:
    """dx, then the gradient of any initial state, then if `needs_dweight` those of weight and bias, in one float32
    array of (taps + 1, channels)."""
    (count, tokens), (channels, taps) = counts(x, offsets), weight.shape
    dx = new_output(x, x.shape)
    dinitial = None if initial_state is None else new_output(initial_state, initial_state.shape)
    outputs = [dx] if dinitial is None else [dx, dinitial]
    if channels == 0:
        return [*outputs, x.new_empty((taps + 1, 0), dtype=torch.float32)] if needs_dweight else outputs

    (x, stride), (dy, dy_stride) = as_rows(x), as_rows(dy)
    weight, bias, initial_state, offsets, dfinal = contiguous(weight, bias, initial_state, offsets, dfinal)
    form, num_warps = form_of(weight, math.gcd(stride, dy_stride, channels), activation), config(channels).num_warps
    tiles, blocks = ceil_div(tokens, form.BLOCK_T), ceil_div(channels, form.BLOCK_C)
    flag = None if offsets is None else fault_flag(x)
    dsum = None if activation is None else new_output(x, (tokens, channels))
    block_t, block_c, dweight_warps = dweight_config(channels)
    parts = ceil_div(tokens, block_t)
    partials = new_output(x, (parts, taps + 1, channels), torch.float32) if needs_dweight else None
    if dsum is not None or needs_dweight:
        launch(
            causal_conv_dweight, parts * ceil_div(channels, block_c),
            x, weight, bias, initial_state, dy, dsum, partials, offsets, flag, stride, dy_stride, count, tokens,
            F=form._replace(BLOCK_T=block_t, BLOCK_C=block_c), num_warps=dweight_warps,
        )  # fmt: skip
    dsum, dsum_stride = (dy, dy_stride) if dsum is None else (dsum, channels)
    state_rows = 0 if dinitial is None else count * (taps - 1)
    launch(
        causal_conv_dx, (tiles + ceil_div(state_rows, form.BLOCK_T)) * blocks,
        dsum, weight, dfinal, dx, dinitial if state_rows else None, offsets, flag, dsum_stride, count, tokens,
        F=form, num_warps=num_warps,
    )  # fmt: skip
    return outputs if partials is None else [*outputs, partials.sum(0)]
