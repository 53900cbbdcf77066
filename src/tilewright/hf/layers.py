"""The forward methods of a patched decoder, its layers, their norms and their MLPs.

Each reads its module anew, and does a child's work itself only if nothing else would run, so adapters and hooks hold.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tilewright.hf.families import Family
from tilewright.hf.masks import Unpadded, offsets_of, restarts_of
from tilewright.hf.projections import gate_and_project, project

# A file from 0.1.0's `torch.save(model)` names these here.
from tilewright.hf.rotary import attention_forward, rotary_forward  # noqa: F401
from tilewright.hf.stock import IMPLEMENTATION, OURS, activation_of, is_only_ours, pop_cache
from tilewright.ops.norm import rms_norm

_POSITION_INPUTS = ("attention_mask", "position_ids", "cache", "past_key_values")
# Newer releases checkpoint a layer inside its forward method, and older ones around it.
_FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


def decoder_forward(module: Any, _family: Family, *args: Any, **kwargs: Any) -> Any:
    """Keeps transformers from searching its own positions for packing, which waits for the device."""
    if len(args) < 2 and all(kwargs.get(name) is None for name in _POSITION_INPUTS):
        inputs = _first(*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        if inputs is not None and module.config._attn_implementation == IMPLEMENTATION:
            kwargs["attention_mask"] = Unpadded(inputs.shape[:2])
    if hasattr(module, "_maybe_slice_kv_shared_inputs") and isinstance(keep := kwargs.get("logits_to_keep", 0), int):
        # To keep every token, Gemma 4 would slice its `Rotation` into tables.
        kwargs["logits_to_keep"] = keep or slice(None)
    return type(module).forward(module, *args, **kwargs)


def hybrid_decoder_forward(
    module: Any, family: Family, names: tuple[str, ...], recurrent_layer: int, *args: Any, **kwargs: Any
) -> Any:
    """Recurrent layers get neither positions nor attention's mask, so any packing is passed on as offsets."""
    kwargs = dict(zip(names, args, strict=False), **kwargs)
    inputs, positions = _first(kwargs.get("input_ids"), kwargs.get("inputs_embeds")), kwargs.get("position_ids")
    if positions is not None and positions.ndim == 3:
        # The first of four axes is the text's. The others place an image's patches.
        positions = positions[0] if len(positions) == 4 else None
    offsets = None
    if kwargs.get("cu_seq_lens_q") is None and inputs is not None and inputs.shape[1] > 1:
        cache = _first(kwargs.get("cache"), kwargs.get("past_key_values"))
        if (sequences := kwargs.get("seq_idx")) is not None:
            offsets = offsets_of(sequences[:, 1:] != sequences[:, :-1])
        elif positions is not None and kwargs.get("attention_mask") is None:
            is_new = cache is None or not cache.has_previous_state(recurrent_layer, state_idx=0)
            offsets = offsets_of(restarts_of(positions, len(inputs))) if is_new else None
    return decoder_forward(module, family, **kwargs | ({} if offsets is None else {"cu_seq_lens_q": offsets}))


def _first(*values: Any) -> Any:
    return next((each for each in values if each is not None), None)


def norms_of(layer: Any) -> tuple[Any, Any]:
    """Those before its mixer and before its MLP."""
    if hasattr(layer, "operator_norm"):
        return layer.operator_norm, layer.ffn_norm
    return layer.input_layernorm, getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)


def recurrent_mixer_of(layer: Any) -> nn.Module | None:
    return _first(*(layer._modules.get(name) for name in ("linear_attn", "mamba", "conv")))


