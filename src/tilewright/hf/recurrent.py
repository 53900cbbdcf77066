"""The forward methods of recurrent layers: Gated DeltaNet, Mamba-2 and LFM2's short convolution."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers.integrations.accelerate import force_accelerate_hooks

from tilewright.errors import UnsupportedError
from tilewright.hf.families import Family
from tilewright.hf.masks import PACKED_WITH_PADDING, covering
from tilewright.hf.projections import project
from tilewright.hf.stock import pop_cache
from tilewright.ops.activation import gated
from tilewright.ops.convolution import causal_conv
from tilewright.ops.norm import rms_norm
from tilewright.ops.scan import gated_delta_rule, mamba_scan


class _Call:
    """One call of a layer, on (batch, length, ...) tensors: its padding, its packing and its states in the cache."""

    def __init__(self, module: Any, x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = dict(zip(("cache", "attention_mask"), args, strict=False), **kwargs)
        self.cache, self.index, self.padding = pop_cache(kwargs), module.layer_idx, kwargs.get("attention_mask")
        self.continues = self.cache is not None and self.cache.has_previous_state(self.index, state_idx=0)
        self.shape, self.offsets = x.shape[:2], kwargs.get("cu_seq_lens_q")
        if self.offsets is not None:
            if self.continues:
                raise UnsupportedError(PACKED_WITH_PADDING)
            self.offsets = covering(self.offsets.to(x.device), x.shape[0] * x.shape[1])

    def masked(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.padding is None else (x * self.padding[:, :, None]).to(x.dtype)

    def convolve(self, conv: Any, x: torch.Tensor, activation: str | None) -> torch.Tensor:
        weight = conv.weight.squeeze(1)
        if self.cache is not None:
            with_past = self.cache.update_conv_state(x.mT, self.index, conv_kernel_size=weight.shape[1])
            if self.continues:
                return causal_conv(with_past.mT, weight, conv.bias, activation=activation)[:, -x.shape[1] :]
        if self.offsets is None:
            return causal_conv(x, weight, conv.bias, activation=activation)
        y = causal_conv(x.flatten(0, 1), weight, conv.bias, activation=activation, offsets=self.offsets)
        return y.unflatten(0, self.shape)

    def scan(self, op: Callable[..., Any], *operands: torch.Tensor, is_transposed: bool = False) -> torch.Tensor:
        """Mamba-2's cache has a state's axes the other way round."""
        if self.offsets is not None:
            op, operands = partial(op, offsets=self.offsets), tuple(x.flatten(0, 1) for x in operands)
        out = op(*operands) if self.cache is None else self._scan_with_cache(op, operands, is_transposed)
        return out if self.offsets is None else out.unflatten(0, self.shape)

    def _scan_with_cache(
        self, op: Callable[..., Any], operands: tuple[torch.Tensor, ...], is_transposed: bool
    ) -> torch.Tensor:
        (batch, length), outputs, states, state = self.shape, [], [], None
        if self.continues:
            # A copy, because the cache is overwritten before any backward pass.
            state = self.cache.layers[self.index].recurrent_states[0].to(torch.float32, copy=True)
            state = state.mT if is_transposed else state
        # To undo a rejected draft, the cache may ask for the state before each of its last tokens too.
        count = getattr(self.cache, "get_recurrent_states_to_keep", None)
        single = min(count(self.index), length - 1) if count and self.offsets is None else 0
        pieces = [x.split([length - single, *[1] * single], dim=1) if single else [x] for x in operands]
        for piece in zip(*pieces, strict=True):
            out, state = op(*piece, initial_state=state, return_state=True)
            outputs.append(out)
            states.append(state.mT if is_transposed else state)
        if self.offsets is not None:
            # Each row leaves the state of its last sequence.
            ends = length * torch.arange(1, batch + 1, device=self.offsets.device, dtype=self.offsets.dtype)
            states = [states[0][torch.searchsorted(self.offsets, ends) - 1]]
        self.cache.update_recurrent_state(states if single else states[0], self.index)
        return torch.cat(outputs, dim=1) if single else outputs[0]


@force_accelerate_hooks("conv1d")
def delta_forward(module: Any, _family: Family, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    call = _Call(module, hidden_states, args, kwargs)
    x = call.masked(hidden_states)
    if "in_proj_qkvz" in module._modules:
        *qkv, z, b, a = module.fix_query_key_value_ordering(*project(x, module.in_proj_qkvz, module.in_proj_ba))
        mixed = torch.cat([each.flatten(2) for each in qkv], dim=-1)
    else:
        mixed, z, b, a = project(x, module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
    q, k, v = call.convolve(module.conv1d, mixed, "silu").split([module.key_dim, module.key_dim, module.value_dim], -1)
    q, k = q.unflatten(-1, (-1, module.head_k_dim)), k.unflatten(-1, (-1, module.head_k_dim))
    log_decay = -module.A_log.float().exp() * functional.softplus(a.float() + module.dt_bias)
    rule, dim = partial(gated_delta_rule, normalize_qk=True), module.head_v_dim
    out = call.scan(rule, q, k, v.unflatten(-1, (-1, dim)), log_decay, b.sigmoid())
    return module.out_proj(module.norm(out.reshape(-1, dim), z.reshape(-1, dim)).reshape(v.shape))


@force_accelerate_hooks("conv1d")
def mamba_forward(module: Any, _family: Family, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    call, inner, groups = _Call(module, hidden_states, args, kwargs), module.intermediate_size, module.n_groups
    z, mixed, step = module.in_proj(call.masked(hidden_states)).split([inner, module.conv_dim, module.num_heads], -1)
    mixed = call.masked(call.convolve(module.conv1d, mixed, "silu"))
    x, b, c = mixed.split([inner, *[groups * module.ssm_state_size] * 2], dim=-1)
    x, b, c = x.unflatten(-1, (module.num_heads, -1)), b.unflatten(-1, (groups, -1)), c.unflatten(-1, (groups, -1))
    step = functional.softplus(step.float() + module.dt_bias)
    # transformers' decode step has no limits.
    if not (call.continues and x.shape[1] == 1):
        step = step.clamp(*module.time_step_limit)
    values, log_decay = (x * step[..., None]).to(x.dtype), -module.A_log.float().exp() * step
    out = torch.addcmul(call.scan(mamba_scan, c, b, values, log_decay, is_transposed=True), x, module.D[:, None])
    return module.out_proj(module.norm(out.flatten(2), z).to(hidden_states.dtype))


@force_accelerate_hooks("conv")
def conv_forward(module: Any, _family: Family, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    call = _Call(module, hidden_states, args, kwargs)
    b, c, x = module.in_proj(call.masked(hidden_states)).chunk(3, dim=-1)
    return module.out_proj(c * call.convolve(module.conv, b * x, None))


def gated_norm_forward(
    module: Any, family: Family, hidden_states: torch.Tensor, gate: torch.Tensor | None = None
) -> torch.Tensor:
    """DeltaNet's gate follows the norm. Mamba-2's comes first, and its norm is over groups of channels."""
    x, eps = hidden_states, module.variance_epsilon
    if family.gates_attention:
        return gated(gate, rms_norm(x, module.weight, eps=eps)).to(x.dtype)
    x = x if gate is None else gated(gate, x)
    group = getattr(module, "group_size", x.shape[-1])
    if group == x.shape[-1]:
        return rms_norm(x, module.weight, eps=eps)
    return module.weight * rms_norm(x.unflatten(-1, (-1, group)), eps=eps).flatten(-2)
