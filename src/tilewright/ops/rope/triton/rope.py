"""(a, b) -> scale * (a cos θ - b sin θ, b cos θ + a sin θ), with θ = position * inv_freq, after an optional norm.

One kernel serves all three ops: heads of q go to the output, heads of k and v to their caches, and either side may be
absent. A program owns HEADS heads of one of the three, for TOKENS tokens. With few tokens a warp takes one head, so
that it finishes soon. With many, a thread takes wide loads from several heads, which share its sines and cosines.
An input's channels are adjacent; a cache has any strides. No two tokens name the same slot.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.rope.contract import SLOT_FAULTS, Cache
from tilewright.ops.rope.triton.head import load_heads, store_heads, transformed, with_nan
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import aligned, with_adjacent_channels
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_FEW_TOKENS = 32


class Plan(NamedTuple):
    heads: int  # divides the count of q's heads, and of k's
    tokens: int
    warps: int


@launch_rule("triton.rope")
def plan(dim: int, q_heads: int, kv_heads: int, few_tokens: bool) -> Plan:
    block = next_power_of_two(dim)
    if few_tokens:
        return Plan(heads=1, tokens=1, warps=clamp(block // 256, 1, 8))
    heads = next(count for count in (4, 3, 2, 1) if q_heads % count == 0 and kv_heads % count == 0)
    return Plan(heads, tokens=clamp(2048 // block, 1, 64), warps=4)


@triton.jit
def _find_slot(position: tl.tensor, sequence: tl.tensor, paging: tl.tuple) -> tl.tuple:
    """Each token's page, its slot there, whether it has one, and whether its position or page is out of range."""
    block_table, table_stride, table_step, pool, page_size, capacity = paging
    placed = (position >= 0) & (position < capacity)
    is_bad = ~placed & (position != -1)
    page, slot = sequence, position
    if block_table is not None:
        entry = (position // page_size).to(tl.int64)
        page = tl.load(block_table + sequence * table_stride + entry * table_step, mask=placed, other=-1)
        slot = position % page_size
        placed = (page >= 0) & (page < pool)
        is_bad |= ~placed & (page != -1)
    return page.to(tl.int64), slot.to(tl.int64), placed, is_bad


@triton.jit
def _offset(outer: tl.tensor, inner: tl.tensor, head: tl.tensor, strides: tl.tuple, ALIGN: tl.constexpr) -> tl.tensor:
    return outer * aligned(strides[0], ALIGN) + inner * aligned(strides[1], ALIGN) + head * aligned(strides[2], ALIGN)


@triton.jit(
    do_not_specialize=[
        "token_count", "length", "position_stride", "position_step", "table_stride", "table_step",
        "pool", "page_size", "capacity",
        *(f"{part}_{axis}_stride" for part in ("q", "k", "v") for axis in ("batch", "token", "head")),
        *(f"{part}_{axis}_stride" for part in ("key", "value") for axis in ("page", "slot", "head")),
    ]
)  # fmt: skip
def rope_kernel(
    # Not `int` and `float`, which Triton takes to mean 32 bits, never a constant 1, and never None.
    positions: tl.tensor, position_stride: tl.tensor, position_step: tl.tensor,
    token_count: tl.tensor, length: tl.tensor, inv_freq: tl.tensor, cos_scale: float, sin_scale: float,
    q: tl.tensor, q_batch_stride: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    k: tl.tensor, k_batch_stride: tl.tensor, k_token_stride: tl.tensor, k_head_stride: tl.tensor,
    v: tl.tensor, v_batch_stride: tl.tensor, v_token_stride: tl.tensor, v_head_stride: tl.tensor,
    q_weight: tl.tensor, q_eps: tl.tensor, q_weight_offset: float,
    k_weight: tl.tensor, k_eps: tl.tensor, k_weight_offset: float,
    q_out: tl.tensor,
    keys: tl.tensor, key_page_stride: tl.tensor, key_slot_stride: tl.tensor, key_head_stride: tl.tensor,
    key_step: tl.tensor,
    values: tl.tensor, value_page_stride: tl.tensor, value_slot_stride: tl.tensor, value_head_stride: tl.tensor,
    value_step: tl.tensor,
    block_table: tl.tensor, table_stride: tl.tensor, table_step: tl.tensor,
    pool: tl.tensor, page_size: tl.tensor, capacity: tl.tensor, fault: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, ALIGN: tl.constexpr, FAULT: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (Q_HEADS + 2 * KV_HEADS) // HEADS
    head = (tl.program_id(0) % BLOCKS * HEADS).to(tl.int64)
    # In the count's type, so that the division is 32-bit unless there are 2^31 tokens.
    token = (tl.program_id(0) // BLOCKS).to(token_count.dtype) * TOKENS + tl.arange(0, TOKENS)
    mask = token < token_count
    sequence, index = (token // length).to(tl.int64), (token % length).to(tl.int64)
    rotation = inv_freq, cos_scale, sin_scale
    paging = block_table, table_stride, table_step, pool, page_size, capacity
    wait_for_inputs(USE_PDL)
    position = tl.load(positions + sequence * position_stride + index * position_step, mask=mask, other=-1)

    if head < Q_HEADS:
        if q is not None:
            first_q = q + _offset(sequence, index, head, (q_batch_stride, q_token_stride, q_head_stride), ALIGN)
            qs = load_heads(first_q, aligned(q_head_stride, ALIGN), mask, HEADS, DIM, PAIRS, INTERLEAVED)
            qs = transformed(qs, position, rotation, (q_weight, q_eps, q_weight_offset), DIM, PAIRS, INTERLEAVED)
            if k is not None:
                qs = with_nan(qs, _find_slot(position, sequence, paging)[3])
            store_heads(q_out + (token.to(tl.int64) * Q_HEADS + head) * DIM, DIM, 1, qs, mask, DIM, PAIRS, INTERLEAVED)
    elif k is not None:
        k_head, v_head = head - Q_HEADS, head - Q_HEADS - KV_HEADS
        if k_head < KV_HEADS:
            first_k = k + _offset(sequence, index, k_head, (k_batch_stride, k_token_stride, k_head_stride), ALIGN)
            ks = load_heads(first_k, aligned(k_head_stride, ALIGN), mask, HEADS, DIM, PAIRS, INTERLEAVED)
            ks = transformed(ks, position, rotation, (k_weight, k_eps, k_weight_offset), DIM, PAIRS, INTERLEAVED)
            page, slot, placed, is_bad = _find_slot(position, sequence, paging)
            tl.store(fault + tl.zeros_like(position), FAULT, mask=is_bad)
            key = keys + _offset(page, slot, k_head, (key_page_stride, key_slot_stride, key_head_stride), ALIGN)
            store_heads(key, aligned(key_head_stride, ALIGN), key_step, ks, placed, DIM, PAIRS, INTERLEAVED)
        else:
            first_v = v + _offset(sequence, index, v_head, (v_batch_stride, v_token_stride, v_head_stride), ALIGN)
            vs = load_heads(first_v, aligned(v_head_stride, ALIGN), mask, HEADS, DIM, 0, False)
            page, slot, placed, is_bad = _find_slot(position, sequence, paging)
            tl.store(fault + tl.zeros_like(position), FAULT, mask=is_bad)
            value = values + _offset(
                page, slot, v_head, (value_page_stride, value_slot_stride, value_head_stride), ALIGN
            )
            store_heads(value, aligned(value_head_stride, ALIGN), value_step, vs, placed, DIM, 0, False)


class Rotation(NamedTuple):
    inv_freq: torch.Tensor | None = None
    interleaved: bool = False
    cos_scale: float = 1.0
    sin_scale: float = 1.0


class Heads(NamedTuple):
    """One of q, k and v, with its norm. No `eps` means no norm."""

    source: torch.Tensor
    weight: torch.Tensor | None = None
    eps: float | None = None
    weight_offset: float = 0.0


def launch_heads(
    op: str,
    positions: torch.Tensor,
    rotation: Rotation,
    q: Heads | None = None,
    q_out: torch.Tensor | None = None,
    k: Heads | None = None,
    v: Heads | None = None,
    cache: Cache | None = None,
) -> None:
    batch, length, _, dim = next(part for part in (q, k) if part).source.shape
    q_heads, kv_heads = (part.source.shape[2] if part else 0 for part in (q, k))
    heads, tokens, warps = plan(dim, q_heads, kv_heads, batch * length <= _FEW_TOKENS)
    inv_freq, interleaved, cos_scale, sin_scale = rotation
    sources = [None if part is None else with_adjacent_channels(part.source) for part in (q, k, v)]
    strides = [stride for x in (*sources, *(cache or ())[:2]) if x is not None for stride in x.stride()[:3]]
    launch(
        rope_kernel, ceil_div(batch * length, tokens) * ((q_heads + 2 * kv_heads) // heads),
        positions, *(0, *positions.stride())[-2:], batch * length, length,
        None if inv_freq is None else inv_freq.contiguous(), cos_scale, sin_scale,
        *(each for x in sources for each in ((None, 0, 0, 0) if x is None else (x, *x.stride()[:3]))),
        *_norm_arguments(q), *_norm_arguments(k), q_out, *_cache_arguments(cache),
        Q_HEADS=q_heads, KV_HEADS=kv_heads, DIM=dim, PAIRS=0 if inv_freq is None else inv_freq.shape[0],
        INTERLEAVED=interleaved, HEADS=heads, TOKENS=tokens, ALIGN=math.gcd(8, *strides),
        FAULT=SLOT_FAULTS[op].code if cache else 0, num_warps=warps, **with_pdl(positions.device),
    )  # fmt: skip


def _norm_arguments(part: Heads | None) -> tuple[object, ...]:
    if part is None:
        return None, None, 0.0
    return None if part.weight is None else part.weight.contiguous(), part.eps, part.weight_offset


def _cache_arguments(cache: Cache | None) -> tuple[object, ...]:
    if cache is None:
        return (None, 0, 0, 0, 0) * 2 + (None, 0, 0) + (0, 0, 0, None)
    keys, values, table = cache
    pool, page_size = keys.shape[:2]
    return (
        keys, *keys.stride(), values, *values.stride(), table, *((0, 0) if table is None else table.stride()),
        pool, max(page_size, 1), cache.capacity, fault_flag(keys),
    )  # fmt: skip
