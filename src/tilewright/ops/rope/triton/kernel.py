"""(a, b) -> scale * (a cos θ - b sin θ, b cos θ + a sin θ), with θ = position * inv_freq, after an optional norm.

One kernel serves `rope`, `write_kv` and `rope_and_cache`: heads of q go to the output, heads of k and v to the KV
cache, and either side may be absent. A program owns BLOCK_H heads of one of the three, for BLOCK_M tokens. In decode
a warp takes one head, for latency. In prefill a thread takes vectorised loads from several heads, which share its
sines and cosines.

In registers a head is `(a, b, rest)`: the two members of each of its PAIRS rotated pairs, and the channels that pass
through. Each is a (tokens, channels) tile, or a placeholder of zeros if it has no channels.

An input's channels are adjacent, and a cache may have any strides. No two tokens may name the same slot.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.rope.contract import SLOT_FAULTS, KVCache, query_heads
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.triton.fp8 import kernel_view, narrowed
from tilewright.runtime.triton.launch import fault_flag, launch
from tilewright.runtime.triton.layout import aligned, with_adjacent_channels
from tilewright.runtime.triton.numerics import load_float
from tilewright.runtime.triton.pdl import wait_for_inputs, with_pdl
from tilewright.spec import ceil_div, clamp, next_power_of_two

_MAX_DECODE_TOKENS = 32


class Config(NamedTuple):
    block_h: int  # divides the number of q's heads, and of k's
    block_m: int
    num_warps: int


@launch_rule("triton.rope")
def config(dim: int, q_heads: int, kv_heads: int, is_decode: bool) -> Config:
    block_d = next_power_of_two(dim)
    if is_decode:
        return Config(block_h=1, block_m=1, num_warps=clamp(block_d // 256, 1, 8))
    block_h = next(count for count in (4, 3, 2, 1) if q_heads % count == 0 and kv_heads % count == 0)
    return Config(block_h, block_m=clamp(2048 // block_d, 1, 64), num_warps=4)


@triton.constexpr_function
def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _offsets(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, _next_power_of_two(COUNT))[None, :]


@triton.jit
def _load_head(
    head: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    a = tl.zeros((1, 1), tl.float32)
    b, rest = a, a
    if PAIRS > 0:
        if INTERLEAVED:
            offsets = _offsets(2 * PAIRS)
            both = load_float(head + offsets, mask & (offsets < 2 * PAIRS))
            a, b = tl.split(tl.reshape(both, (both.shape[0], _next_power_of_two(PAIRS), 2)))
        else:
            offsets = _offsets(PAIRS)
            a = load_float(head + offsets, mask & (offsets < PAIRS))
            b = load_float(head + PAIRS + offsets, mask & (offsets < PAIRS))
    if DIM > 2 * PAIRS:
        channels = 2 * PAIRS + _offsets(DIM - 2 * PAIRS)
        rest = load_float(head + channels, mask & (channels < DIM))
    return a, b, rest


@triton.jit
def _load_heads(
    first: tl.tensor,
    head_stride: tl.tensor,
    mask: tl.tensor,
    BLOCK_H: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """A tuple, not a third axis, so that one thread holds the same channels of every head."""
    heads: tl.tuple = ()
    for _ in tl.static_range(BLOCK_H):
        heads += (_load_head(first[:, None], mask[:, None], DIM, PAIRS, INTERLEAVED),)
        first += head_stride
    return heads


@triton.jit
def _store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrowed(value, pointers.dtype.element_ty), mask=mask)


@triton.jit
def _store_heads(
    first: tl.tensor,
    head_stride: tl.tensor,
    dim_stride: tl.tensor,
    heads: tl.tuple,
    mask: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    for index in tl.static_range(len(heads)):
        _store_head(first[:, None], dim_stride, heads[index], mask[:, None], DIM, PAIRS, INTERLEAVED)
        first += head_stride


@triton.jit
def _store_head(
    head: tl.tensor,
    dim_stride: tl.tensor,
    parts: tl.tuple,
    mask: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    a, b, rest = parts
    if PAIRS > 0:
        if INTERLEAVED:
            offsets = _offsets(2 * PAIRS).to(tl.int64)
            _store(head + offsets * dim_stride, tl.interleave(a, b), mask & (offsets < 2 * PAIRS))
        else:
            offsets = _offsets(PAIRS).to(tl.int64)
            _store(head + offsets * dim_stride, a, mask & (offsets < PAIRS))
            _store(head + (PAIRS + offsets) * dim_stride, b, mask & (offsets < PAIRS))
    if DIM > 2 * PAIRS:
        channels = 2 * PAIRS + _offsets(DIM - 2 * PAIRS).to(tl.int64)
        _store(head + channels * dim_stride, rest, mask & (channels < DIM))


@triton.jit
def sin_cos(x: tl.tensor) -> tl.tuple:
    """Within about 1e-7 up to |x| = 2^30. `tl.sin` and `tl.cos` each reduce x, with a loop in memory past 105,615."""
    # x / 2π modulo 1, in units of 2^-32. The top two bits are the quadrant.
    turns = (x.to(tl.float64) * 683565275.5764316).to(tl.int64).to(tl.int32)
    quadrant = ((turns >> 29) + 1) >> 1
    r = tl.where(tl.abs(x) >= 0.75, (turns << 2).to(tl.float32) * (1.5707963267948966 / 4294967296.0), x)
    s = r * r
    sine = r + r * s * (-1.0 / 6.0 + s * (1.0 / 120.0 + s * (-1.0 / 5040.0 + s * (1.0 / 362880.0))))
    cosine = 1.0 + s * (-0.5 + s * (1.0 / 24.0 + s * (-1.0 / 720.0 + s * (1.0 / 40320.0 - s * (1.0 / 3628800.0)))))
    is_odd = (quadrant & 1) != 0
    sign = tl.where((quadrant & 2) != 0, -1.0, 1.0)
    return sign * tl.where(is_odd, cosine, sine), sign * tl.where(is_odd, -sine, cosine)


@triton.jit
def _norm_and_rotate(
    heads: tl.tuple,
    position: tl.tensor,
    rotation: tl.tuple,
    norm: tl.tuple,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Each of `heads`, normalised if `norm` has an eps, then rotated."""
    inv_freq, cos_scale, sin_scale = rotation
    weight, eps, weight_offset = norm
    if weight is not None:
        gain_a, gain_b, gain_rest = _load_head(weight, tl.full((1, 1), True, tl.int1), DIM, PAIRS, INTERLEAVED)
    if PAIRS > 0:
        offsets = _offsets(PAIRS)
        sin, cos = sin_cos(position.to(tl.float32)[:, None] * load_float(inv_freq + offsets, offsets < PAIRS))
        sin, cos = sin * sin_scale, cos * cos_scale
    results: tl.tuple = ()
    for index in tl.static_range(len(heads)):
        a, b, rest = heads[index]
        if eps is not None:
            squares = tl.zeros((a.shape[0], 1), tl.float32)
            if PAIRS > 0:
                squares += tl.sum(a * a + b * b, axis=1, keep_dims=True)
            if DIM > 2 * PAIRS:
                squares += tl.sum(rest * rest, axis=1, keep_dims=True)
            rstd = tl.rsqrt(squares / DIM + eps)
            a, b, rest = a * rstd, b * rstd, rest * rstd
        if weight is not None:
            a, b, rest = a * (gain_a + weight_offset), b * (gain_b + weight_offset), rest * (gain_rest + weight_offset)
        if PAIRS > 0:
            a, b = a * cos - b * sin, b * cos + a * sin
        results += ((a, b, rest),)
    return results


