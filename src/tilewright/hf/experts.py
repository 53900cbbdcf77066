"""The experts interface's function, and the forward methods of the routers that score with a sigmoid."""

from typing import Any

import torch
from torch.nn import functional
from transformers.integrations.moe import _default_apply_gate

from tilewright.hf.families import Family
from tilewright.hf.stock import activation_of, warn_of_stock
from tilewright.ops.moe import grouped_linear, moe, moe_combine, moe_dispatch, moe_route
from tilewright.ops.moe.contract import MAX_KERNEL_EXPERTS, ClampedSwiGLU

Routed = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate"


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if reason := experts_obstacle(module):
        warn_of_stock("the experts", reason)
        return type(module).forward.__wrapped__(module, hidden_states, top_k_index, top_k_weights)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    if module.is_transposed:
        up, down = up.mT, down.mT
    up_bias, down_bias = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    # transformers marks a dropped route with the number of experts.
    experts = top_k_index.masked_fill(top_k_index == module.num_experts, -1)
    activation = fused_activation(module)
    # gpt-oss's rows of gate and up alternate. Sorting them is a copy, which only many routes pay for.
    if isinstance(activation, ClampedSwiGLU):
        if 4 * experts.numel() < up.shape[0] * up.shape[2]:
            activation = None
        else:
            up, up_bias = _gate_first(up.mT).mT, None if up_bias is None else _gate_first(up_bias)
    if activation is None:
        mixed = _step_by_step(module, hidden_states, (up, down, up_bias, down_bias), experts, top_k_weights)
    else:
        options = {"activation": activation, "gated": module.has_gate, "gate_up_bias": up_bias, "down_bias": down_bias}
        mixed = moe(hidden_states, up, down, experts, top_k_weights, **options)
    return mixed.to(hidden_states.dtype)


def experts_obstacle(module: Any) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "the kernels' experts have no norm"
    if module.num_experts > MAX_KERNEL_EXPERTS:
        return f"the kernels take up to {MAX_KERNEL_EXPERTS} experts"
    return None


def fused_activation(module: Any) -> str | ClampedSwiGLU | None:
    """What `tw.moe` should apply between the matmuls, if it can."""
    if module.has_gate:
        apply_gate = getattr(module._apply_gate, "__func__", None)
        if apply_gate is not None and (apply_gate.__module__, apply_gate.__qualname__) == _GPT_OSS_GATE:
            return ClampedSwiGLU(module.limit, module.alpha)
        if apply_gate is not _default_apply_gate or not module.is_concatenated:
            return None
    return activation_of(module.act_fn)


def _gate_first(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2)


def _step_by_step(
    module: Any, x: torch.Tensor, parameters: tuple[Any, ...], experts: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """With the module's own gate between the matmuls."""
    up, down, up_bias, down_bias = parameters
    slots, tokens, offsets = moe_dispatch(experts, len(up))
    rows = grouped_linear(x[tokens], up, offsets)
    if up_bias is not None:
        places = torch.arange(len(tokens), dtype=offsets.dtype, device=x.device)
        rows = rows + up_bias[torch.searchsorted(offsets[1:-1], places, right=True)].to(rows.dtype)
    rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
    mixed = moe_combine(grouped_linear(rows, down, offsets), slots, weights)
    return mixed if down_bias is None else mixed + moe_combine(down_bias, experts, weights)


def grouped_router_forward(module: Any, _family: Family, hidden_states: torch.Tensor) -> Routed:
    """DeepSeek's."""
    logits = functional.linear(hidden_states.flatten(0, -2).float(), module.weight.float())
    groups = {"groups": module.num_group, "top_groups": module.topk_group}
    return _route(module, logits, bias=module.e_score_correction_bias, eps=1e-20, **groups)


def router_forward(module: Any, _family: Family, hidden_states: torch.Tensor, expert_bias: Any = None) -> Routed:
    """LFM2's."""
    logits = functional.linear(hidden_states, module.weight)
    return _route(module, logits, bias=expert_bias if module.use_expert_bias else None, eps=1e-6)


def _route(module: Any, logits: torch.Tensor, **options: Any) -> Routed:
    weights, experts = moe_route(logits, module.top_k, score="sigmoid", renormalize=module.norm_topk_prob, **options)
    return logits, (weights * module.routed_scaling_factor).to(logits.dtype), experts.long()
