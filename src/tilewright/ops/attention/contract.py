"""What attention and its merges accept."""

from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import (
    require_axes,
    require_count,
    require_floats,
    require_indices,
    require_number,
    require_same_dtype,
    require_shape,
)
from tilewright.runtime.faults import Fault
from tilewright.spec import FP8, Shape, Tensor, dtype_of

MAX_DIM = 512
# Positions are int32 in the kernels, with room to add a window or a tile.
MAX_LENGTH = 2**30
OUT_OF_RANGE = Fault("attention: a kv_start, a kv_len, a q_start or a page of the block table is out of range")
BAD_OFFSETS = Fault(
    "attention_packed: the offsets fall or are out of range, or a sequence is longer than max_q_len or max_kv_len"
)


class Packing(NamedTuple):
    q_offsets: Tensor
    kv_offsets: Tensor
    max_q_len: int
    max_kv_len: int


def check_arrays(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_start: Tensor | None,
    kv_len: Tensor | None,
    q_start: Tensor | None,
    block_table: Tensor | None,
    causal: bool,
) -> None:
    require_indices("attention", kv_start=kv_start, kv_len=kv_len, q_start=q_start)
    require_axes("attention", "batch, q_len, heads, dim", q=q)
    require_axes("attention", f"{'batch, kv' if block_table is None else 'pool, page_size'}, kv_heads, dim", k=k)
    batch, _, _, dim = q.shape
    require_shape("attention", (batch if block_table is None else k.shape[0], *k.shape[1:3], dim), k=k)
    require_shape("attention", (batch,), kv_start=kv_start, kv_len=kv_len, q_start=q_start)
    if q_start is not None and not causal:
        raise ValueError("attention: q_start needs causal=True")
    if block_table is not None:
        _check_pages("attention", k, block_table, "batch", batch)
        if kv_len is None:
            raise ValueError("attention: block_table needs kv_len, to say how much of its pages is filled")
    _check_heads("attention", q, k, v, sinks, capacity(k, block_table))


def check_packed(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, packing: Packing, block_table: Tensor | None
) -> Packing:
    """Returns the packing with bounds that are no looser than the arrays' lengths."""
    op, (q_offsets, kv_offsets, max_q_len, max_kv_len) = "attention_packed", packing
    require_indices(op, q_offsets=q_offsets, kv_offsets=kv_offsets)
    require_axes(op, "queries, heads, dim", q=q)
    require_axes(op, f"{'keys' if block_table is None else 'pool, page_size'}, kv_heads, dim", k=k)
    require_shape(op, (*k.shape[:-1], q.shape[2]), k=k)
    require_axes(op, "sequences + 1", q_offsets=q_offsets)
    require_shape(op, q_offsets.shape, kv_offsets=kv_offsets)
    if q_offsets.shape[0] == 0:
        raise ValueError(f"{op}: the offsets need one entry for each sequence, plus one, but are empty")
    if q_offsets.shape[0] > MAX_LENGTH:
        raise UnsupportedError(f"{op}: the limit is {MAX_LENGTH:,} offsets")
    require_count(op, "max_q_len", max_q_len, least=0)
    require_count(op, "max_kv_len", max_kv_len, least=0)
    if block_table is not None:
        _check_pages(op, k, block_table, "sequences", q_offsets.shape[0] - 1)
    keys = k.shape[0] if block_table is None else capacity(k, block_table)
    _check_heads(op, q, k, v, sinks, keys)
    return Packing(q_offsets, kv_offsets, min(int(max_q_len), q.shape[0]), min(int(max_kv_len), keys))


def check_table(op: str, block_table: Tensor, axis: str, sequences: int) -> None:
    require_indices(op, block_table=block_table)
    require_axes(op, f"{axis}, pages", block_table=block_table)
    require_shape(op, (sequences, block_table.shape[1]), block_table=block_table)


def _check_pages(op: str, k: Tensor, block_table: Tensor, axis: str, sequences: int) -> None:
    check_table(op, block_table, axis, sequences)
    if k.shape[1] == 0:
        raise ValueError(f"{op}: a page must hold at least one key")


def _check_heads(op: str, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, keys: int) -> None:
    (queries, heads, dim), kv_heads = q.shape[-3:], k.shape[-2]
    require_shape(op, (*k.shape[:-1], v.shape[-1] if v.ndim == k.ndim else dim), v=v)
    if dtype_of(k) == FP8:
        require_floats(op, q=q, sinks=sinks)
        require_same_dtype(op, k=k, v=v)
    else:
        require_floats(op, q=q, k=k, v=v, sinks=sinks)
        require_same_dtype(op, q=q, k=k, v=v)
    require_shape(op, (heads,), sinks=sinks)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"{op}: the {heads} query heads must be a multiple of the {kv_heads} KV heads")
    for size in dim, v.shape[-1]:
        if not 1 <= size <= MAX_DIM:
            raise ValueError(f"{op}: the head size must be from 1 to {MAX_DIM}, got {size}")
    if max(queries * heads, keys) > MAX_LENGTH:
        raise UnsupportedError(f"{op}: the limit is {MAX_LENGTH:,} keys, and as many queries times heads")


def check_options(
    op: str, q: Tensor, causal: bool, window: int | None, softcap: float | None, scale: float | None
) -> tuple[bool, int | None, float | None, float]:
    """Returns the options as the plain types that back ends take."""
    if window is not None:
        require_count(op, "window", window, least=1)
        if not causal:
            raise ValueError(f"{op}: window needs causal=True")
        window = min(int(window), MAX_LENGTH)
    if softcap is not None:
        require_number(op, "softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"{op}: softcap must be positive, or None for no cap, got {softcap}")
        softcap = float(softcap)
    if scale is not None:
        require_number(op, "scale", scale)
    return bool(causal), window, softcap, q.shape[-1] ** -0.5 if scale is None else float(scale)


def check_splits(splits: int | None) -> int | None:
    if splits is None:
        return None
    require_count("attention", "splits", splits, least=1)
    return min(int(splits), MAX_LENGTH)


def check_merge(op: str, **operands: Tensor) -> None:
    """The first operand holds the parts' vectors, and the rest one number for each vector."""
    (name, vectors), *numbers = operands.items()
    require_floats(op, **operands)
    require_axes(op, "parts, ..., dim", **{name: vectors})
    require_shape(op, vectors.shape[:-1], **dict(numbers))


def is_latent(q: Tensor, k: Tensor) -> bool:
    """Whether a key is k followed by v, and q as wide as both. Back ends take that with pages, for `ops.latent`."""
    return q.shape[-1] > k.shape[-1]


def out_shape(q: Tensor, v: Tensor) -> Shape:
    return (*q.shape[:-1], v.shape[-1])


def capacity(k: Tensor, block_table: Tensor | None) -> int:
    """The most keys that a sequence can have."""
    return k.shape[1] * (1 if block_table is None else block_table.shape[1])


def last_kv_offset(k: Tensor, block_table: Tensor | None) -> int:
    """The most that a packed batch's `kv_offsets` may reach. With pages they address nothing."""
    return k.shape[-3] if block_table is None else MAX_LENGTH


def longest(q: Tensor, k: Tensor, block_table: Tensor | None, packing: Packing | None) -> tuple[int, int]:
    """The most queries and the most keys that a sequence can have."""
    return (q.shape[1], capacity(k, block_table)) if packing is None else (packing.max_q_len, packing.max_kv_len)


def reach(queries: int, keys: int, window: int | None) -> int:
    """The most keys that a sequence's queries can see between them."""
    return keys if window is None else min(keys, window + queries - 1)
