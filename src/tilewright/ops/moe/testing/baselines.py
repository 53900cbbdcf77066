"""What a torch user would run instead. Only `tilewright bench` calls these. None handles dropped routes."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return (rows[slots] * weights[..., None].to(rows.dtype)).sum(1)


def eager_combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Callable[[], Any]:
    return lambda: combine(rows, slots, weights)


def compiled_combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Callable[[], Any]:
    import torch

    function = torch.compile(combine, dynamic=False)
    return lambda: function(rows, slots, weights)


def _grouped_layer(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    import torch

    sorted_experts, routes = experts.flatten().sort()
    every_expert = torch.arange(len(down), dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(sorted_experts, every_expert, right=True, out_int32=True)
    slots = torch.empty_like(routes).scatter_(0, routes, torch.arange(len(routes), device=x.device))
    gate, up = torch._grouped_mm(x[routes // experts.shape[1]], gate_up.mT, ends).chunk(2, dim=-1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    return combine(rows, slots.view(experts.shape), weights)


def grouped_mm(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Callable[[], Any]:
    return lambda: _grouped_layer(x, gate_up, down, experts, weights)


def compiled_grouped_mm(
    x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor
) -> Callable[[], Any]:
    import torch

    function = torch.compile(_grouped_layer, dynamic=False)
    return lambda: function(x, gate_up, down, experts, weights)


def liger(x: Tensor, gate_up: Tensor, down: Tensor, experts: Tensor, weights: Tensor) -> Callable[[], Any]:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return lambda: LigerFusedMoEFunction.apply(x, gate_up, down, experts, weights)
