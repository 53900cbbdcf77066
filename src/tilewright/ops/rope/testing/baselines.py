"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def _rope_and_cache(qkv: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    import torch

    kv_heads, dim = keys.shape[2:]
    heads = qkv.unflatten(-1, (-1, dim))
    qk = heads[:, :, :-kv_heads]
    a, b = qk.chunk(2, dim=-1)
    rotated = qk * cos + torch.cat([-b, a], dim=-1) * sin
    keys.index_copy_(1, positions, rotated[:, :, -kv_heads:])
    values.index_copy_(1, positions, heads[:, :, -kv_heads:])
    return rotated[:, :, :-kv_heads]


def _with_tables(
    function: Callable[..., Tensor], qkv: Tensor, positions: Tensor, inv_freq: Tensor, k_cache: Tensor, v_cache: Tensor
) -> Callable[[], Any]:
    # A model shares its cosines and sines between layers, so they are not timed.
    angles = (positions[:, None, None] * inv_freq).repeat(1, 1, 2)
    cos, sin, slots = angles.cos().to(qkv.dtype), angles.sin().to(qkv.dtype), positions.long()
    return lambda: function(qkv, slots, cos, sin, k_cache, v_cache)


def eager(**arguments: Tensor) -> Callable[[], Any]:
    return _with_tables(_rope_and_cache, **arguments)


def compiled(**arguments: Tensor) -> Callable[[], Any]:
    import torch

    return _with_tables(torch.compile(_rope_and_cache, dynamic=False), **arguments)
