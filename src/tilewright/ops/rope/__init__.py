"""Rotary position embedding, the write into a KV cache, and a decoder's fusions of those and of attention."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.attention import attention
from tilewright.ops.norm.contract import Norm, norm_weight
from tilewright.ops.rope import contract
from tilewright.spec import Tensor

__all__ = ["rope", "rope_and_attend", "rope_and_cache", "write_kv"]


@fast_path
def rope(
    x: Tensor,
    positions: Tensor,
    inv_freq: Tensor,
    *,
    norm: Norm | None = None,
    interleaved: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Rotate pair `i` of each head of `x`, `(batch, length, heads, dim)`, by `position * inv_freq[i]`.

    The pair is channels `(i, i + len(inv_freq))`, or `(2i, 2i + 1)` if `interleaved`. Later channels pass through.
    `positions` is `(batch, length)` or `(length,)`; they address nothing, so any integer is valid, and -1 is not
    special. As in transformers, the angle is a float32 product, and `scale` multiplies its cosine and sine.
    `norm`, whose weight is `(dim,)`, normalises each head first.

    On Triton `inv_freq` has no derivative. WebGPU takes a `dim` of up to 2048.
    """
    backend = common_backend("rope", x, positions, inv_freq, optional=(norm_weight("rope", "norm", norm),))
    contract.check_rope(x, positions, inv_freq, norm, scale)
    return kernels("rope", backend).rotate(x, positions, inv_freq, norm, bool(interleaved), float(scale))


@fast_path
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
    """Store `k` and `v`, `(batch, length, kv_heads, dim)`, at `positions`, rounded to each cache's dtype.

    A cache is `(batch, capacity, kv_heads, dim)`. With `block_table`, `(batch, pages)`, it is
    `(pool, page_size, kv_heads, dim)`, and position `p` is slot `p % page_size` of page
    `block_table[b, p // page_size]`. A position or page of -1 skips the token. Any other that is out of range skips
    it too, and raises IndexError. The caches may share no memory with each other or with an input.
    Both may be float8_e4m3fn, where a value past ±448 becomes NaN.

    In place of a table, `slots` of `(batch, length)` gives each token's `page * page_size + offset`, or -1 to skip it.
    The caches are then pools, so a row may hold tokens of many sequences, and `positions` is not needed.

    The tokens of one call must name distinct slots. This is not checked: a slot that is named twice gets
    unspecified, unrepeatable values, though no other slot is affected. So when a table repeats pages to make a ring,
    write no more tokens at once than the ring holds, or give the older ones position -1.

    There is no derivative. WebGPU takes a `dim` of up to 2048.
    """
    backend = common_backend("write_kv", k, v, k_cache, v_cache, optional=(positions, block_table, slots))
    positions = contract.check_write(k, v, k_cache, v_cache, positions, block_table, slots)
    kernels("rope", backend).write(k, v, k_cache, v_cache, positions, block_table, slots)


@fast_path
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
    """In one launch: split `qkv`, normalise each head of q, k and v, `rope` q and k, `write_kv`, and return q.

    `qkv` is `(batch, length, (heads + 2 * kv_heads) * dim)`, laid out q, k, v; the caches give `kv_heads` and `dim`.
    With `k_eq_v` it ends after k, whose channels are also the values, before either norm and the rotation.
    A norm's weight is `(dim,)`. q is `(batch, length, heads, dim)` in qkv's dtype, and is computed for a token
    that -1 skips too. It is NaN for one whose position, page or slot is out of range. With `slots`, a position
    only rotates. Nothing is rounded between the steps. The rules and limits of `write_kv` hold.
    """
    norms = contract.Norms(q_norm, k_norm, v_norm)
    weights = norms.weights().values()
    backend = common_backend(
        "rope_and_cache", qkv, positions, inv_freq, k_cache, v_cache, optional=(block_table, slots, *weights)
    )
    contract.check_fusion(qkv, positions, inv_freq, k_cache, v_cache, norms, k_eq_v, scale, block_table, slots)
    return kernels("rope", backend).rotate_and_write(
        qkv, positions, inv_freq, k_cache, v_cache, block_table, slots, norms,
        bool(k_eq_v), bool(interleaved), float(scale),
    )  # fmt: skip


@fast_path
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
    """`rope_and_cache`, then causal `attention` over the pages, for the engine. It is not public.

    The new tokens are the last of each sequence's `kv_len`, and `positions` says so, or is -1 for padding before them.
    """
    optional = scoring.sinks, *fusions.norms.weights().values()
    arrays = qkv, positions, inv_freq, k_cache, v_cache, block_table, kv_len
    if (backend := common_backend("rope_and_attend", *arrays, optional=optional)) in ("triton", "webgpu"):
        checked = contract.check_attention(*arrays, fusions, scoring)
        if (out := kernels("rope", backend).attend_in_one_launch(arrays, fusions, checked)) is not None:
            return out
    q = rope_and_cache(qkv, positions, inv_freq, k_cache, v_cache, block_table=block_table, **fusions._asdict())
    return attention(q, k_cache, v_cache, causal=True, kv_len=kv_len, block_table=block_table, **scoring._asdict())
