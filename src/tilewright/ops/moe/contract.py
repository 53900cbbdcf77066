"""What the mixture-of-experts ops accept, and the ways in which their indices can be wrong."""

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import (
    require_axes,
    require_count,
    require_floats,
    require_indices,
    require_number,
    require_shape,
)
from tilewright.ops.activation.contract import require_activation
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor

SCORES = ("softmax", "sigmoid")
# Kernels hold a value for every expert in one workgroup.
MAX_KERNEL_EXPERTS = 2048
# Out of range itself, so that the combine makes its token NaN.
SLOT_OF_BAD_EXPERT = -2

BAD_EXPERT = Fault("an expert is out of range: each must be -1, or from 0 to the number of experts less one")
BAD_SLOT = Fault(
    "moe_combine: a slot is out of range: each must be -1, or from 0 to the number of rows less one. "
    "moe_dispatch gives slot -2 to an expert that is out of range"
)
BAD_OFFSETS = Fault("grouped_linear: offsets must lie between 0 and the number of rows, and never decrease")


def check_choice(op: str, top_k: int, num_experts: int, score: str) -> None:
    require_count(op, "top_k", top_k, least=1)
    if top_k > num_experts:
        raise ValueError(f"{op}: top_k is {top_k}, but there are only {num_experts} experts")
    if score not in SCORES:
        raise ValueError(f"{op}: unknown score {score!r}; choose from {', '.join(SCORES)}")


def check_route(logits: Tensor, top_k: int, score: str, bias: Tensor | None) -> None:
    require_floats("moe_route", logits=logits, bias=bias)
    require_axes("moe_route", "..., experts", logits=logits)
    require_shape("moe_route", (logits.shape[-1],), bias=bias)
    check_choice("moe_route", top_k, logits.shape[-1], score)


def check_dispatch(experts: Tensor, num_experts: int) -> None:
    require_indices("moe_dispatch", experts=experts)
    require_axes("moe_dispatch", "..., top_k", experts=experts)
    require_count("moe_dispatch", "num_experts", num_experts, least=1)


def check_grouped(x: Tensor, weight: Tensor, offsets: Tensor) -> None:
    require_floats("grouped_linear", x=x, weight=weight)
    require_indices("grouped_linear", offsets=offsets)
    require_axes("grouped_linear", "rows, in", x=x)
    require_axes("grouped_linear", "experts, out, in", weight=weight)
    _require_an_expert("grouped_linear", "weight", weight)
    require_shape("grouped_linear", (weight.shape[0], weight.shape[1], x.shape[1]), weight=weight)
    require_shape("grouped_linear", (weight.shape[0] + 1,), offsets=offsets)


def check_combine(rows: Tensor, slots: Tensor, weights: Tensor) -> None:
    require_floats("moe_combine", rows=rows, weights=weights)
    require_indices("moe_combine", slots=slots)
    require_axes("moe_combine", "rows, width", rows=rows)
    require_axes("moe_combine", "..., top_k", slots=slots)
    require_shape("moe_combine", slots.shape, weights=weights)


def check_layer(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    weights: Tensor,
    activation: str | None,
    residual: Tensor | None,
    scale: float,
) -> None:
    require_floats("moe", x=x, gate_up=gate_up, down=down, weights=weights, residual=residual)
    require_indices("moe", experts=experts)
    require_axes("moe", "..., hidden", x=x)
    require_axes("moe", "experts, 2 * inner, hidden", gate_up=gate_up)
    require_axes("moe", "experts, hidden, inner", down=down)
    require_axes("moe", "..., top_k", experts=experts)
    _require_an_expert("moe", "gate_up", gate_up)
    num_experts, stacked, hidden = gate_up.shape[0], gate_up.shape[1], x.shape[-1]
    if stacked % 2:
        raise ValueError(f"moe: gate_up stacks gate over up, so its second axis must be even, got {stacked}")
    require_shape("moe", (num_experts, stacked, hidden), gate_up=gate_up)
    require_shape("moe", (num_experts, hidden, stacked // 2), down=down)
    require_shape("moe", (*x.shape[:-1], experts.shape[-1]), experts=experts, weights=weights)
    require_shape("moe", x.shape, residual=residual)
    require_activation("moe", activation)
    require_number("moe", "scale", scale)


def require_kernel_limit(op: str, backend: str, num_experts: int) -> None:
    if backend != "reference" and num_experts > MAX_KERNEL_EXPERTS:
        raise UnsupportedError(
            f"{op}: the kernels take up to {MAX_KERNEL_EXPERTS} experts, got {num_experts}; "
            f"tw.reference.{op} has no limit"
        )


def _require_an_expert(op: str, name: str, stack: Tensor) -> None:
    if stack.shape[0] == 0:
        raise ValueError(f"{op}: {name} must hold at least one expert, got shape {tuple(stack.shape)}")
