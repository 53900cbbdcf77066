"""The attention interface's function, and the stock code for the calls that the kernels cannot serve."""

import sys
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tilewright.errors import UnsupportedError
from tilewright.hf.masks import Mask
from tilewright.hf.stock import lacks_sdpa, warn_of_stock
from tilewright.ops.attention import attention, attention_packed
from tilewright.ops.attention.contract import MAX_DIM

Attended = tuple[torch.Tensor, torch.Tensor | None]


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> Attended:
    """Takes (batch, heads, length, dim). Returns (batch, length, heads, dim), and the weights if they are asked for."""
    if kwargs.get("indices") is not None or kwargs.get("block_indices") is not None:
        # Such a model turns its choice of keys into a mask only for the implementations that it knows.
        raise UnsupportedError(f'{type(module).__name__} selects its keys, and needs attn_implementation="sdpa"')
    mask, (batch, _, q_length, dim) = attention_mask, query.shape
    if isinstance(mask, Mask):
        mask = _for_this_call(mask, module, query, key.shape[2], kwargs)
    if mask is None:
        kwargs["is_causal"] = _is_causal(module, kwargs, has_causal_mask=False)
    if reason := _obstacle(module, mask, dropout, dim, value.shape[-1], kwargs):
        warn_of_stock("attention", reason)
        return _stock(module, query, key, value, mask, dropout, scaling, kwargs)

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"softcap": kwargs.get("softcap"), "scale": scaling, "sinks": kwargs.get("s_aux")}
    if not isinstance(mask, Mask):
        if not kwargs["is_causal"]:
            return attention(q, k, v, **options), None
        if q_length not in (1, k.shape[1]):
            # To transformers, no mask with several queries means that the KV cache was empty.
            options["q_start"] = q.new_zeros(batch, dtype=torch.int32)
        return attention(q, k, v, causal=True, window=kwargs.get("sliding_window"), **options), None
    options |= {"causal": True, "window": mask.window}
    if mask.offsets is None:
        return attention(q, k, v, kv_start=mask.kv_start, kv_len=mask.kv_len, q_start=mask.q_start, **options), None
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out = attention_packed(*packed, mask.offsets, mask.offsets, q_length, q_length, **options)
    return out.unflatten(0, (batch, q_length)), None


def _for_this_call(mask: Mask, module: Any, query: torch.Tensor, kv_length: int, kwargs: dict[str, Any]) -> Mask | None:
    """Adds what transformers tells the attention function, and not the mask function."""
    if mask.padding is not None and mask.padding.shape[1] != kv_length:
        raise ValueError(f"tilewright: attention_mask covers {mask.padding.shape[1]} tokens, and there are {kv_length}")
    # Users make an encoder of a decoder by clearing `is_causal`, which counts wherever SDPA gets no mask.
    if mask.is_skipped_by_sdpa(kv_length) and not _is_causal(module, kwargs, has_causal_mask=True):
        return None
    offsets, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if offsets is not None and mask.offsets is None:
        mask = mask.packed_at(offsets, query.shape[0], query.shape[2], kv_length)
    elif mask.may_hide_packing and positions is not None and positions.ndim == 2:
        mask.pack_at_restarts(positions, query.shape[0])
    return mask.on(query.device)


def _is_causal(module: Any, kwargs: dict[str, Any], has_causal_mask: bool) -> bool:
    """SDPA goes by `is_causal`. Eager attention goes by the mask, so a model without SDPA may set that flag wrongly."""
    flag = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    return has_causal_mask if flag != has_causal_mask and lacks_sdpa(type(module).__module__) else flag


def _wants_weights(module: Any, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False))


def _obstacle(
    module: Any, mask: object, dropout: float, dim: int, value_dim: int, kwargs: dict[str, Any]
) -> str | None:
    if _wants_weights(module, kwargs):
        return "output_attentions needs the weights, which the kernels never store"
    if dropout:
        return "the kernels have no attention dropout"
    if mask is not None and not isinstance(mask, Mask):
        return "the kernels take a causal mask, with padding only at the ends of each row, and this is another"
    if kwargs.get("position_bias") is not None or kwargs.get("sinks") is not None:
        return "the kernels take no position bias, and no sinks that differ by token"
    if max(dim, value_dim) > MAX_DIM:
        return f"the kernels take head sizes up to {MAX_DIM}"
    return None


def _stock(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Mask | torch.Tensor | None,
    dropout: float,
    scaling: float | None,
    kwargs: dict[str, Any],
) -> Attended:
    sizes = query.shape[2], key.shape[2]
    if isinstance(mask, Mask):
        mask = mask.dense(query.shape[0], *sizes, query.device)
    kwargs = kwargs | {"dropout": dropout, "scaling": scaling}
    if not (
        _wants_weights(module, kwargs) or any(kwargs.get(name) is not None for name in ("softcap", "s_aux", "sinks"))
    ):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)

    # SDPA has no weights, cap or sinks. A model that has them has an eager function, which adds its mask.
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if eager is None:
        raise UnsupportedError(f'this call of {type(module).__name__} needs attn_implementation="eager"')
    if mask is None and sizes[0] > 1 and kwargs["is_causal"]:
        mask = query.new_ones((1, 1, *sizes), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return eager(module, query, key, value, mask, **kwargs)
