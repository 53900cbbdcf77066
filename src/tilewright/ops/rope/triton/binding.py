"""Binds the rotary kernel to torch."""

from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.norm.contract import Norm
from tilewright.ops.norm.triton.binding import normalize
from tilewright.ops.rope.contract import Fusions, KVCache, Norms, Scoring, query_heads
from tilewright.ops.rope.triton import kernel
from tilewright.runtime.triton.binding import bind, needs_gradient, suit_unbound_kernel
from tilewright.runtime.triton.launch import HAS_KNOWN_GLUON, target_of

_CACHES = ("k_cache", "v_cache")


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, positions, inv_freq, ctx.interleaved, ctx.scale, ctx.reverse = inputs
    ctx.save_for_backward(positions, inv_freq)


def _gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if ctx.needs_input_grad[2]:
        raise UnsupportedError("rope has no derivative for inv_freq on Triton; detach it, or use tw.reference.rope")
    return _rotate(dy, *ctx.saved_tensors, ctx.interleaved, ctx.scale, not ctx.reverse), *[None] * 5


def _fake_query(qkv: torch.Tensor, _positions: object, _inv_freq: object, k_cache: torch.Tensor, *rest: Any) -> Any:
    *_, k_eq_v, _interleaved, _scale = rest
    return qkv.new_empty((*qkv.shape[:2], query_heads(qkv, k_cache, k_eq_v), k_cache.shape[3]))


_rotate = bind("rope", kernel.rotate, fake=lambda x, *_: x.new_empty(x.shape), save=_save, backward=_gradients)
_norm_and_rotate = bind("norm_and_rope", kernel.norm_and_rotate, fake=lambda x, *_: x.new_empty(x.shape))
_rotate_and_write = bind("rope_and_cache", kernel.rotate_and_write, fake=_fake_query, mutates=_CACHES)
write = bind("write_kv", kernel.write, fake=lambda *_: None, mutates=_CACHES)


def rotate(
    x: torch.Tensor, positions: torch.Tensor, inv_freq: torch.Tensor, norm: Norm | None, interleaved: bool, scale: float
) -> torch.Tensor:
    if norm is None:
        return _rotate(x, positions, inv_freq, interleaved, scale, False)
    if not needs_gradient(x, norm.weight, inv_freq):
        return _norm_and_rotate(x, positions, inv_freq, *_flattened(norm), interleaved, scale)
    # Each of the two kernels has a derivative. In float32, nothing is rounded between them here either.
    refuse_float64("rope", x)
    (normed,) = normalize(x.float(), norm.weight, None, None, float(norm.eps), float(norm.weight_offset), 1.0, False)
    return _rotate(normed, positions, inv_freq, interleaved, scale, False).to(x.dtype)


def rotate_and_write(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    inv_freq: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    slots: torch.Tensor | None,
    norms: Norms,
    k_eq_v: bool,
    interleaved: bool,
    scale: float,
) -> torch.Tensor:
    options = *(each for norm in norms for each in _flattened(norm)), k_eq_v, interleaved, scale
    return _rotate_and_write(qkv, positions, inv_freq, k_cache, v_cache, block_table, slots, *options)


def attend_in_one_launch(arrays: tuple[torch.Tensor, ...], fusions: Fusions, scoring: Scoring) -> torch.Tensor | None:
    """`rope_and_attend`, if it suits the fused kernel. Only a model calls it, so torch has no such op."""
    qkv, positions, inv_freq, k_cache, v_cache, block_table, _ = arrays
    weights = fusions.norms.weights()
    is_narrow = qkv.element_size() == 2 and qkv.dtype == k_cache.dtype == v_cache.dtype
    is_plain = positions.ndim == 2 and suit_unbound_kernel(*arrays, scoring.sinks, *weights.values())
    if not (is_plain and is_narrow and HAS_KNOWN_GLUON and target_of(qkv.device).is_hopper):
        return None
    from tilewright.ops.rope.triton import hopper_attention

    cache = KVCache(k_cache, v_cache, block_table, None)
    cache.require_separate("rope_and_attend", qkv=qkv, positions=positions, inv_freq=inv_freq, **weights)
    norms = [each for norm in fusions.norms for each in _flattened(norm)]
    return hopper_attention.rotate_and_attend(arrays, norms, fusions, scoring)


def _flattened(norm: Norm | None) -> tuple[torch.Tensor | None, float | None, float]:
    """A torch schema has no type for a Norm."""
    return (None, None, 0.0) if norm is None else (norm.weight, float(norm.eps), float(norm.weight_offset))
