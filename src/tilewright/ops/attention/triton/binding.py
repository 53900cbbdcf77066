"""Binds attention's Triton kernels to torch. The backward ops have no derivative, so a second one raises."""

from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.ops.attention.contract import out_shape
from tilewright.ops.attention.triton import backward, forward
from tilewright.ops.attention.triton.merge import merge_backward, merge_forward
from tilewright.runtime.triton.binding import bind

Gradients = tuple[torch.Tensor | None, ...]


def _fake_attend(q: torch.Tensor, _k: object, v: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(out_shape(q, v)), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _fake_merge(accs: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return accs.new_empty(accs.shape[1:]), accs.new_empty(accs.shape[1:-1], dtype=torch.float32)


def _empty_likes(*operands: torch.Tensor | None) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in operands if x is not None]


def _save_dense(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    *tensors, block_table, causal, window, softcap, scale, _splits = inputs
    ctx.is_paged, ctx.options = block_table is not None, (causal, window, softcap, scale, 0, 0)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *tensors, None, None)


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    q, k, v, sinks, q_offsets, kv_offsets, max_q_len, max_kv_len, *options = inputs
    ctx.is_paged, ctx.options = False, (*options, max_q_len, max_kv_len)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, q, k, v, sinks, None, None, None, q_offsets, kv_offsets)


def _attention_gradients(ctx: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> Gradients:
    if ctx.is_paged:
        raise UnsupportedError(
            "attention has no derivative with a block_table on Triton; "
            "gather the pages first, or use attention_packed or tw.reference.attention"
        )
    out, *saved = ctx.saved_tensors
    if any(x is not None and x.dtype == torch.float8_e4m3fn for x in saved):
        raise UnsupportedError("attention has no derivative with fp8 keys and values on Triton; widen them first")
    dout = torch.zeros_like(out) if dout is None else dout
    return _padded(_attend_backward(dout, dlse, out, *saved, *ctx.options), ctx)


def _save_merge(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs)


def _merge_gradients(ctx: Any, dout: torch.Tensor, dlse: torch.Tensor) -> Gradients:
    return _padded(_merge_backward(dout, dlse, *ctx.saved_tensors), ctx)


def _padded(gradients: list[torch.Tensor], ctx: Any) -> Gradients:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_attend_backward = bind("attention_backward", backward.backward, fake=lambda *args: _empty_likes(*args[4:8]))
_merge_backward = bind("merge_attention_backward", merge_backward, fake=lambda *args: _empty_likes(*args[2:]))
attend = bind("attention", forward.forward, fake=_fake_attend, save=_save_dense, backward=_attention_gradients)
attend_packed = bind(
    "attention_packed",
    forward.forward_packed,
    fake=_fake_attend,
    save=_save_packed,
    backward=_attention_gradients,
)
attend_packed_pages = bind("attention_packed_pages", forward.forward_packed_pages, fake=_fake_attend)
merge = bind("merge_attention", merge_forward, fake=_fake_merge, save=_save_merge, backward=_merge_gradients)
