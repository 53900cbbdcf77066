"""What attention and its merges accept."""

from tilewright.errors import UnsupportedError
from tilewright.ops.operands import (
    require_axes,
    require_count,
    require_floats,
    require_indices,
    require_number,
    require_same_dtype,
    require_shape,
)
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

MAX_DIM = 512
# Positions are int32 in the kernels, with room to add a window or a tile.
MAX_LENGTH = 2**30
OUT_OF_RANGE = Fault("attention: a kv_start, a kv_len or a page of the block table is out of range")


def check_arrays(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    kv_start: Tensor | None,
    kv_len: Tensor | None,
    block_table: Tensor | None,
) -> None:
    require_floats("attention", q=q, k=k, v=v, sinks=sinks)
    require_same_dtype("attention", q=q, k=k, v=v)
    require_indices("attention", kv_start=kv_start, kv_len=kv_len, block_table=block_table)
    require_axes("attention", "batch, q_len, heads, dim", q=q)
    require_axes("attention", f"{'batch, kv' if block_table is None else 'pool, page_size'}, kv_heads, dim", k=k)
    batch, q_len, heads, dim = q.shape
    require_shape("attention", (batch if block_table is None else k.shape[0], *k.shape[1:3], dim), k=k, v=v)
    require_shape("attention", (heads,), sinks=sinks)
    require_shape("attention", (batch,), kv_start=kv_start, kv_len=kv_len)
    if k.shape[2] == 0 or heads % k.shape[2]:
        raise ValueError(f"attention: the {heads} query heads must be a multiple of the {k.shape[2]} KV heads")
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"attention: the head size must be from 1 to {MAX_DIM}, got {dim}")
    if block_table is not None:
        require_axes("attention", "batch, pages", block_table=block_table)
        require_shape("attention", (batch, block_table.shape[1]), block_table=block_table)
        if kv_len is None:
            raise ValueError("attention: block_table needs kv_len, to say how much of its pages is filled")
        if k.shape[1] == 0:
            raise ValueError("attention: a page must hold at least one key")
    if max(q_len * heads, capacity(k, block_table)) > MAX_LENGTH:
        raise UnsupportedError(f"attention: the limit is {MAX_LENGTH:,} keys, and as many queries times heads")


def check_options(
    q: Tensor, causal: bool, window: int | None, softcap: float | None, scale: float | None, splits: int | None
) -> tuple[bool, int | None, float | None, float, int | None]:
    """Returns the options as the plain types that back ends take."""
    if window is not None:
        require_count("attention", "window", window, least=1)
        if not causal:
            raise ValueError("attention: window needs causal=True")
        window = min(int(window), MAX_LENGTH)
    if softcap is not None:
        require_number("attention", "softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"attention: softcap must be positive, or None for no cap, got {softcap}")
        softcap = float(softcap)
    if scale is not None:
        require_number("attention", "scale", scale)
    if splits is not None:
        require_count("attention", "splits", splits, least=1)
        splits = min(int(splits), MAX_LENGTH)
    return bool(causal), window, softcap, q.shape[-1] ** -0.5 if scale is None else float(scale), splits


def check_merge(op: str, **operands: Tensor) -> None:
    """The first operand holds the parts' vectors, and the rest one number for each vector."""
    (name, vectors), *numbers = operands.items()
    require_floats(op, **operands)
    require_axes(op, "parts, ..., dim", **{name: vectors})
    require_shape(op, vectors.shape[:-1], **dict(numbers))


def capacity(k: Tensor, block_table: Tensor | None) -> int:
    """The most keys that a sequence can have."""
    return k.shape[1] * (1 if block_table is None else block_table.shape[1])


def reach(q: Tensor, k: Tensor, block_table: Tensor | None, window: int | None) -> int:
    """The most keys that a sequence's queries can see between them."""
    keys = capacity(k, block_table)
    return keys if window is None else min(keys, window + q.shape[1] - 1)
