"""Latent attention's two forms, as steps of a back end around its attention kernels.

*Absorbed:* `up` moves onto the queries and the results, so all heads read the cache itself, as one KV head.
*Expanded:* `up` makes every head's keys and values, in pages of scratch. That costs a matmul for each cached token, and
makes each score two to three times cheaper, so it pays from a few hundred queries on.

Only the device knows a sequence's length, so the choice and the scratch go by the block table's width. A packed batch
gets scratch for one sequence, and the device sets apart the one that gains most, if any does. Each form gives 0 for the
other's rows, so the two results are added.
"""

from typing import NamedTuple

from tilewright.ops._common.dispatch import kernels
from tilewright.ops.attention.contract import capacity
from tilewright.ops.elementwise import add
from tilewright.ops.latent.contract import Rotation
from tilewright.runtime.rules import launch_rule
from tilewright.spec import Shape, Tensor, clamp, dtype_of, itemsize

_SCRATCH_BYTES = 256 << 20
# In a packed batch with no more keys to a sequence than this, the second form's launches cost more than they save.
_FEW_KEYS = 1024


class Form(NamedTuple):
    expands: bool
    heads_per_pass: int  # of the expanded form; divides the heads
    break_even: float  # the queries for which a key's expansion pays


def choose_form(q_shape: Shape, up_shape: Shape, rope_dim: int, keys: int, width: int, is_packed: bool) -> Form:
    (batch, queries, heads, _), (_, up_rows, latent_dim) = q_shape, up_shape
    # Multiply-adds for one head: to absorb a query or expand a key, and what each score then saves.
    projection, saving = up_rows * latent_dim, 2 * latent_dim - up_rows
    if is_packed:
        expands = keys > _FEW_KEYS and queries * saving > projection
    else:
        expands = keys > 0 and queries > 1 and queries * keys * saving > (keys - queries) * projection
    most = _SCRATCH_BYTES // max(batch * keys * (rope_dim + up_rows) * width, 1)
    heads_per_pass = max([n for n in range(1, clamp(most, 1, heads) + 1) if heads % n == 0])
    return Form(expands, heads_per_pass, projection / max(saving, 1))


_FORMS = {
    backend: launch_rule(f"{backend}.latent")(choose_form) for backend in ("reference", "cpu", "triton", "webgpu")
}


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
    nope_dim, options, is_packed = dim - rope_dim, (True, None, None, float(scale)), offsets is not None
    form = _FORMS[backend](tuple(q.shape), tuple(up.shape), rope_dim, keys, itemsize(dtype_of(q)), is_packed)

    def mix(queries: Tensor, k: Tensor, v: Tensor, table: Tensor, own: tuple[Tensor, Tensor] | None) -> Tensor:
        if own is None:
            return attention.attend(queries, k, v, None, None, kv_len, None, table, *options, None)[0]
        mixed, _ = attention.attend_packed_pages(queries[0], k, v, None, table, *own, length, keys, *options)
        return mixed.reshape(1, *mixed.shape)

    def absorbed(own: tuple[Tensor, Tensor] | None) -> Tensor:
        queries = steps.absorb(q, positions, *rotation, up)
        return steps.to_values(mix(queries, k_cache, v_cache, block_table, own), up, nope_dim)

    def expanded(table: Tensor, lengths: Tensor, own: tuple[Tensor, Tensor] | None) -> Tensor:
        def of_heads(first: int, stop: int) -> Tensor:
            k, v, new_table = steps.expand(k_cache, v_cache, up[first:stop], table, lengths, nope_dim)
            return mix(steps.rotate_heads(q, positions, *rotation, first, stop), k, v, new_table, own)

        parts = [of_heads(first, first + form.heads_per_pass) for first in range(0, heads, form.heads_per_pass)]
        return parts[0] if len(parts) == 1 else steps.join_heads(parts)

    if not form.expands:
        return absorbed(offsets)
    if offsets is None:
        return expanded(block_table, kv_len, None)
    others, own_queries, own_keys, row = steps.set_apart(*offsets, block_table, keys, form.break_even)
    return add(absorbed((offsets[0], others)), expanded(row, own_keys[1:], (own_queries, own_keys)))
