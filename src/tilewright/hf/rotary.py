"""RoPE's forward method, and attention's: transformers rotates in a global function, so a kernel needs all of that."""

from collections.abc import Iterator
from typing import Any

import torch

from tilewright.hf.attention import Attended, attend
from tilewright.hf.families import Family
from tilewright.hf.projections import project
from tilewright.hf.stock import IMPLEMENTATION, has_hooks
from tilewright.ops.activation import gated
from tilewright.ops.rope import rope

Heads = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Rotation:
    """RoPE's inputs. Unpacks to the stock cos and sin. In a tuple, FSDP would cast the frequencies with its inputs."""

    def __init__(self, tables: Any, positions: torch.Tensor, inv_freq: torch.Tensor, scale: float) -> None:
        self.tables, self.positions, self.inv_freq, self.scale = tables, positions, inv_freq, scale

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.tables)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tables[index]

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """From (batch, length, heads, dim) to transformers' (batch, heads, length, dim)."""
        positions = self.positions.to(x.device).expand(x.shape[:2])
        return rope(x, positions, self.inv_freq.to(x.device), scale=self.scale).transpose(1, 2)


def rotary_forward(
    module: Any, _family: Family, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> Any:
    # This also updates the frequencies of dynamic and LongRoPE scaling.
    tables = type(module).forward(module, x, position_ids, *([layer_type] if layer_type else []))
    prefix = f"{layer_type}_" if layer_type else ""
    inv_freq, scale = getattr(module, f"{prefix}inv_freq"), getattr(module, f"{prefix}attention_scaling")
    # Qwen's three axes, for images, are views of one for text.
    if position_ids.ndim == 3 and position_ids.stride(0) == 0:
        position_ids = position_ids[0]
    if position_ids.ndim == 3 or position_ids.dtype not in (torch.int32, torch.int64) or inv_freq.requires_grad:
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
    rotation = position_embeddings
    # Gemma 3 puts the heads before the length ahead of its norms, and their hooks would see that.
    shows_layout = family.prefix == "Gemma3" and any(map(has_hooks, (module.q_norm, module.k_norm)))
    if (
        args
        or shows_layout
        or not isinstance(rotation, Rotation)
        or module.config._attn_implementation != IMPLEMENTATION
    ):
        tables = rotation.tables if isinstance(rotation, Rotation) else rotation
        return type(module).forward(module, hidden_states, tables, attention_mask, *args, **kwargs)

    gate = None
    if family.has_latent:
        q, k, v = _latent_heads(module, hidden_states, rotation, kwargs)
    elif "shared_kv_states" in kwargs:
        q, k, v = _shared_heads(module, hidden_states, rotation, kwargs)
    else:
        (q, k, v), gate = _heads(module, family, hidden_states)
        q, (k, v) = rotation.apply(q), _cached(module, rotation.apply(k), v.transpose(1, 2), kwargs)
    if family.prefix == "Ministral3":
        settings = module.config.rope_parameters
        spans = (kwargs["position_ids"] / settings["original_max_position_embeddings"]).floor()[:, None, :, None]
        q = q * (1 + settings["llama_4_scaling_beta"] * (1 + spans).log()).to(q.dtype)
    if family.caps_attention:
        kwargs["softcap"] = module.attn_logit_softcapping
    if "sinks" in module._parameters or "sinks" in module.__dict__:
        kwargs["s_aux"] = module.sinks
    dropout = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
    out, weights = attend(module, q, k, v, attention_mask, dropout, module.scaling, **kwargs)
    if gate is not None:
        out = gated(gate, out, activation="sigmoid")
    return (module.o_proj if "o_proj" in module._modules else module.out_proj)(out.flatten(2)), weights


def _heads(module: Any, family: Family, x: torch.Tensor) -> tuple[Heads, torch.Tensor | None]:
    """q, k and v before RoPE, and any gate of the output, as (batch, length, heads, dim)."""
    dim, gate = module.head_dim, None
    if "qkv_proj" in module._modules:
        widths = [dim * module.config.num_attention_heads, *[dim * module.num_key_value_heads] * 2]
        q, k, v = module.qkv_proj(x).split(widths, dim=-1)
    else:
        q, k, v = project(x, module.q_proj, module.k_proj, module.v_proj)
    if family.qk_norm == "whole":
        q, k = module.q_norm(q), module.k_norm(k)
    if family.clips_qkv and (limit := module.config.clip_qkv) is not None:
        q, k, v = q.clamp(-limit, limit), k.clamp(-limit, limit), v.clamp(-limit, limit)
    q, k, v = q.unflatten(-1, (-1, dim * (1 + family.gates_attention))), *(x.unflatten(-1, (-1, dim)) for x in (k, v))
    if family.gates_attention:
        q, gate = q.chunk(2, dim=-1)
    if "q_layernorm" in module._modules:
        q, k = module.q_layernorm(q), module.k_layernorm(k)
    elif family.qk_norm == "head":
        q, k = module.q_norm(q), module.k_norm(k)
    return (q, k, v), gate


def _shared_heads(module: Any, x: torch.Tensor, rotation: Rotation, kwargs: dict[str, Any]) -> Heads:
    """Gemma 4's. A layer may take an earlier one's keys and values, or make both with one projection."""
    shared = kwargs.pop("shared_kv_states")
    linears = [] if module.is_kv_shared_layer else [each for each in (module.k_proj, module.v_proj) if each is not None]
    q, *kv = [each.unflatten(-1, (-1, module.head_dim)) for each in project(x, module.q_proj, *linears)]
    q = rotation.apply(module.q_norm(q))
    if kv:
        k, v = _cached(module, rotation.apply(module.k_norm(kv[0])), module.v_norm(kv[-1]).transpose(1, 2), kwargs)
    else:
        k, v = [each.to(q.device) for each in shared[module.layer_type]]
    if module.store_full_length_kv:
        shared[module.layer_type] = k, v
    return q, k, v


def _latent_heads(module: Any, x: torch.Tensor, rotation: Rotation, kwargs: dict[str, Any]) -> Heads:
    """DeepSeek's. The KV cache holds the latent, and the rotated channels that all heads share."""
    if module.q_lora_rank is None:
        q, compressed = project(x, module.q_proj, module.kv_a_proj_with_mqa)
    else:
        q, compressed = project(x, module.q_a_proj, module.kv_a_proj_with_mqa)
        q = module.q_b_proj(module.q_a_layernorm(q))
    q, q_rotary = q.unflatten(-1, (-1, module.qk_head_dim)).split(
        [module.qk_nope_head_dim, module.qk_rope_head_dim], -1
    )
    latent, k_rotary = compressed.split([module.kv_lora_rank, module.qk_rope_head_dim], dim=-1)
    rotary = q_rotary, k_rotary[:, :, None]
    if module.config.rope_interleave:
        # The stock KV cache has each pair's first channels before all the second ones.
        rotary = tuple(each.unflatten(-1, (-1, 2)).mT.flatten(-2) for each in rotary)
    q_rotary, k_rotary = map(rotation.apply, rotary)
    k, v = module.expand_kv(*_cached(module, module.kv_a_layernorm(latent)[:, None], k_rotary, kwargs))
    return torch.cat([q, q_rotary.transpose(1, 2)], dim=-1).transpose(1, 2), k, v


def _cached(module: Any, k: torch.Tensor, v: torch.Tensor, kwargs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    # Newer releases renamed the argument, and pass the rest on to the KV cache.
    if (cache := kwargs.pop("cache", None)) is not None:
        return cache.update(k, v, module.layer_idx, kwargs=kwargs)
    if (cache := kwargs.pop("past_key_values", None)) is not None:
        return cache.update(k, v, module.layer_idx)
    return k, v
