"""The launch before a scan, and all of `conv_mixer`: the convolution on the pool. Further programs make the gates."""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.ops._common.sequences import counts
from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.convolution.triton.forward import Operands, config, convolve_block, form_of
from tilewright.ops.convolution.triton.sequences import Sequences, span_of
from tilewright.ops.mixers.contract import Conv, Decay, Layout, States
from tilewright.ops.scan.contract import BAD_SLOT
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import as_rows
from tilewright.runtime.triton.numerics import load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div

_BAD_SLOT = tl.constexpr(BAD_SLOT.code)
_GATES_PER_PROGRAM = tl.constexpr(512)


@triton.jit
def load_gates(
    row: tl.tensor, head: tl.tensor, mask: tl.tensor, rate: tl.tensor, step_bias: tl.tensor, least_step: tl.tensor,
    most_step: tl.tensor, L: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`log_decay` and `beta`, from a row of the projection. Mamba-2's beta is its step."""
    step = activate(load_float(row + L.a + head, mask) + load_float(step_bias + head, mask), "softplus")
    if L.is_delta:
        beta = tl.sigmoid(load_float(row + L.b + head, mask))
    else:
        step = tl.where(step < least_step, least_step, step)
        step = tl.where(step > most_step, most_step, step)
        beta = step
    return load_float(rate + head, mask) * step, beta


@triton.jit
def check_slots(sequences: Sequences, index: tl.tensor, flag: tl.tensor) -> None:
    tl.store(flag, _BAD_SLOT, mask=span_of(sequences, index, 1).fill != 0)


@triton.jit(do_not_specialize=["stride", "count", "tokens", "pool", "conv_programs"])
def mixer_prepare(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    conv_states: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    rate: tl.tensor,
    step_bias: tl.tensor,
    gates: tl.tensor,
    flag: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    pool: tl.tensor,
    conv_programs: tl.tensor,
    least_step: float,
    most_step: float,
    FIRST: tl.constexpr,
    F: tl.constexpr,
    L: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    program, sequences = tl.program_id(0), Sequences(offsets, slots, count, tokens, pool)
    wait_for_inputs(USE_PDL)
    if program < conv_programs:
        conv = Operands(projected + FIRST, stride, weight, bias, conv_states, conv_states)
        convolve_block(program, conv, y, sequences, flag, F)
        check_slots(sequences, program, flag)
    elif gates is not None:
        at = (program - conv_programs).to(tl.int64) * _GATES_PER_PROGRAM + tl.arange(0, _GATES_PER_PROGRAM)
        token, head = at // L.value_heads, at % L.value_heads
        mask = token < tokens
        log_decay, beta = load_gates(projected + token * stride, head, mask, rate, step_bias, least_step, most_step, L)
        tl.store(gates + at, log_decay, mask=mask)
        tl.store(gates + tokens.to(tl.int64) * L.value_heads + at, beta, mask=mask)


def prepare(
    projected: torch.Tensor,
    conv: Conv,
    states: States,
    offsets: torch.Tensor | None,
    layout: Layout | None = None,
    decay: Decay | None = None,
    step_limits: tuple[float, float] = (0.0, 0.0),
) -> tuple[torch.Tensor, Any]:
    """The convolved channels, and `log_decay` stacked on `beta`. With no `layout`, LFM2's result and no gates."""
    (count, tokens), channels, leading = counts(projected, offsets), conv.weight.shape[0], projected.shape[:-1]
    y = new_output(projected, (*leading, channels))
    gates = None if layout is None else new_output(projected, (2, *leading, layout.value_heads), torch.float32)
    if channels:
        rows, stride = as_rows(projected)
        form = form_of(conv.weight, stride, None if layout is None else "silu", gated=layout is None)
        conv_programs = form.programs(count, tokens, offsets is not None)
        gate_programs = 0 if layout is None else ceil_div(tokens * layout.value_heads, _GATES_PER_PROGRAM.value)
        launch(
            mixer_prepare, conv_programs + gate_programs,
            rows, *conv, states.conv, states.slots, offsets, y, *(decay or (None, None)), gates, fault_flag(rows),
            stride, count, tokens, states.conv.shape[0], conv_programs, *step_limits,
            FIRST=0 if layout is None else layout.convolved, F=form, L=layout,
            num_warps=config(channels).num_warps, **with_pdl(rows.device),
        )  # fmt: skip
    return y, gates
