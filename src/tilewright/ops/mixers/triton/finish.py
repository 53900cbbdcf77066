"""The launch after a scan: the norm and the gate `silu(z)`. After `step`, it also moves the convolution's state.

A program owns some of one token's heads: a block of them, or for Mamba-2 the group that is normalised together.
`step` writes only the scan's state and `scanned`, so all else is loaded while it still runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.sequences import counts
from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.convolution.triton.forward import Operands, form_of, save_state
from tilewright.ops.convolution.triton.sequences import Sequences, check_offsets, sequence_of, span_of
from tilewright.ops.mixers.contract import Conv, Layout, States
from tilewright.ops.mixers.triton.prepare import check_slots
from tilewright.ops.norm.contract import Norm
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float, store_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_MOVED_PER_PROGRAM = tl.constexpr(256)


class Config(NamedTuple):
    heads: int
    num_warps: int


@launch_rule("triton.mixer_finish")
def config(layout: Layout, is_step: bool) -> Config:
    """A step is too short to be bound by memory, so its threads take fewer elements each."""
    block_v = next_power_of_two(layout.value_dim)
    heads = layout.width // layout.value_dim
    if layout.is_delta:
        heads = clamp((512 if is_step else 2048) // block_v, 1, layout.value_heads)
    return Config(heads, num_warps=clamp(next_power_of_two(heads) * block_v // (256 if is_step else 1024), 4, 16))


@triton.jit(do_not_specialize=["stride", "count", "tokens", "pool"])
def mixer_finish(
    scanned: tl.tensor,
    projected: tl.tensor,
    convolved: tl.tensor,
    skip: tl.tensor,
    weight: tl.tensor,
    conv_states: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    flag: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    pool: tl.tensor,
    eps: float,
    weight_offset: float,
    F: tl.constexpr,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (L.value_heads + HEADS - 1) // HEADS
    program, sequences = tl.program_id(0), Sequences(offsets, slots, count, tokens, pool)
    if program < tokens * BLOCKS:
        token, rows = (program // BLOCKS).to(tl.int64), tl.arange(0, BLOCK_H)[:, None]
        heads, lanes = program % BLOCKS * HEADS + rows, tl.arange(0, BLOCK_V)[None, :]
        channels, is_head = heads * L.value_dim + lanes, (rows < HEADS) & (heads < L.value_heads)
        cells, mask = token * (L.value_heads * L.value_dim) + channels, is_head & (lanes < L.value_dim)
        if conv_states is None:
            wait_for_inputs(USE_PDL)
            value = load_float(scanned + cells, mask)
        gate = activate(load_float(projected + token * aligned(stride, F.ALIGN) + L.z + channels, mask), "silu")
        gain = 1.0
        if weight is not None:
            gain = load_float(weight + (lanes + 0 * heads if L.is_delta else channels), mask) + weight_offset
        if skip is not None:
            value += load_float(convolved + token * F.CHANNELS + L.v + channels, mask) * load_float(
                skip + heads, is_head
            )
        span = span_of(sequences, sequence_of(sequences, program // BLOCKS), check_offsets(sequences, flag))
        if conv_states is not None:
            wait_for_inputs(USE_PDL)
            value = load_float(scanned + cells, mask)

        if L.is_delta:
            gain *= gate
            squares = tl.sum(value * value, axis=1, keep_dims=True)
        else:
            value *= gate
            squares = tl.sum(value * value)
        result = value * tl.rsqrt(squares / L.width + eps) * gain
        store_float(y + cells, tl.where(span.target >= 0, result, span.fill), mask)
    elif conv_states is not None:
        MOVERS: tl.constexpr = (F.CHANNELS + _MOVED_PER_PROGRAM - 1) // _MOVED_PER_PROGRAM
        row, block = (program - tokens * BLOCKS) // MOVERS, (program - tokens * BLOCKS) % MOVERS
        moved = span_of(sequences, row, 1)
        wait_for_inputs(USE_PDL)
        conv = Operands(projected + L.convolved, stride, None, None, conv_states, conv_states)
        save_state(conv, moved, moved.target, block * _MOVED_PER_PROGRAM + tl.arange(0, _MOVED_PER_PROGRAM)[None, :], F)
        check_slots(sequences, row, flag)


def finish(
    scanned: torch.Tensor,
    projected: torch.Tensor,
    conv: Conv,
    states: States,
    offsets: torch.Tensor | None,
    layout: Layout,
    norm: Norm,
    convolved: torch.Tensor | None = None,
    skip: torch.Tensor | None = None,
) -> torch.Tensor:
    """With nothing `convolved`, this follows `step`. The rows of `projected` must need no copy."""
    (count, tokens), (rows, stride), is_step = counts(projected, offsets), as_rows(projected), convolved is None
    y = new_output(projected, (*projected.shape[:-1], layout.groups * layout.width))
    heads, num_warps = config(layout, is_step)
    movers = count * ceil_div(conv.weight.shape[0], _MOVED_PER_PROGRAM.value) if is_step else 0
    launch(
        mixer_finish, tokens * ceil_div(layout.value_heads, heads) + movers,
        scanned, rows, convolved, skip, norm.weight, states.conv if is_step else None, states.slots, offsets, y,
        fault_flag(rows), stride, count, tokens, states.conv.shape[0], norm.eps, norm.weight_offset,
        F=form_of(conv.weight, stride, "silu"), L=layout, HEADS=heads, BLOCK_H=next_power_of_two(heads),
        BLOCK_V=next_power_of_two(layout.value_dim), num_warps=num_warps, **with_pdl(rows.device),
    )  # fmt: skip
    return y