def layer_forward(module: Any, family: Family, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    mixer = recurrent_mixer_of(module)
    if len(args) > hasattr(module, "hidden_size_per_layer_input") or (mixer is not None and OURS not in mixer.__dict__):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    layer = _gemma_layer if family.has_post_norms else _layer
    if _FORWARD_CHECKPOINTS and module.gradient_checkpointing and module.training and torch.is_grad_enabled():
        # The second run would write to the cache again.
        pop_cache(kwargs)
        return module._gradient_checkpointing_func(partial(layer, module, family, **kwargs), hidden_states, *args)
    return layer(module, family, hidden_states, *args, **kwargs)


def _layer(module: Any, family: Family, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    mixer, (first, second) = recurrent_mixer_of(module), norms_of(module)
    x, residual = _add_and_norm(first, family, hidden_states, None)
    if mixer is None:
        x, _ = module.self_attn(hidden_states=x, **kwargs)
    else:
        x = mixer(hidden_states=x, cache=pop_cache(kwargs), **kwargs)
    x, residual = _add_and_norm(second, family, _damped(module, x, "resid_attn_dropout"), residual)
    names = "mlp", "feed_forward", "block_sparse_moe", "shared_mlp"
    outputs = [module._modules[name](x) for name in names if module._modules.get(name) is not None]
    # gpt-oss's block also returns its router's scores.
    x, *shared = [each[0] if isinstance(each, tuple) else each for each in outputs]
    return residual + _damped(module, sum(shared, x), "resid_mlp_dropout")


def _damped(layer: Any, x: torch.Tensor, dropout: str) -> torch.Tensor:
    """Granite scales a branch, and Phi-3 has dropout on it."""
    if dropout in layer._modules:
        return layer._modules[dropout](x)
    return x * layer.residual_multiplier if "residual_multiplier" in layer.__dict__ else x


def _gemma_layer(
    module: Any, family: Family, hidden_states: torch.Tensor, per_layer_input: Any = None, **kwargs: Any
) -> torch.Tensor:
    """Gemma 4 may add experts beside the MLP, and a last branch for `per_layer_input`."""
    x, residual = _add_and_norm(module.input_layernorm, family, hidden_states, None)
    x = module.post_attention_layernorm(module.self_attn(hidden_states=x, **kwargs)[0])
    x, residual = _add_and_norm(module.pre_feedforward_layernorm, family, x, residual)
    x = module.mlp(x)
    if getattr(module, "enable_moe_block", False):
        x, rows = module.post_feedforward_layernorm_1(x), residual.flatten(0, -2)
        _, weights, experts = module.router(rows)
        mixed = module.experts(module.pre_feedforward_layernorm_2(rows), experts, weights).reshape(residual.shape)
        x = _norm_and_add(module.post_feedforward_layernorm_2, family, mixed, x)
    residual = _norm_and_add(module.post_feedforward_layernorm, family, x, residual)
    if getattr(module, "hidden_size_per_layer_input", 0):
        x = module.per_layer_projection(module.act_fn(module.per_layer_input_gate(residual)) * per_layer_input)
        residual = _norm_and_add(module.post_per_layer_input_norm, family, x, residual)
    return (residual * module.layer_scalar).to(residual.dtype) if hasattr(module, "layer_scalar") else residual


def _add_and_norm(
    norm: Any, family: Family, x: torch.Tensor, residual: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of the sum, and the sum. With nothing to add, the backward pass still has two gradients to add."""
    # Under autocast a branch is narrower than the residual, and the next matmul would round the norm to that.
    fits = residual is None or residual.dtype == x.dtype or (residual.dtype == torch.float32 and _is_autocast(x))
    if fits and is_only_ours(norm) and (residual is not None or x.requires_grad) and not _widens(norm, family, x):
        return _norm(norm, family, x, residual=residual, return_sum=True)
    total = x if residual is None else residual + x
    return norm(total), total


def _norm_and_add(norm: Any, family: Family, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    if residual.dtype == x.dtype and is_only_ours(norm):
        return _norm(norm, family, x, post_residual=residual)
    return residual + norm(x)


def norm_forward(module: Any, family: Family, hidden_states: torch.Tensor) -> torch.Tensor:
    if _widens(module, family, hidden_states):
        hidden_states = hidden_states.to(torch.promote_types(module.weight.dtype, hidden_states.dtype))
    return _norm(module, family, hidden_states)


def _norm(module: Any, family: Family, x: torch.Tensor, **options: Any) -> Any:
    weight = module.weight if module.__dict__.get("with_scale", True) else None
    eps = module.eps if "eps" in module.__dict__ else module.variance_epsilon
    return rms_norm(x, weight, eps=eps, weight_offset=float(family.has_gemma_norm), **options)


def _widens(norm: Any, family: Family, x: torch.Tensor) -> bool:
    if family.has_gemma_norm or family.norm_keeps_dtype:
        return False
    return norm.weight.dtype != x.dtype and not _is_autocast(x)


def _is_autocast(x: torch.Tensor) -> bool:
    return torch.is_autocast_enabled(x.device.type)


def mlp_parts(module: Any) -> tuple[tuple[Any, ...], Any, Any] | None:
    """A gated MLP's first projections, activation and last projection."""
    children = module._modules
    if "gate_proj" in children:
        return (module.gate_proj, module.up_proj), module.act_fn, module.down_proj
    if "gate_up_proj" in children:
        return (module.gate_up_proj,), module.activation_fn, module.down_proj
    if "input_linear" in children:
        return (module.input_linear,), module.activation, module.output_linear
    return ((module.w1, module.w3), nn.functional.silu, module.w2) if "w1" in children else None


def gate_forward(module: Any, _family: Family, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
    (x,) = *args, *kwargs.values()
    parts = mlp_parts(module)
    assert parts is not None
    inputs, act_fn, output = parts
    if (activation := activation_of(act_fn)) is None:
        return type(module).forward(module, x)
    projected = project(x, *inputs)
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
    return gate_and_project(gate, up, activation, output)
