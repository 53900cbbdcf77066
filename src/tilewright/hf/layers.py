"""The forward methods that `patch` sets on a model's parts. Each reads its module anew, so adapters and hooks hold."""

from collections.abc import Iterator
from typing import Any

import torch

from tilewright.hf.attention import Attended, attend
from tilewright.hf.families import Family
from tilewright.hf.interfaces import NAME
from tilewright.hf.masks import Unpadded
from tilewright.hf.stock import activation_of, has_hooks, is_altered
from tilewright.ops._common.operands import autocast
from tilewright.ops.activation import gated
from tilewright.ops.norm import rms_norm
from tilewright.ops.rope import rope

_PLACING_INPUTS = ("attention_mask", "position_ids", "cache", "past_key_values")


def decoder_forward(module: Any, _family: Family, *args: Any, **kwargs: Any) -> Any:
    """Keeps transformers from searching its own positions for packing, which waits for the device."""
    if len(args) < 2 and all(kwargs.get(name) is None for name in _PLACING_INPUTS):
        inputs = next((x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
        if inputs is not None and module.config._attn_implementation == NAME:
            kwargs["attention_mask"] = Unpadded(inputs.shape[:2])
    return type(module).forward(module, *args, **kwargs)


def norm_forward(module: Any, family: Family, hidden_states: torch.Tensor) -> torch.Tensor:
    if family.has_gemma_norm:
        return rms_norm(hidden_states, module.weight, eps=module.eps, weight_offset=1.0)
    if module.weight.dtype != hidden_states.dtype and not torch.is_autocast_enabled(hidden_states.device.type):
        hidden_states = hidden_states.to(torch.promote_types(module.weight.dtype, hidden_states.dtype))
    return rms_norm(hidden_states, module.weight, eps=module.variance_epsilon)


def gate_forward(module: Any, _family: Family, x: torch.Tensor) -> torch.Tensor:
    activation = activation_of(module)
    if activation is None or is_altered(module.act_fn):
        return type(module).forward(module, x)
    (x,) = autocast(x)
    return module.down_proj(gated(module.gate_proj(x), module.up_proj(x), activation=activation))


class Rotation:
    """Unpacks to the stock cosines and sines. In a tuple, FSDP would round the frequencies with its inputs."""

    def __init__(self, tables: Any, positions: torch.Tensor, inv_freq: torch.Tensor, scale: float) -> None:
        self.tables, self.positions, self.inv_freq, self.scale = tables, positions, inv_freq, scale

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.tables)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tables[index]

    def turn(self, x: torch.Tensor) -> torch.Tensor:
        positions = self.positions.to(x.device).expand(x.shape[:2])
        return rope(x, positions, self.inv_freq.to(x.device), scale=self.scale)


def rotary_forward(
    module: Any, _family: Family, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> Any:
    # This also updates the frequencies of the kinds that follow the length.
    tables = type(module).forward(module, x, position_ids, *([layer_type] if layer_type else []))
    prefix = f"{layer_type}_" if layer_type else ""
    inv_freq, scale = getattr(module, f"{prefix}inv_freq"), getattr(module, f"{prefix}attention_scaling")
    if position_ids.dtype not in (torch.int32, torch.int64) or inv_freq.requires_grad:
        return tables
    # A copy, because the next call may overwrite them before this one's backward pass.
    return Rotation(tables, position_ids, inv_freq.to(torch.float32, copy=True), float(scale))


def attention_forward(
    module: Any,
    family: Family,
    hidden_states: torch.Tensor,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Attended:
    """transformers rotates through a global function, so using our kernel takes the whole method."""
    rotation = position_embeddings
    # Gemma puts the heads before the length ahead of its norms, and their hooks would see that.
    shows_layout = family.has_gemma_norm and family.qk_norm and any(map(has_hooks, (module.q_norm, module.k_norm)))
    if args or shows_layout or not isinstance(rotation, Rotation) or module.config._attn_implementation != NAME:
        tables = rotation.tables if isinstance(rotation, Rotation) else rotation
        return type(module).forward(module, hidden_states, tables, attention_mask, *args, **kwargs)

    # Left to autocast, each projection would make and save a copy of its own.
    (x,) = autocast(hidden_states)
    q, k, v = module.q_proj(x), module.k_proj(x), module.v_proj(x)
    if family.qk_norm == "whole":
        q, k = module.q_norm(q), module.k_norm(k)
    if family.clips_qkv and (limit := module.config.clip_qkv) is not None:
        q, k, v = q.clamp(-limit, limit), k.clamp(-limit, limit), v.clamp(-limit, limit)
    q, k, v = [x.unflatten(-1, (-1, module.head_dim)) for x in (q, k, v)]
    if family.qk_norm == "head":
        q, k = module.q_norm(q), module.k_norm(k)
    q, k, v = rotation.turn(q).transpose(1, 2), rotation.turn(k).transpose(1, 2), v.transpose(1, 2)

    # Newer releases renamed the argument, and pass the rest on to the cache.
    if (cache := kwargs.pop("cache", None)) is not None:
        k, v = cache.update(k, v, module.layer_idx, kwargs=kwargs)
    elif (cache := kwargs.pop("past_key_values", None)) is not None:
        k, v = cache.update(k, v, module.layer_idx)
    if family.caps_attention:
        kwargs["softcap"] = module.attn_logit_softcapping
    dropout = module.attention_dropout if module.training else 0.0
    out, weights = attend(module, q, k, v, attention_mask, dropout, module.scaling, **kwargs)
    return module.o_proj(out.flatten(2)), weights
