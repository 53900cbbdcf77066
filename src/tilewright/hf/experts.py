"""The experts interface's function."""

from typing import Any

import torch
from transformers.integrations.moe import _default_apply_gate

from tilewright.hf.stock import activation_of, is_altered, warn_of_stock
from tilewright.ops.moe import moe
from tilewright.ops.moe.contract import MAX_KERNEL_EXPERTS


def mix_experts(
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
