"""Latent attention's steps in plain array code. Each rounds its result, as a kernel's does."""

from tilewright.ops._common.array_api import arange, cast, full_precision, namespace, widened
from tilewright.ops.latent import contract, forms
from tilewright.ops.latent.contract import Rotation
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.reference import normalized
from tilewright.ops.rope.contract import KVCache
from tilewright.ops.rope.reference import rotate, store_kv
from tilewright.spec import Tensor, dtype_of

__all__ = ["cache_latent", "latent_attention"]


def cache_latent(
    projected: Tensor,
    positions: Tensor,
    rotation: Rotation,
    norm: Norm,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    block_table: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    contract.check_write(projected, positions, rotation, norm, k_cache, v_cache, block_table, slots)
    return write(projected, positions, *rotation, *norm, k_cache, v_cache, block_table, slots)


def latent_attention(
    q: Tensor,
    positions: Tensor,
    rotation: Rotation,
    up: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    *,
    scale: float,
    kv_len: Tensor | None = None,
    offsets: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    contract.check_attention(q, positions, rotation, up, k_cache, v_cache, block_table, scale, kv_len, offsets)
    return forms.attend("reference", q, positions, rotation, up, k_cache, v_cache, block_table, scale, kv_len, offsets)


def write(
    projected: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    interleaved: bool,
    scale: float,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    contract.require_own_memory(k_cache, v_cache, projected=projected, positions=positions)
    rest, rope_dim = contract.rest_dim(projected, k_cache, v_cache), k_cache.shape[3]
    wide, weight = widened(projected[:, :, None], weight)
    latent = normalized(wide[..., rest:-rope_dim], weight, eps, weight_offset)
    key = rotate(wide[..., -rope_dim:], positions, inv_freq, None, interleaved, scale)
    store_kv(key, latent, KVCache(k_cache, v_cache, block_table, slots), positions, contract.BAD_SLOT)
    return namespace(projected).asarray(projected[..., :rest], copy=True)


def rotate_heads(
    q: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, scale: float, first: int, stop: int
) -> Tensor:
    """Those heads of q, with their last channels rotated."""
    heads, rope_dim = q[:, :, first:stop], 2 * inv_freq.shape[0]
    rotated = rotate(heads[..., -rope_dim:], positions, inv_freq, None, interleaved, scale)
    return namespace(q).concat([heads[..., :-rope_dim], rotated], axis=-1)


def join_heads(parts: list[Tensor]) -> Tensor:
    return namespace(parts[0]).concat(parts, axis=2)


def absorb(q: Tensor, positions: Tensor, inv_freq: Tensor, interleaved: bool, scale: float, up: Tensor) -> Tensor:
    """Queries for a key that is the rotated key followed by the latent."""
    nope_dim = q.shape[3] - 2 * inv_freq.shape[0]
    rotated = rotate(q[..., nope_dim:], positions, inv_freq, None, interleaved, scale)
    return namespace(q).concat([rotated, _by_head(q[..., :nope_dim], up[:, :nope_dim])], axis=-1)


def to_values(mixed: Tensor, up: Tensor, nope_dim: int) -> Tensor:
    """Each head's value for its mix of latents."""
    return _by_head(mixed, namespace(up).matrix_transpose(up[:, nope_dim:]))


def expand(
    k_cache: Tensor, v_cache: Tensor, up: Tensor, block_table: Tensor, kv_len: Tensor, nope_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Pools of keys and of values, and their block table. It keeps the old one's -1, and has -2 for a bad page."""
    xp, (pool, page_size) = namespace(up), k_cache.shape[:2]
    is_live = arange(block_table.shape[1], up) * page_size < kv_len[:, None]
    is_live &= (block_table >= 0) & (block_table < pool)
    pages = block_table[is_live]
    both = _by_head(v_cache[pages], xp.matrix_transpose(up))
    rotated = xp.broadcast_to(k_cache[pages], (*both.shape[:3], k_cache.shape[3]))
    table = xp.where(block_table == -1, block_table, xp.full_like(block_table, -2))
    table[is_live] = cast(arange(pages.shape[0], up), dtype_of(table))
    return xp.concat([both[..., :nope_dim], rotated], axis=-1), both[..., nope_dim:], table


def set_apart(
    q_offsets: Tensor, kv_offsets: Tensor, block_table: Tensor, capacity: int, break_even: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`kv_offsets` without the keys of the sequence that gains most, then its own two offsets, and its table.

    If none gains, it is an empty one. A sequence of a bad length stays, for attention to report.
    """
    xp, (sequences, pages) = namespace(q_offsets), block_table.shape
    lengths = zip(*((x[1:] - x[:-1]).tolist() for x in (q_offsets, kv_offsets)), strict=True)
    gains = [q * (k - q / 2) - break_even * k if 0 < q <= k <= capacity else 0.0 for q, k in lengths]
    if max(gains, default=0) <= 0:
        nothing = xp.zeros(2, dtype=kv_offsets.dtype, device=kv_offsets.device)
        return kv_offsets, nothing, nothing, xp.full((1, pages), -1, dtype=block_table.dtype, device=block_table.device)
    at = gains.index(max(gains))
    own_keys = kv_offsets[at : at + 2] - kv_offsets[at]
    others = xp.where(arange(sequences + 1, kv_offsets) > at, kv_offsets - own_keys[1], kv_offsets)
    return others, q_offsets[at : at + 2], own_keys, block_table[at : at + 1]


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """x is (a, b, heads or 1, inputs), and `matrices` (heads, inputs, outputs)."""
    xp, (wide, matrices) = namespace(x), widened(x, matrices)
    rows = xp.permute_dims(xp.reshape(wide, (x.shape[0] * x.shape[1], *x.shape[2:])), (1, 0, 2))
    with full_precision(x):
        results = xp.permute_dims(rows @ matrices, (1, 0, 2))
    return cast(xp.reshape(results, (*x.shape[:2], *results.shape[1:])), dtype_of(x))
