"""What latent attention and its cache write accept."""

from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import (
    require_axes,
    require_dtype,
    require_floats,
    require_indices,
    require_number,
    require_same_dtype,
    require_shape,
)
from tilewright.ops._common.overlap import require_separate
from tilewright.ops.attention.contract import MAX_DIM, MAX_LENGTH, check_table
from tilewright.ops.norm.contract import Norm, check_fused
from tilewright.runtime.faults import Fault
from tilewright.spec import Shape, Tensor

BAD_SLOT = Fault("cache_latent: a position, its page in block_table, or a slot is neither -1 nor inside the cache")
MAX_ROPE_DIM = 128


class Rotation(NamedTuple):
    """The options of `rope`. It takes all of a rotated key's channels."""

    inv_freq: Tensor
    interleaved: bool = False
    scale: float = 1.0


def check_write(
    projected: Tensor,
    positions: Tensor,
    rotation: Rotation,
    norm: Norm,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    slots: Tensor | None,
) -> None:
    op = "cache_latent"
    require_floats(op, projected=projected)
    require_axes(op, "batch, length, channels", projected=projected)
    _check_shared(op, projected, positions, rotation, k_cache, v_cache)
    check_fused(op, "norm", norm, v_cache.shape[3])
    if rest_dim(projected, k_cache, v_cache) < 1:
        raise ValueError(f"{op}: projected needs more channels than a latent and a key, got {projected.shape[2]}")
    if (block_table is None) == (slots is None):
        raise ValueError(f"{op}: needs one of block_table and slots, to say where each token goes")
    require_indices(op, slots=slots)
    require_shape(op, projected.shape[:2], slots=slots)
    if block_table is not None:
        check_table(op, block_table, "sequences", projected.shape[0])


def require_own_memory(k_cache: Tensor, v_cache: Tensor, **inputs: Tensor | None) -> None:
    """For back ends to call: torch.compile cannot trace it."""
    require_separate("cache_latent", {"k_cache": k_cache, "v_cache": v_cache}, inputs)


def check_attention(
    q: Tensor,
    positions: Tensor,
    rotation: Rotation,
    up: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    scale: float,
    kv_len: Tensor | None,
    offsets: tuple[Tensor, Tensor] | None,
) -> None:
    op = "latent_attention"
    require_floats(op, q=q)
    require_same_dtype(op, q=q, up=up, k_cache=k_cache, v_cache=v_cache)
    require_axes(op, "batch, length, heads, dim", q=q)
    require_axes(op, "heads, nope_dim + v_dim, latent_dim", up=up)
    _check_shared(op, q, positions, rotation, k_cache, v_cache)
    require_number(op, "scale", scale, least=0.0)
    (batch, length, heads, dim), nope_dim = q.shape, q.shape[3] - k_cache.shape[3]
    require_shape(op, (heads, up.shape[1], v_cache.shape[3]), up=up)
    check_sizes(op, nope_dim, dim - nope_dim, up.shape[1] - nope_dim, up.shape[2])
    if heads == 0:
        raise ValueError(f"{op}: needs at least one head")
    if (kv_len is None) == (offsets is None):
        raise ValueError(f"{op}: needs one of kv_len and offsets, to say how long each sequence is")
    if offsets is None:
        check_table(op, block_table, "sequences", batch)
        require_indices(op, kv_len=kv_len)
        require_shape(op, (batch,), kv_len=kv_len)
    else:
        require_shape(op, (1, *q.shape[1:]), q=q)
        check_table(op, block_table, "sequences", block_table.shape[0])
        require_indices(op, q_offsets=offsets[0], kv_offsets=offsets[1])
        require_shape(op, (block_table.shape[0] + 1,), q_offsets=offsets[0], kv_offsets=offsets[1])
    if max(batch * length * heads, block_table.shape[1] * k_cache.shape[1]) > MAX_LENGTH:
        raise UnsupportedError(f"{op}: the limit is {MAX_LENGTH:,} keys, and as many queries times heads")


def check_sizes(op: str, nope_dim: int, rope_dim: int, v_dim: int, latent_dim: int) -> None:
    for what, size, most in (
        ("a rotated key", rope_dim, MAX_ROPE_DIM),
        ("the rest of a key", nope_dim, MAX_DIM - rope_dim),
        ("a value", v_dim, MAX_DIM),
        ("a latent", latent_dim, MAX_DIM),
    ):
        if not 1 <= size <= most:
            raise ValueError(f"{op}: {what} must have from 1 to {most} channels, got {size}")


def rest_dim(projected: Tensor, k_cache: Tensor, v_cache: Tensor) -> int:
    return projected.shape[2] - v_cache.shape[3] - k_cache.shape[3]


def expanded_shapes(k_cache: Tensor, up: Tensor, block_table: Tensor, nope_dim: int) -> list[Shape]:
    """Of the expanded form's keys and values, which have a page for each entry of the table."""
    slots = block_table.shape[0] * block_table.shape[1], k_cache.shape[1], up.shape[0]
    return [(*slots, nope_dim + k_cache.shape[3]), (*slots, up.shape[1] - nope_dim)]


def apart_results(q_offsets: Tensor, kv_offsets: Tensor, block_table: Tensor) -> list[tuple[Tensor, Shape]]:
    """For each result of `set_apart`, the operand whose dtype it has, and its shape."""
    row = 1, block_table.shape[1]
    return [(kv_offsets, tuple(kv_offsets.shape)), (q_offsets, (2,)), (kv_offsets, (2,)), (block_table, row)]


def _check_shared(op: str, x: Tensor, positions: Tensor, rotation: Rotation, k_cache: Tensor, v_cache: Tensor) -> None:
    require_indices(op, positions=positions)
    require_shape(op, x.shape[:2], positions=positions)
    require_dtype(op, "float32", inv_freq=rotation.inv_freq)
    require_axes(op, "pairs", inv_freq=rotation.inv_freq)
    require_number(op, "rotation.scale", rotation.scale)
    require_floats(op, k_cache=k_cache, v_cache=v_cache)
    require_axes(op, "pool, page_size, 1, dim", k_cache=k_cache, v_cache=v_cache)
    (pool, page_size, _, latent_dim), rope_dim = v_cache.shape, 2 * rotation.inv_freq.shape[0]
    require_shape(op, (pool, page_size, 1, rope_dim), k_cache=k_cache)
    require_shape(op, (pool, page_size, 1, latent_dim), v_cache=v_cache)
    check_sizes(op, 1, rope_dim, 1, latent_dim)
    if page_size == 0:
        raise ValueError(f"{op}: a page must hold at least one token")
