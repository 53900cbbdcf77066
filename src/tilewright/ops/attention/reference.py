"""Attention and its merges in plain array code. Queries go in blocks, so a long prompt builds no L×L matrix."""

import math
from itertools import pairwise
from typing import Any

from tilewright.ops._common.array_api import arange, cast, full_precision, namespace, widened, working_dtype
from tilewright.ops._common.operands import autocast
from tilewright.ops.attention import contract
from tilewright.spec import Tensor, clamp, dtype_of

__all__ = ["attention", "attention_packed", "merge_attention", "merge_partials"]

_SCORES_AT_ONCE = 1 << 22


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    kv_start: Tensor | None = None,
    kv_len: Tensor | None = None,
    q_start: Tensor | None = None,
    block_table: Tensor | None = None,
    splits: int | None = None,
    return_lse: bool = False,
) -> Tensor:
    q, k, v = autocast(q, k, v)
    contract.check_arrays(q, k, v, sinks, kv_start, kv_len, q_start, block_table, causal)
    options = contract.check_options("attention", q, causal, window, softcap, scale)
    out, lse = attend(q, k, v, sinks, kv_start, kv_len, q_start, block_table, *options, contract.check_splits(splits))
    return (out, lse) if return_lse else out


def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: int,
    max_kv_len: int,
    *,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor:
    q, k, v = autocast(q, k, v)
    packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
    packing = contract.check_packed(q, k, v, sinks, packing, block_table)
    options = contract.check_options("attention_packed", q, causal, window, softcap, scale)
    out, lse = attend_packed_pages(q, k, v, sinks, block_table, *packing, *options)
    return (out, lse) if return_lse else out


def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    contract.check_merge("merge_attention", outs=outs, lses=lses)
    return merge(outs, lses, None)


