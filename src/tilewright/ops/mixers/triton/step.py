"""One token of each sequence: the convolution, the gates and the update of the state, which is read and written once.

A program owns BLOCK_V columns of one value head's state, so even one row fills the GPU. Each convolves its own q and
k. Many programs read those channels of the convolution's state, so the next launch moves it, along with the norm.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.activation.triton.functions import activate
from tilewright.ops.convolution.triton.forward import Operands, form_of, weighted_sum
from tilewright.ops.convolution.triton.sequences import Sequences, Span, span_of
from tilewright.ops.mixers.contract import Conv, Decay, Layout, States
from tilewright.ops.mixers.triton.prepare import load_gates
from tilewright.ops.scan.contract import NORMALIZE_EPS
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import launch
from tilewright.runtime.triton.layout import aligned, as_rows
from tilewright.runtime.triton.numerics import load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_EPS = tl.constexpr(NORMALIZE_EPS)


class Config(NamedTuple):
    block_v: int
    num_warps: int
    prefetching: int  # the first programs, which can start before the last kernel ends


@launch_rule("triton.mixer_step")
def config(key_dim: int, value_dim: int) -> Config:
    """With more threads than a key has channels, Triton has each convolve many of them again, at half the speed."""
    num_warps = clamp(next_power_of_two(key_dim) // 32, 1, 4)
    return Config(block_v=next_power_of_two(value_dim) if value_dim <= 64 else 32, num_warps=num_warps, prefetching=512)


@triton.jit
def _prefetch(array: tl.tensor, SIZE: tl.constexpr, part: tl.tensor, PARTS: tl.constexpr) -> None:
    """Brings one of PARTS parts of an array into L2, by sectors."""
    SECTOR: tl.constexpr = 256 // array.dtype.element_ty.primitive_bitwidth
    SECTORS: tl.constexpr = (SIZE + SECTOR * PARTS - 1) // (SECTOR * PARTS)
    for first in range(0, SECTORS, 128):
        sector = part * SECTORS + tl.minimum(first + tl.arange(0, 128), SECTORS - 1)
        at = array + tl.minimum(sector * SECTOR, SIZE - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def _convolved(
    conv: Operands, span: Span, first: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    mask = lanes < WIDTH
    return activate(weighted_sum(conv, span, 0, first + lanes, mask, mask, F), "silu")


@triton.jit(do_not_specialize=["stride", "count", "pool"])
def mixer_step(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rate: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    conv_states: tl.tensor,
    scan_states: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    pool: tl.tensor,
    least_step: float,
    most_step: float,
    F: tl.constexpr,
    L: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PREFETCHING: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (L.value_dim + BLOCK_V - 1) // BLOCK_V
    PARTS: tl.constexpr = BLOCKS * L.value_heads
    STATE: tl.constexpr = L.value_heads * L.key_dim * L.value_dim
    row, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    head, columns, keys = part // BLOCKS, part % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)
    key_head = head % L.heads if L.tiled_heads else head // (L.value_heads // L.heads)
    if USE_PDL and tl.program_id(0) < PREFETCHING:
        # The last kernel may still be writing anything, even this slot. That can only waste a prefetch.
        guess = tl.load(slots + row, volatile=True).to(tl.int64)
        _prefetch(weight, F.CHANNELS * F.TAPS, part, PARTS)
        _prefetch(rate, L.value_heads, part, PARTS)
        _prefetch(step_bias, L.value_heads, part, PARTS)
        if bias is not None:
            _prefetch(bias, F.CHANNELS, part, PARTS)
        if (guess >= 0) & (guess < pool):
            _prefetch(scan_states + guess * STATE, STATE, part, PARTS)
            _prefetch(conv_states + guess * (F.CHANNELS * (F.TAPS - 1)), F.CHANNELS * (F.TAPS - 1), part, PARTS)
    wait_for_inputs(USE_PDL)

    found = span_of(Sequences(None, slots, count, count, pool), row, 1)
    if found.target >= 0:
        cells = (head * L.key_dim + keys[:, None]) * L.value_dim + columns[None, :]
        in_state = (keys[:, None] < L.key_dim) & (columns[None, :] < L.value_dim)
        state = load_float(scan_states + found.source * STATE + cells, in_state & (found.source + 0 * cells >= 0))
        projected += row.to(tl.int64) * aligned(stride, F.ALIGN)
        conv = Operands(projected + L.convolved, 0, weight, bias, conv_states, conv_states)
        span = Span(0, 1, found.source, found.target, 0.0)
        log_decay, beta = load_gates(projected, head, head >= 0, rate, step_bias, least_step, most_step, L)
        q = _convolved(conv, span, L.q + key_head * L.key_dim, keys, L.key_dim, F)
        k = _convolved(conv, span, L.k + key_head * L.key_dim, keys, L.key_dim, F)
        v = _convolved(conv, span, L.v + head * L.value_dim, columns, L.value_dim, F)

        state *= tl.exp(log_decay)
        if L.is_delta:
            q *= tl.rsqrt(tl.sum(q * q) + _EPS) * L.key_dim**-0.5
            k *= tl.rsqrt(tl.sum(k * k) + _EPS)
            state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, axis=0)))[None, :]
            result = tl.zeros_like(v)
        else:
            result = tl.load(skip + head).to(tl.float32) * v
            state += k[:, None] * (beta * v)[None, :]
        tl.store(scan_states + found.target * STATE + cells, state, mask=in_state)
        result += tl.sum(q[:, None] * state, axis=0)
        tl.store(out + (row.to(tl.int64) * L.value_heads + head) * L.value_dim + columns, result, columns < L.value_dim)


def step(
    projected: torch.Tensor,
    conv: Conv,
    states: States,
    layout: Layout,
    decay: Decay,
    step_limits: tuple[float, float],
    skip: torch.Tensor | None,
) -> torch.Tensor:
    """The scan's output in float32, with Mamba-2's skip. The rows of padding are not written."""
    count, (rows, stride) = projected.shape[0], as_rows(projected)
    out = new_output(projected, (count, layout.value_heads * layout.value_dim), torch.float32)
    block_v, num_warps, prefetching = config(layout.key_dim, layout.value_dim)
    launch(
        mixer_step, count * layout.value_heads * ceil_div(layout.value_dim, block_v),
        rows, *conv, *decay, skip, *states, out, stride, count, states.conv.shape[0], *step_limits,
        F=form_of(conv.weight, stride, "silu"), L=layout, BLOCK_K=next_power_of_two(layout.key_dim), BLOCK_V=block_v,
        PREFETCHING=prefetching, num_warps=num_warps, **with_pdl(rows.device),
    )  # fmt: skip
    return out
