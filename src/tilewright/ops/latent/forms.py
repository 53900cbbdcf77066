"""Latent attention's two forms, as steps of a back end around its attention kernels.

*Absorbed:* `up` moves onto the queries and the results, so all heads read the cache itself, as one KV head.
*Expanded:* `up` makes every head's keys and values, in pages of scratch. That costs a matmul for each cached token, and
makes each score two to three times cheaper, so it pays from a few hundred queries on.

Only the device knows a sequence's length, so the choice and the scratch go by the block table's width. That is too
loose a bound for a packed batch, which is always absorbed.
"""

from typing import NamedTuple

from tilewright.ops._common.dispatch import kernels
from tilewright.ops.attention.contract import capacity
from tilewright.ops.latent.contract import Rotation
from tilewright.runtime.rules import launch_rule
from tilewright.spec import Tensor, dtype_of, itemsize

_SCRATCH_BYTES = 256 << 20


class Form(NamedTuple):
    expands: bool
    heads_per_pass: int  # of the expanded form; divides the heads


def _choose(q_shape: tuple[int, ...], up_shape: tuple[int, ...], rope_dim: int, keys: int, width: int) -> Form:
    (batch, queries, heads, _), (_, up_rows, latent_dim) = q_shape, up_shape
    # Multiply-adds for one head.
    absorbed = queries * (up_rows * latent_dim + keys * (rope_dim + 2 * latent_dim))
    expanded = keys * (up_rows * latent_dim + queries * (rope_dim + up_rows))
    most = _SCRATCH_BYTES // max(batch * keys * (rope_dim + up_rows) * width, 1)
    heads_per_pass = max((n for n in range(1, min(most, heads) + 1) if heads % n == 0), default=1)
    return Form(queries > 1 and keys > 0 and expanded < absorbed, heads_per_pass)


_FORMS = {backend: launch_rule(f"{backend}.latent")(_choose) for backend in ("reference", "triton", "webgpu")}


def attend(
    backend: str,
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
) -> Tensor:
    steps, attention = kernels("latent", backend), kernels("attention", backend)
    (_, length, heads, dim), rope_dim, keys = q.shape, k_cache.shape[3], capacity(k_cache, block_table)
    nope_dim, options = dim - rope_dim, (True, None, None, float(scale))
    form = _FORMS[backend](tuple(q.shape), tuple(up.shape), rope_dim, keys, itemsize(dtype_of(q)))

    def expanded(first: int, stop: int) -> Tensor:
        queries = steps.rotate_heads(q, positions, *rotation, first, stop)
        k, v, table = steps.expand(k_cache, v_cache, up[first:stop], block_table, kv_len, nope_dim)
        return attention.attend(queries, k, v, None, None, kv_len, None, table, *options, None)[0]

    if form.expands and offsets is None:
        parts = [expanded(first, first + form.heads_per_pass) for first in range(0, heads, form.heads_per_pass)]
        return parts[0] if len(parts) == 1 else steps.join_heads(parts)
    queries = steps.absorb(q, positions, *rotation, up)
    if offsets is None:
        mixed, _ = attention.attend(queries, k_cache, v_cache, None, None, kv_len, None, block_table, *options, None)
    else:
        arrays = queries[0], k_cache, v_cache, None, block_table
        mixed, _ = attention.attend_packed_pages(*arrays, *offsets, length, keys, *options)
    return steps.to_values(mixed.reshape(*q.shape[:3], v_cache.shape[3]), up, nope_dim)