def merge_partials(accs: Tensor, maxes: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    contract.check_merge("merge_partials", accs=accs, maxes=maxes, sums=sums)
    return merge(accs, maxes, sums)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_start: Tensor | None,
    kv_len: Tensor | None,
    q_start: Tensor | None,
    block_table: Tensor | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
    splits: int | None,
) -> tuple[Tensor, Tensor]:
    """Splitting changes no result, so `splits` is unused."""
    xp, dtype = namespace(q), working_dtype(q)
    batch, q_len, heads, _ = q.shape
    if batch * q_len * heads == 0:
        return cast(xp.broadcast_to(q[..., :1], contract.out_shape(q, v)) * 0, dtype_of(q)), cast(q[..., 0], dtype)
    capacity = contract.capacity(k, block_table)
    outs, lses = [], []
    for batch_idx in range(batch):
        start = 0 if kv_start is None else int(kv_start[batch_idx])
        length = capacity if kv_len is None else int(kv_len[batch_idx])
        contract.OUT_OF_RANGE.raise_if(not (0 <= start <= capacity and 0 <= length <= capacity))
        position = length - q_len if q_start is None else int(q_start[batch_idx])
        contract.OUT_OF_RANGE.raise_if(q_start is not None and not 0 <= position <= capacity)
        length = min(length, position + q_len)
        if window is not None:
            start = max(start, position - window + 1)
        start = min(start, length)
        keys, values, present = _sequence(k, v, block_table, batch_idx, start, length)
        keys, values = cast(keys, dtype), cast(values, dtype)
        if contract.is_latent(q, k):
            keys = xp.concat([keys, values], axis=-1)

        step = max(_SCORES_AT_ONCE // (heads * max(length - start, 1)), 1)
        for first in range(0, q_len, step):
            queries = cast(q[batch_idx, first : first + step], dtype)
            # Counted from `start`, as the keys now are.
            first_position = position + first - start
            high = clamp(first_position + queries.shape[0], 0, length - start) if causal else length - start
            low = 0 if window is None else clamp(first_position - window + 1, 0, high)
            distance = (first_position + arange(queries.shape[0], q))[:, None] - (low + arange(high - low, q))
            keep = present[low:high] & ((distance >= 0) | (not causal)) & (distance < (window or math.inf))
            with full_precision(q):
                out, lse = _attend_block(queries, keys[low:high], values[low:high], keep, sinks, softcap, scale)
            outs.append(out)
            lses.append(lse)
    out = xp.reshape(xp.concat(outs), contract.out_shape(q, v))
    return cast(out, dtype_of(q)), xp.reshape(xp.concat(lses), q.shape[:3])


def attend_packed(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return attend_packed_pages(q, k, v, sinks, None, *rest)


def attend_packed_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    block_table: Tensor | None,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: int,
    max_kv_len: int,
    causal: bool,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    q_bounds, kv_bounds = q_offsets.tolist(), kv_offsets.tolist()
    kv_total = contract.last_kv_offset(k, block_table)
    for bounds, total, longest in ((q_bounds, q.shape[0], max_q_len), (kv_bounds, kv_total, max_kv_len)):
        fits = all(0 <= end - first <= longest for first, end in pairwise(bounds))
        contract.BAD_OFFSETS.raise_if(not fits or bounds[0] < 0 or bounds[-1] > total)

    options = causal, window, softcap, scale, None

    def of_sequence(index: int) -> tuple[Tensor, Tensor]:
        queries, keys = q[None, q_bounds[index] : q_bounds[index + 1]], slice(*kv_bounds[index : index + 2])
        if block_table is None:
            return attend(queries, k[None, keys], v[None, keys], sinks, None, None, None, None, *options)
        return attend(queries, k, v, sinks, None, [keys.stop - keys.start], None, block_table[None, index], *options)

    def of_padding(rows: slice) -> tuple[Tensor, Tensor]:
        keys, values = (x[:0].reshape(1, 0, *x.shape[-2:]) for x in (k, v))
        return attend(q[None, rows], keys, values, None, None, None, None, None, *options)

    parts = [
        of_padding(slice(q_bounds[0])),
        *(of_sequence(index) for index, (first, end) in enumerate(pairwise(q_bounds)) if first < end),
        of_padding(slice(q_bounds[-1], None)),
    ]
    out, lse = (namespace(q).concat(pieces, axis=1)[0] for pieces in zip(*parts, strict=True))
    return out, lse


def _sequence(
    k: Tensor, v: Tensor, block_table: Tensor | None, batch_idx: int, start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One sequence's keys and values from `start` to `stop`, and which of them are on a page that is not skipped."""
    xp, indices = namespace(k), start + arange(stop - start, k)
    if block_table is None:
        return k[batch_idx, start:stop], v[batch_idx, start:stop], indices >= 0
    pages, slots = block_table[batch_idx][indices // k.shape[1]], indices % k.shape[1]
    contract.OUT_OF_RANGE.raise_if(xp.any((pages < -1) | (pages >= k.shape[0])))
    if k.shape[0] == 0:
        keys, values = (xp.zeros((stop - start, *x.shape[2:]), dtype=x.dtype, device=x.device) for x in (k, v))
        return keys, values, pages >= 0
    return k[pages, slots], v[pages, slots], pages >= 0


def _attend_block(
    q: Tensor, k: Tensor, v: Tensor, keep: Tensor, sinks: Tensor | None, softcap: float | None, scale: float
) -> tuple[Tensor, Tensor]:
    """q is (queries, heads, dim), k and v are (keys, kv_heads, dim), and `keep` is (queries, keys)."""
    xp = namespace(q)
    (queries, heads, dim), kv_heads = q.shape, k.shape[1]
    grouped = xp.permute_dims(xp.reshape(q, (queries, kv_heads, heads // kv_heads, dim)), (1, 2, 0, 3))
    scores = scale * _qk(grouped, xp.permute_dims(k, (1, 2, 0))[:, None])
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    scores = xp.where(keep, scores, -math.inf)

    # A sink is one more logit. With none it is -inf, which also gives a row with no keys something to reduce.
    sink = xp.full((heads,), -math.inf, dtype=q.dtype, device=q.device) if sinks is None else cast(sinks, dtype_of(q))
    sink = xp.broadcast_to(xp.reshape(sink, (kv_heads, -1, 1, 1)), (*scores.shape[:3], 1))
    probs, lse = _softmax(xp.concat([scores, sink], axis=-1), 1.0, axis=-1)

    # 0 × NaN is NaN, so a value that is not finite is taken out, and then gives NaN only to the rows that keep it.
    v = xp.permute_dims(v, (1, 0, 2))[:, None]
    finite = xp.isfinite(v)
    out = xp.where(keep, probs[..., :-1], 0.0) @ xp.where(finite, v, 0.0)
    sees_non_finite = xp.any(keep & ~xp.all(finite, axis=-1)[:, :, None, :], axis=-1, keepdims=True)
    out = xp.permute_dims(xp.where(sees_non_finite, math.nan, out), (2, 0, 1, 3))
    lse = xp.reshape(xp.permute_dims(lse, (2, 0, 1)), (queries, heads))
    return xp.reshape(out, contract.out_shape(q, v)), lse


def _qk(q: Tensor, k: Tensor) -> Tensor:
    """q @ k. Under autograd, a vector that is not finite stays out of the gradients of those that mask it."""
    if not any(getattr(x, "requires_grad", False) for x in (q, k)):
        return q @ k
    xp = namespace(q)
    q_is_finite = xp.all(xp.isfinite(q), axis=-1, keepdims=True)
    k_is_finite = xp.all(xp.isfinite(k), axis=-2, keepdims=True)
    clean = xp.where(q_is_finite, q, 0.0) @ xp.where(k_is_finite, k, 0.0)
    # These scores are NaN anyway. Through the sums, a vector with a NaN gets a NaN gradient wherever it is seen.
    own_q, own_k = (
        xp.sum(xp.where(xp.any(xp.isnan(x), axis=axis, keepdims=True), x, 0.0), axis=axis, keepdims=True)
        for x, axis in ((q, -1), (k, -2))
    )
    return xp.where(q_is_finite & k_is_finite, clean, q.detach() @ k.detach() + own_q + own_k)


def _softmax(logits: Tensor, counts: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """e^logits / Σ counts e^logits, and the log of that sum. Where the sum is 0: zeros and -inf, with gradient 0."""
    xp = namespace(logits)
    row_max = xp.max(logits, axis=axis, keepdims=True)
    row_max = xp.where(row_max == -math.inf, 0.0, row_max)
    exps = xp.exp(logits - row_max)
    row_sum = xp.sum(exps * counts, axis=axis, keepdims=True)
    divisor = xp.where(row_sum == 0, 1.0, row_sum)
    return exps / divisor, xp.squeeze(xp.where(row_sum == 0, -math.inf, row_max + xp.log(divisor)), axis=axis)


def merge(accs: Tensor, maxes: Tensor, sums: Tensor | None) -> tuple[Tensor, Tensor]:
    """With no `sums` each is 1, which makes `accs` outputs and `maxes` their lse."""
    xp, dtype = namespace(accs), dtype_of(accs)
    accs, maxes, sums = widened(accs, maxes, sums)
    if accs.shape[0] == 0:
        return cast(xp.sum(accs, axis=0), dtype), cast(xp.sum(maxes, axis=0) - math.inf, dtype_of(maxes))
    sums = xp.ones_like(maxes) if sums is None else sums
    used = (maxes != -math.inf) & (sums != 0)
    probs, lse = _softmax(xp.where(used, maxes, -math.inf), xp.where(used, sums, 0.0), axis=0)
    return cast(xp.sum(probs[..., None] * xp.where(used[..., None], accs, 0.0), axis=0), dtype), lse
