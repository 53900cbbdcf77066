"""Binds latent attention's steps to torch."""

from typing import Any

import torch

from tilewright.ops.latent.contract import apart_results, expanded_shapes, rest_dim
from tilewright.ops.latent.triton import kernels
from tilewright.runtime.outputs import new_output
from tilewright.runtime.triton.binding import bind


def _fake_write(projected: torch.Tensor, *rest: Any) -> torch.Tensor:
    return projected.new_empty((*projected.shape[:2], rest_dim(projected, *rest[-4:-2])))


def _fake_rotate(q: torch.Tensor, *rest: Any) -> torch.Tensor:
    return q.new_empty((*q.shape[:2], rest[-1] - rest[-2], q.shape[3]))


def _fake_absorb(q: torch.Tensor, _positions: object, inv_freq: torch.Tensor, *rest: Any) -> torch.Tensor:
    return q.new_empty((*q.shape[:3], 2 * inv_freq.shape[0] + rest[-1].shape[2]))


def _fake_values(mixed: torch.Tensor, up: torch.Tensor, nope_dim: int) -> torch.Tensor:
    return mixed.new_empty((*mixed.shape[:3], up.shape[1] - nope_dim))


def _fake_table(*given: Any) -> torch.Tensor:
    return given[-3].new_empty(given[-3].shape)


def _fake_apart(*given: Any) -> list[torch.Tensor]:
    return [like.new_empty(shape) for like, shape in apart_results(*given[:3])]


def expand(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    up: torch.Tensor,
    block_table: torch.Tensor,
    kv_len: torch.Tensor,
    nope_dim: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Most of the pools may stay unwritten and unread, so they are scratch that the op fills, and not its results."""
    k, v = (new_output(up, shape) for shape in expanded_shapes(k_cache, up, block_table, nope_dim))
    return k, v, _expand_into(k, v, k_cache, v_cache, up, block_table, kv_len, nope_dim)


def join_heads(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts, 2)


write = bind("cache_latent", kernels.write, fake=_fake_write, mutates=("k_cache", "v_cache"))
rotate_heads = bind("latent_rotate_heads", kernels.rotate_heads, fake=_fake_rotate)
absorb = bind("latent_absorb", kernels.absorb, fake=_fake_absorb)
to_values = bind("latent_to_values", kernels.to_values, fake=_fake_values)
set_apart = bind("latent_set_apart", kernels.set_apart, fake=_fake_apart)
_expand_into = bind("latent_expand", kernels.expand_into, fake=_fake_table, mutates=("k", "v"))
