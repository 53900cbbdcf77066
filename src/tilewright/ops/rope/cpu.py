"""RoPE and the KV cache write on the CPU. A task is a token, whose heads share its sines and cosines."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.cpu import normalize_in_place
from tilewright.ops.rope.contract import SLOT_FAULTS, KVCache, Norms, query_heads
from tilewright.runtime.cpu.arrays import operand, written
from tilewright.runtime.cpu.kernel import Static, kernel, subroutine
from tilewright.runtime.cpu.maths import convert, libm
from tilewright.runtime.cpu.recording import empty
from tilewright.runtime.cpu.simd import Value, View, full, lanes, loop, shuffle, simd, vectors, where
from tilewright.spec import FP8, FP8_MAX, Tensor, dtype_of

SKIPPED, OUT_OF_RANGE = -1, -2


@simd
def find_turns(turns: View, position: Value, inv_freq: View, interleaved: bool, scale: Value) -> None:
    """Four float32s a pair: each rotated channel's own factor, and then the factor of each one's partner."""
    pairs = inv_freq.shape[0]
    for pair in loop(0, pairs):
        angle = full(position) * full(inv_freq[pair])
        cos, sin = scale * libm("cosf", angle), scale * libm("sinf", angle)
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pairs + pair)
        turns[a], turns[b], turns[2 * pairs + a], turns[2 * pairs + b] = cos, cos, -sin, sin


@simd
def rotate_in_place(z: View, turns: View, pairs: Value, interleaved: bool) -> None:
    def turn(at: Value, own: Value, partner: Value, count: Value | None) -> None:
        z.store(at, own * turns.load(at, count) + partner * turns.load(2 * pairs + at, count), count)

    for at, count in vectors(2 * pairs if interleaved else pairs):
        a = z.load(at, count)
        b = shuffle(a, [lane ^ 1 for lane in range(lanes())]) if interleaved else z.load(pairs + at, count)
        turn(at, a, b, count)
        if not interleaved:
            turn(pairs + at, b, a, count)


@simd
def _store(z: View, head: View) -> None:
    for at, count in vectors(head.shape[0]):
        value = z.load(at, count)
        head.store(at, where(abs(value) > FP8_MAX, math.nan, value) if head.dtype == FP8 else value, count)


@subroutine
def _move_heads(
    src: View, dst: View, z: View, turns: View, pairs: int, interleaved: bool,
    weight: View | None, eps: float | None, weight_offset: float,
) -> None:  # fmt: skip
    for head in range(len(src)):
        convert(src[head], z)
        if eps is not None:
            normalize_in_place(z, weight, eps, weight_offset)
        rotate_in_place(z, turns, pairs, interleaved)
        _store(z, dst[head])


@subroutine
def find_slot(cache: View, table: View | None, slots: View | None, sequence: int, token: int, position: int) -> Any:
    """A token's page, which may be SKIPPED or OUT_OF_RANGE, and its place in that page."""
    pool, page_size = cache.shape[0], cache.shape[1]
    page, pages = sequence, 1
    if slots is not None:
        position, pages = slots[sequence, token], pool
    if table is not None:
        pages = table.shape[1]
    if not 0 <= position < pages * page_size:
        return SKIPPED if position == -1 else OUT_OF_RANGE, 0
    if slots is not None:
        page = position // page_size
    if table is not None:
        page = table[sequence, position // page_size]
    return page if -1 <= page < pool else OUT_OF_RANGE, position % page_size


@kernel
def _rope(
    first: int, last: int, scratch: View, q: View | None, out: View, k: View | None, v: View, k_cache: View,
    v_cache: View, table: View | None, slots: View | None, positions: View, inv_freq: View | None, interleaved: bool,
    scale: float, dim: int, fault: int, q_weight: View | None, q_eps: float | None, q_offset: float,
    k_weight: View | None, k_eps: float | None, k_offset: float, v_weight: View | None, v_eps: float | None,
    v_offset: float,
) -> int:  # fmt: skip
    z, turns, pairs, code = scratch[:dim], scratch[dim:], 0, 0
    for task in range(first, last):
        b, i = task // positions.shape[1], task % positions.shape[1]
        if inv_freq is not None:
            pairs = len(inv_freq)
            find_turns(turns, positions[b, i], inv_freq, interleaved, scale)
        if q is not None:
            _move_heads(q[b, i], out[b, i], z, turns, pairs, interleaved, q_weight, q_eps, q_offset)
        if k is not None:
            page, slot = find_slot(k_cache, table, slots, b, i, positions[b, i])
            if page >= 0:
                _move_heads(k[b, i], k_cache[page, slot], z, turns, pairs, interleaved, k_weight, k_eps, k_offset)
                _move_heads(v[b, i], v_cache[page, slot], z, turns, 0, interleaved, v_weight, v_eps, v_offset)
            elif page == OUT_OF_RANGE:
                code = fault
    return code


def rotate(
    x: Tensor, positions: Tensor, inv_freq: Tensor, norm: Norm | None, interleaved: bool, scale: float
) -> Tensor:
    return _launch("rope", x, None, None, None, positions, inv_freq, interleaved, scale, Norms(norm))


def write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_table: Tensor | None,
    slots: Tensor | None,
) -> None:
    cache = KVCache(k_cache, v_cache, block_table, slots)
    cache.require_separate("write_kv", k=k, v=v, positions=positions)
    _launch("write_kv", None, k, v, cache, positions, None, False, 1.0, Norms())


def rotate_and_write(
    qkv: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    slots: Tensor | None,
    norms: Norms,
    k_eq_v: bool,
    interleaved: bool,
    scale: float,
) -> Tensor:
    op, cache = "rope_and_cache", KVCache(k_cache, v_cache, block_table, slots)
    cache.require_separate(op, qkv=qkv, positions=positions, inv_freq=inv_freq, **norms.weights())
    heads, (kv_heads, dim) = query_heads(qkv, k_cache, k_eq_v), k_cache.shape[2:]
    x = operand(qkv, *qkv.shape[:2], qkv.shape[2] // dim, dim)
    q, k, v = x[:, :, :heads], x[:, :, heads : heads + kv_heads], x[:, :, -kv_heads:]
    return _launch(op, q, k, v, cache, positions, inv_freq, interleaved, scale, norms)


def _launch(
    op: str,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    cache: KVCache | None,
    positions: Tensor,
    inv_freq: Tensor | None,
    interleaved: bool,
    scale: float,
    norms: Norms,
) -> Tensor:
    sources = [x for x in (q, k, v) if x is not None]
    (batch, length, _, dim), out = sources[0].shape, None if q is None else empty(q.shape, dtype_of(q))
    settings: list[Any] = []
    for norm in norms:
        settings += (operand(norm.weight), float(norm.eps), float(norm.weight_offset)) if norm else (None, None, 0.0)
    with ExitStack() as stack:
        caches = [*map(stack.enter_context, map(written, cache[:2])), *map(operand, cache[2:])] if cache else [None] * 4
        _rope(
            batch * length, operand(q), out, operand(k), operand(v), *caches,
            np.broadcast_to(operand(positions), (batch, length)), operand(inv_freq), Static(interleaved), scale, dim,
            SLOT_FAULTS[op].code if cache else 0, *settings,
            cost=dim * (16 + sum(x.shape[2] for x in sources)), scratch=3 * dim,
        )  # fmt: skip
    return out
