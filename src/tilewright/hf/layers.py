"""The forward methods of a patched model's layers. Each reads its module anew, so adapters and hooks hold."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations.moe import _default_apply_gate

from tilewright.hf.attention import Attended, attend
from tilewright.hf.families import Family
from tilewright.hf.masks import Unpadded
from tilewright.hf.stock import activation_of, has_hooks, is_altered, warn_of_stock
from tilewright.ops._common.operands import autocast
from tilewright.ops.activation import gated
from tilewright.ops.moe import moe
from tilewright.ops.moe.contract import MAX_KERNEL_EXPERTS
from tilewright.ops.norm import rms_norm
from tilewright.ops.rope import rope

# What a config calls our attention and our experts.
IMPLEMENTATION = "tilewright"
_POSITION_INPUTS = ("attention_mask", "position_ids", "cache", "past_key_values")


def decoder_forward(module: Any, _family: Family, *args: Any, **kwargs: Any) -> Any:
    """Keeps transformers from searching its own positions for packing, which waits for the device."""
    if len(args) < 2 and all(kwargs.get(name) is None for name in _POSITION_INPUTS):
        inputs = next((x for x in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None), None)
        if inputs is not None and module.config._attn_implementation == IMPLEMENTATION:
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
    """RoPE's inputs. Unpacks to the stock cos and sin. In a tuple, FSDP would cast the frequencies with its inputs."""

    def __init__(self, tables: Any, positions: torch.Tensor, inv_freq: torch.Tensor, scale: float) -> None:
        self.tables, self.positions, self.inv_freq, self.scale = tables, positions, inv_freq, scale

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.tables)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tables[index]

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        positions = self.positions.to(x.device).expand(x.shape[:2])
        return rope(x, positions, self.inv_freq.to(x.device), scale=self.scale)


def rotary_forward(
    module: Any, _family: Family, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> Any:
    # This also updates the frequencies of dynamic and LongRoPE scaling.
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
    """transformers applies RoPE through a global function, so using our kernel takes the whole method."""
    rotation = position_embeddings
    # Gemma puts the heads before the length ahead of its norms, and their hooks would see that.
    shows_layout = family.has_gemma_norm and family.qk_norm and any(map(has_hooks, (module.q_norm, module.k_norm)))
    if (
        args
        or shows_layout
        or not isinstance(rotation, Rotation)
        or module.config._attn_implementation != IMPLEMENTATION
    ):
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
    q, k, v = rotation.apply(q).transpose(1, 2), rotation.apply(k).transpose(1, 2), v.transpose(1, 2)

    # Newer releases renamed the argument, and pass the rest on to the KV cache.
    if (cache := kwargs.pop("cache", None)) is not None:
        k, v = cache.update(k, v, module.layer_idx, kwargs=kwargs)
    elif (cache := kwargs.pop("past_key_values", None)) is not None:
        k, v = cache.update(k, v, module.layer_idx)
    if family.caps_attention:
        kwargs["softcap"] = module.attn_logit_softcapping
    dropout = module.attention_dropout if module.training else 0.0
    out, weights = attend(module, q, k, v, attention_mask, dropout, module.scaling, **kwargs)
    return module.o_proj(out.flatten(2)), weights


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if reason := experts_obstacle(module):
        warn_of_stock("the experts", reason)
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    gate_up, down = module.gate_up_proj, module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    # transformers marks a dropped route with the number of experts.
    experts = top_k_index.masked_fill(top_k_index == module.num_experts, -1)
    mixed = moe(hidden_states, gate_up, down, experts, top_k_weights, activation=activation_of(module))
    return mixed.to(hidden_states.dtype)


def experts_obstacle(module: Any) -> str | None:
    if module.has_bias or getattr(module, "has_post_expert_norm", False):
        return "the kernels' experts have no bias and no norm"
    if not (module.has_gate and module.is_concatenated and type(module)._apply_gate is _default_apply_gate):
        return "the kernels' experts compute activation(gate) * up, with gate stacked over up"
    if activation_of(module) is None:
        return f"the kernels have no {type(module.act_fn).__name__}"
    if is_altered(module.act_fn):
        return "their activation has hooks or a replaced forward method, which expect to be called"
    if module.num_experts > MAX_KERNEL_EXPERTS:
        return f"the kernels take up to {MAX_KERNEL_EXPERTS} experts"
    return None
