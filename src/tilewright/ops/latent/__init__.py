"""Multi-head latent attention (MLA), over a paged cache of each token's latent and rotated key. None of it is public.

`k_cache` is (pool, page_size, 1, rope_dim) and `v_cache` is (pool, page_size, 1, latent_dim). `up` is
(heads, nope_dim + v_dim, latent_dim): a head's key is `up[h, :nope_dim] @ latent` followed by the rotated key, and its
value is `up[h, nope_dim:] @ latent`. There is no derivative.
"""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.latent import contract, forms
from tilewright.ops.latent.contract import Rotation
from tilewright.ops.norm.contract import Norm
from tilewright.spec import Tensor

__all__ = ["cache_latent", "latent_attention"]


@fast_path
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
    """In one launch: normalise the latent, rotate the key, write both as `write_kv` does, and return the rest.

    The channels of `projected`, (batch, length, channels), are the rest, the latent, then the key. The rest is NaN for
    a token whose position, page or slot is out of range.
    """
    arrays = projected, positions, rotation.inv_freq, norm.weight, k_cache, v_cache
    backend = common_backend("cache_latent", *arrays, optional=(block_table, slots))
    contract.check_write(projected, positions, rotation, norm, k_cache, v_cache, block_table, slots)
    return kernels("latent", backend).write(
        projected, positions, *rotation, *norm, k_cache, v_cache, block_table, slots
    )


@fast_path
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
    """Causal attention for q of (batch, length, heads, nope_dim + rope_dim), whose last channels this rotates.

    `kv_len` is that of `attention`. In its place, `offsets` are those of `attention_packed`, for a batch of one.
    The result is (batch, length, heads, v_dim).
    """
    arrays = q, positions, rotation.inv_freq, up, k_cache, v_cache, block_table
    backend = common_backend("latent_attention", *arrays, optional=(kv_len, *(offsets or ())))
    contract.check_attention(q, positions, rotation, up, k_cache, v_cache, block_table, scale, kv_len, offsets)
    return forms.attend(backend, q, positions, rotation, up, k_cache, v_cache, block_table, scale, kv_len, offsets)