@triton.jit
def _with_nan(heads: tl.tuple, is_bad: tl.tensor) -> tl.tuple:
    """`heads`, with NaN for each token that `is_bad`."""
    factor = tl.where(is_bad, float("nan"), 1.0)[:, None]
    results: tl.tuple = ()
    for index in tl.static_range(len(heads)):
        a, b, rest = heads[index]
        results += ((a * factor, b * factor, rest * factor),)
    return results


@triton.jit
def find_slot(position: tl.tensor, sequence: tl.tensor, paging: tl.tuple) -> tl.tuple:
    """Each token's page, its slot there, whether it has one, and whether its position or page is out of range."""
    block_table, slots, index, table_batch_stride, table_page_stride, num_pages, page_size, capacity = paging
    if slots is not None:
        position = tl.load(slots + sequence * table_batch_stride + index * table_page_stride, mask=index >= 0, other=-1)
    has_slot = (position >= 0) & (position < capacity)
    is_bad = ~has_slot & (position != -1)
    page, slot = sequence, position
    if slots is not None:
        page, slot = position // page_size, position % page_size
    if block_table is not None:
        entry = (position // page_size).to(tl.int64)
        page = tl.load(block_table + sequence * table_batch_stride + entry * table_page_stride, mask=has_slot, other=-1)
        slot = position % page_size
        has_slot = (page >= 0) & (page < num_pages)
        is_bad |= ~has_slot & (page != -1)
    return page.to(tl.int64), slot.to(tl.int64), has_slot, is_bad


@triton.jit
def _head_offset(
    outer: tl.tensor, inner: tl.tensor, head: tl.tensor, strides: tl.tuple, ALIGN: tl.constexpr
) -> tl.tensor:
    return outer * aligned(strides[0], ALIGN) + inner * aligned(strides[1], ALIGN) + head * aligned(strides[2], ALIGN)


@triton.jit(
    do_not_specialize=[
        "num_tokens", "length", "num_pages", "page_size", "capacity",
        "position_batch_stride", "position_token_stride", "table_batch_stride", "table_page_stride",
        *(f"{part}_{axis}_stride" for part in ("q", "k", "v") for axis in ("batch", "token", "head")),
        *(f"{part}_{axis}_stride" for part in ("key", "value") for axis in ("page", "slot", "head")),
    ]
)  # fmt: skip
def rope_kernel(
    # Not `int` and `float`, which Triton takes to mean 32 bits, never a constant 1, and never None.
    positions: tl.tensor, position_batch_stride: tl.tensor, position_token_stride: tl.tensor,
    num_tokens: tl.tensor, length: tl.tensor, inv_freq: tl.tensor, cos_scale: float, sin_scale: float,
    q: tl.tensor, q_batch_stride: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    k: tl.tensor, k_batch_stride: tl.tensor, k_token_stride: tl.tensor, k_head_stride: tl.tensor,
    v: tl.tensor, v_batch_stride: tl.tensor, v_token_stride: tl.tensor, v_head_stride: tl.tensor,
    q_weight: tl.tensor, q_eps: tl.tensor, q_weight_offset: float,
    k_weight: tl.tensor, k_eps: tl.tensor, k_weight_offset: float,
    v_weight: tl.tensor, v_eps: tl.tensor, v_weight_offset: float,
    q_out: tl.tensor,
    k_cache: tl.tensor, key_page_stride: tl.tensor, key_slot_stride: tl.tensor, key_head_stride: tl.tensor,
    key_dim_stride: tl.tensor,
    v_cache: tl.tensor, value_page_stride: tl.tensor, value_slot_stride: tl.tensor, value_head_stride: tl.tensor,
    value_dim_stride: tl.tensor,
    block_table: tl.tensor, slots: tl.tensor, table_batch_stride: tl.tensor, table_page_stride: tl.tensor,
    num_pages: tl.tensor, page_size: tl.tensor, capacity: tl.tensor, fault: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_M: tl.constexpr, ALIGN: tl.constexpr, FAULT: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS_H: tl.constexpr = (Q_HEADS + 2 * KV_HEADS) // BLOCK_H
    head = (tl.program_id(0) % BLOCKS_H * BLOCK_H).to(tl.int64)
    # In the count's type, so that the division is 32-bit unless there are 2^31 tokens.
    token = (tl.program_id(0) // BLOCKS_H).to(num_tokens.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = token < num_tokens
    sequence, index = (token // length).to(tl.int64), (token % length).to(tl.int64)
    rotation = inv_freq, cos_scale, sin_scale
    # Slots come with the table's strides.
    slot_index = tl.where(mask, index, -1)
    paging = block_table, slots, slot_index, table_batch_stride, table_page_stride, num_pages, page_size, capacity
    wait_for_inputs(USE_PDL)
    position = tl.load(
        positions + sequence * position_batch_stride + index * position_token_stride, mask=mask, other=-1
    )

    if head < Q_HEADS:
        if q is not None:
            first_q = q + _head_offset(sequence, index, head, (q_batch_stride, q_token_stride, q_head_stride), ALIGN)
            qs = _load_heads(first_q, aligned(q_head_stride, ALIGN), mask, BLOCK_H, DIM, PAIRS, INTERLEAVED)
            qs = _norm_and_rotate(qs, position, rotation, (q_weight, q_eps, q_weight_offset), DIM, PAIRS, INTERLEAVED)
            if k is not None:
                qs = _with_nan(qs, find_slot(position, sequence, paging)[3])
            _store_heads(q_out + (token.to(tl.int64) * Q_HEADS + head) * DIM, DIM, 1, qs, mask, DIM, PAIRS, INTERLEAVED)
    elif k is not None:
        k_head, v_head = head - Q_HEADS, head - Q_HEADS - KV_HEADS
        if k_head < KV_HEADS:
            first_k = k + _head_offset(sequence, index, k_head, (k_batch_stride, k_token_stride, k_head_stride), ALIGN)
            ks = _load_heads(first_k, aligned(k_head_stride, ALIGN), mask, BLOCK_H, DIM, PAIRS, INTERLEAVED)
            ks = _norm_and_rotate(ks, position, rotation, (k_weight, k_eps, k_weight_offset), DIM, PAIRS, INTERLEAVED)
            page, slot, has_slot, is_bad = find_slot(position, sequence, paging)
            tl.store(fault + tl.zeros_like(position), FAULT, mask=is_bad)
            key = k_cache + _head_offset(page, slot, k_head, (key_page_stride, key_slot_stride, key_head_stride), ALIGN)
            _store_heads(key, aligned(key_head_stride, ALIGN), key_dim_stride, ks, has_slot, DIM, PAIRS, INTERLEAVED)
        else:
            first_v = v + _head_offset(sequence, index, v_head, (v_batch_stride, v_token_stride, v_head_stride), ALIGN)
            vs = _load_heads(first_v, aligned(v_head_stride, ALIGN), mask, BLOCK_H, DIM, 0, False)
            vs = _norm_and_rotate(vs, position, rotation, (v_weight, v_eps, v_weight_offset), DIM, 0, False)
            page, slot, has_slot, is_bad = find_slot(position, sequence, paging)
            tl.store(fault + tl.zeros_like(position), FAULT, mask=is_bad)
            value = v_cache + _head_offset(
                page, slot, v_head, (value_page_stride, value_slot_stride, value_head_stride), ALIGN
            )
            _store_heads(value, aligned(value_head_stride, ALIGN), value_dim_stride, vs, has_slot, DIM, 0, False)


class _Rotation(NamedTuple):
    inv_freq: torch.Tensor | None = None
    interleaved: bool = False
    cos_scale: float = 1.0
    sin_scale: float = 1.0


class _Heads(NamedTuple):
    """One of q, k and v, with its norm. No `eps` means no norm."""

    source: torch.Tensor
    weight: torch.Tensor | None = None
    eps: float | None = None
    weight_offset: float = 0.0


def _launch(
    op: str,
    positions: torch.Tensor,
    rotation: _Rotation,
    q: _Heads | None = None,
    q_out: torch.Tensor | None = None,
    k: _Heads | None = None,
    v: _Heads | None = None,
    cache: KVCache | None = None,
) -> None:
    batch, length, _, dim = next(part for part in (q, k) if part).source.shape
    q_heads, kv_heads = (part.source.shape[2] if part else 0 for part in (q, k))
    block_h, block_m, num_warps = config(dim, q_heads, kv_heads, batch * length <= _MAX_DECODE_TOKENS)
    inv_freq, interleaved, cos_scale, sin_scale = rotation
    sources = [None if part is None else with_adjacent_channels(part.source) for part in (q, k, v)]
    strides = [stride for x in (*sources, *(cache or ())[:2]) if x is not None for stride in x.stride()[:3]]
    launch(
        rope_kernel, ceil_div(batch * length, block_m) * ((q_heads + 2 * kv_heads) // block_h),
        positions, *(0, *positions.stride())[-2:], batch * length, length,
        None if inv_freq is None else inv_freq.contiguous(), cos_scale, sin_scale,
        *(each for x in sources for each in ((None, 0, 0, 0) if x is None else (x, *x.stride()[:3]))),
        *_norm_arguments(q), *_norm_arguments(k), *_norm_arguments(v), q_out, *_cache_arguments(cache),
        Q_HEADS=q_heads, KV_HEADS=kv_heads, DIM=dim, PAIRS=0 if inv_freq is None else inv_freq.shape[0],
        INTERLEAVED=interleaved, BLOCK_H=block_h, BLOCK_M=block_m, ALIGN=math.gcd(8, *strides),
        FAULT=SLOT_FAULTS[op].code if cache else 0, num_warps=num_warps, **with_pdl(positions.device),
    )  # fmt: skip


def _norm_arguments(part: _Heads | None) -> tuple[object, ...]:
    if part is None:
        return None, None, 0.0
    return None if part.weight is None else part.weight.contiguous(), part.eps, part.weight_offset


def _cache_arguments(cache: KVCache | None) -> tuple[object, ...]:
    if cache is None:
        return (None, 0, 0, 0, 0) * 2 + (None, None, 0, 0) + (0, 0, 0, None)
    k_cache, v_cache, table, slots = cache
    strides = next((x.stride() for x in (table, slots) if x is not None), (0, 0))
    num_pages, page_size = k_cache.shape[:2]
    return (
        kernel_view(k_cache), *k_cache.stride(), kernel_view(v_cache), *v_cache.stride(), table, slots, *strides,
        num_pages, max(page_size, 1), cache.capacity, fault_flag(k_cache),
    )  # fmt: skip


def rotate(
    x: torch.Tensor, positions: torch.Tensor, inv_freq: torch.Tensor, interleaved: bool, scale: float, reverse: bool
) -> torch.Tensor:
    """With `reverse`, rotate the other way, which is the derivative."""
    refuse_float64("rope", x, inv_freq)
    y = new_output(x, x.shape)
    if y.numel():
        _launch("rope", positions, _Rotation(inv_freq, interleaved, scale, -scale if reverse else scale), _Heads(x), y)
    return y


def norm_and_rotate(
    x: torch.Tensor,
    positions: torch.Tensor,
    inv_freq: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    interleaved: bool,
    scale: float,
) -> torch.Tensor:
    refuse_float64("rope", x, inv_freq, weight)
    y = new_output(x, x.shape)
    if y.numel():
        _launch(
            "rope", positions, _Rotation(inv_freq, interleaved, scale, scale), _Heads(x, weight, eps, weight_offset), y
        )
    return y


def write(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> None:
    refuse_float64("write_kv", k, v, k_cache, v_cache)
    cache = KVCache(k_cache, v_cache, block_table, slots)
    cache.require_separate("write_kv", k=k, v=v, positions=positions)
    _launch("write_kv", positions, _Rotation(), k=_Heads(k), v=_Heads(v), cache=cache)


def rotate_and_write(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    inv_freq: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    slots: torch.Tensor | None,
    q_weight: torch.Tensor | None,
    q_eps: float | None,
    q_weight_offset: float,
    k_weight: torch.Tensor | None,
    k_eps: float | None,
    k_weight_offset: float,
    v_weight: torch.Tensor | None,
    v_eps: float | None,
    v_weight_offset: float,
    k_eq_v: bool,
    interleaved: bool,
    scale: float,
) -> torch.Tensor:
    op, cache = "rope_and_cache", KVCache(k_cache, v_cache, block_table, slots)
    refuse_float64(op, qkv, inv_freq, k_cache, v_cache, q_weight, k_weight, v_weight)
    weights = {"q_norm.weight": q_weight, "k_norm.weight": k_weight, "v_norm.weight": v_weight}
    cache.require_separate(op, qkv=qkv, positions=positions, inv_freq=inv_freq, **weights)
    heads, (kv_heads, dim) = query_heads(qkv, k_cache, k_eq_v), k_cache.shape[2:]
    counts = (heads, kv_heads) if k_eq_v else (heads, kv_heads, kv_heads)
    q, *kv = qkv.view(*qkv.shape[:2], sum(counts), dim).split_with_sizes(counts, 2)
    q_out = new_output(qkv, q.shape)
    _launch(
        op, positions, _Rotation(inv_freq, interleaved, scale, scale),
        _Heads(q, q_weight, q_eps, q_weight_offset), q_out,
        _Heads(kv[0], k_weight, k_eps, k_weight_offset), _Heads(kv[-1], v_weight, v_eps, v_weight_offset), cache,
    )  # fmt: skip
    return q_out
