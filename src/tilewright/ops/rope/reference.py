"""Rotary embedding and the KV cache write in plain array code."""

import math

from tilewright.ops._common.array_api import arange, cast, namespace, widened
from tilewright.ops.attention.reference import attention
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.reference import normalized
from tilewright.ops.rope import contract
from tilewright.ops.rope.contract import KVCache, Norms
from tilewright.runtime.faults import Fault
from tilewright.spec import FP8, FP8_MAX, Tensor, dtype_of

__all__ = ["rope", "rope_and_attend", "rope_and_cache", "write_kv"]


def rope(
    x: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    *,
    norm: Norm | None = None,
    interleaved: bool = False,
    scale: float = 1.0,
) -> Tensor:
    contract.check_rope(x, positions, inv_freq, norm, scale)
    return rotate(x, positions, inv_freq, norm, bool(interleaved), float(scale))


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    slots: Tensor | None = None,
) -> None:
    positions = contract.check_write(k, v, k_cache, v_cache, positions, block_table, slots)
    write(k, v, k_cache, v_cache, positions, block_table, slots)


def rope_and_cache(
    qkv: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    v_norm: Norm | None = None,
    k_eq_v: bool = False,
    interleaved: bool = False,
    scale: float = 1.0,
    block_table: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    norms = Norms(q_norm, k_norm, v_norm)
    contract.check_fusion(qkv, positions, inv_freq, k_cache, v_cache, norms, k_eq_v, scale, block_table, slots)
    return rotate_and_write(
        qkv, positions, inv_freq, k_cache, v_cache, block_table, slots, norms,
        bool(k_eq_v), bool(interleaved), float(scale),
    )  # fmt: skip


def rope_and_attend(
    qkv: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_len: Tensor,
    fusions: contract.Fusions,
    scoring: contract.Scoring,
) -> Tensor:
    q = rope_and_cache(qkv, positions, inv_freq, k_cache, v_cache, block_table=block_table, **fusions._asdict())
    return attention(q, k_cache, v_cache, causal=True, kv_len=kv_len, block_table=block_table, **scoring._asdict())


def rotate(
    x: Tensor, positions: Tensor, inv_freq: Tensor, norm: Norm | None, interleaved: bool, scale: float
) -> Tensor:
    xp, wide = namespace(x), _normalized(x, norm)
    pairs = inv_freq.shape[0]
    angles = cast(cast(positions, "float32")[..., None, None] * cast(inv_freq, "float32"), dtype_of(wide))
    cos, sin = scale * xp.cos(angles), scale * xp.sin(angles)
    rotary, rest = wide[..., : 2 * pairs], wide[..., 2 * pairs :]
    a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else (rotary[..., :pairs], rotary[..., pairs:])
    rotated = xp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    return cast(xp.concat([xp.reshape(rotated, rotary.shape), rest], axis=-1), dtype_of(x))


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
    store_kv(k, v, cache, positions, contract.SLOT_FAULTS["write_kv"])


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
    cache, weights = KVCache(k_cache, v_cache, block_table, slots), norms.weights()
    cache.require_separate("rope_and_cache", qkv=qkv, positions=positions, inv_freq=inv_freq, **weights)
    heads, (kv_heads, dim) = contract.query_heads(qkv, k_cache, k_eq_v), k_cache.shape[2:]
    wide = namespace(qkv).reshape(widened(qkv, *weights.values())[0], (*qkv.shape[:2], qkv.shape[2] // dim, dim))
    q = rotate(wide[:, :, :heads], positions, inv_freq, norms.q_norm, interleaved, scale)
    k = rotate(wide[:, :, heads : heads + kv_heads], positions, inv_freq, norms.k_norm, interleaved, scale)
    v = _normalized(wide[:, :, -kv_heads:], norms.v_norm)
    store_kv(k, v, cache, positions, contract.SLOT_FAULTS["rope_and_cache"])
    return cast(q, dtype_of(qkv))


def _normalized(x: Tensor, norm: Norm | None) -> Tensor:
    """x, widened."""
    wide, weight = widened(x, None if norm is None else norm.weight)
    return wide if norm is None else normalized(wide, weight, float(norm.eps), float(norm.weight_offset))


def store_kv(k: Tensor, v: Tensor, cache: KVCache, positions: Tensor, fault: Fault) -> None:
    xp = namespace(k)
    num_pages, page_size = cache.keys.shape[:2]
    positions = xp.broadcast_to(positions, k.shape[:2]) if cache.slots is None else cache.slots
    fault.raise_if(xp.any((positions < -1) | (positions >= cache.capacity)))
    has_slot = positions >= 0
    sequences = xp.broadcast_to(arange(k.shape[0], k)[:, None], k.shape[:2])[has_slot]
    positions = positions[has_slot]
    if cache.block_table is not None:
        pages = cache.block_table[sequences, positions // page_size]
    else:
        pages = sequences if cache.slots is None else positions // page_size
    fault.raise_if(xp.any((pages < -1) | (pages >= num_pages)))
    mapped = pages >= 0
    for source, target in ((k, cache.keys), (v, cache.values)):
        target[pages[mapped], positions[mapped] % page_size] = _narrowed(source[has_slot][mapped], dtype_of(target))


def _narrowed(x: Tensor, dtype: str) -> Tensor:
    if dtype == FP8:
        # A cast may saturate.
        (x,) = widened(x)
        x = namespace(x).where(abs(x) > FP8_MAX, math.nan, x)
    return cast(x, dtype)
