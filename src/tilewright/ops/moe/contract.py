"""What the mixture-of-experts ops accept, and the ways in which their indices can be wrong."""

from typing import NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.ops._common.operands import (
    autocast,
    require_axes,
    require_count,
    require_floats,
    require_indices,
    require_number,
    require_shape,
)
from tilewright.ops.activation.contract import require_activation
from tilewright.ops.norm.contract import Norm, check_fused
from tilewright.quant.weight import Quantized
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


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's activation, for `moe`: `g * sigmoid(alpha * g) * (clip(up, ±limit) + 1)`, `g = min(gate, limit)`."""

    limit: float = 7.0
    alpha: float = 1.702


class SharedExpert(NamedTuple):
    """An expert that takes every token, with weight `sigmoid(gate @ x)`, or with no `gate`, 1.

    `gate_up` and `down` are matrices, of any inner width and format. `gate` is `(1, hidden)`.
    """

    gate_up: Tensor
    down: Tensor
    gate: Tensor | None = None


Activation = str | ClampedSwiGLU | None


class Layer(NamedTuple):
    """The experts, as back ends take them."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    shared: SharedExpert | None
    activation: Activation
    gated: bool


class Routing(NamedTuple):
    """`moe_route`'s options, as back ends take them. With one group, any expert may be chosen."""

    top_k: int
    score: str = "softmax"
    renormalize: bool = True
    eps: float = 0.0
    groups: int = 1
    top_groups: int = 1


class Logits(NamedTuple):
    """All of `moe_route`'s arguments, for a layer that picks its own routes."""

    values: Tensor
    bias: Tensor | None
    scales: Tensor | None
    routing: Routing


def check_choice(op: str, top_k: int, num_experts: int, score: str) -> None:
    require_count(op, "top_k", top_k, least=1)
    if top_k > num_experts:
        raise ValueError(f"{op}: top_k is {top_k}, but there are only {num_experts} experts")
    if score not in SCORES:
        raise ValueError(f"{op}: unknown score {score!r}; choose from {', '.join(SCORES)}")


def check_groups(op: str, top_k: int, num_experts: int, groups: int, top_groups: int) -> None:
    require_count(op, "groups", groups, least=1)
    require_count(op, "top_groups", top_groups, least=1)
    size = num_experts // groups
    if top_groups > groups:
        raise ValueError(f"{op}: top_groups is {top_groups}, but there are only {groups} groups")
    if num_experts % groups or (size < 2 and groups > 1):
        raise ValueError(f"{op}: {num_experts} experts do not make {groups} equal groups of two or more")
    if top_k > top_groups * size:
        raise ValueError(f"{op}: top_k is {top_k}, but the top {top_groups} groups hold {top_groups * size} experts")


def check_route(logits: Tensor, bias: Tensor | None, scales: Tensor | None, routing: Routing) -> Routing:
    """Returns the options as plain types."""
    top_k, score, renormalize, eps, groups, top_groups = routing
    require_floats("moe_route", logits=logits, bias=bias, scales=scales)
    require_axes("moe_route", "..., experts", logits=logits)
    require_shape("moe_route", (logits.shape[-1],), bias=bias, scales=scales)
    check_choice("moe_route", top_k, logits.shape[-1], score)
    check_groups("moe_route", top_k, logits.shape[-1], groups, top_groups)
    require_number("moe_route", "eps", eps, least=0.0)
    if eps and not (score == "sigmoid" and renormalize):
        raise ValueError("moe_route: eps is added to a sum of sigmoids, so it needs score='sigmoid' and renormalize")
    grouping = (int(groups), int(top_groups)) if top_groups < groups else (1, 1)
    return Routing(int(top_k), score, bool(renormalize), float(eps), *grouping)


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
    _require_formats("grouped_linear", "weight", weight)


def check_combine(rows: Tensor, slots: Tensor, weights: Tensor) -> None:
    require_floats("moe_combine", rows=rows, weights=weights)
    require_indices("moe_combine", slots=slots)
    require_axes("moe_combine", "rows, width", rows=rows)
    require_axes("moe_combine", "..., top_k", slots=slots)
    require_shape("moe_combine", slots.shape, weights=weights)


def shared_weights(shared: SharedExpert | None) -> tuple[Tensor | None, ...]:
    """The three fields of an optional `SharedExpert` argument."""
    if shared is not None and not isinstance(shared, SharedExpert):
        raise TypeError(f"moe: shared must be a tw.SharedExpert, got {type(shared).__name__}")
    if shared is not None and (shared.gate_up is None or shared.down is None):
        raise TypeError("moe: a SharedExpert needs both gate_up and down")
    return (None, None, None) if shared is None else tuple(shared)


def check_layer(
    x: Tensor, layer: Layer, experts: Tensor, weights: Tensor, norm: Norm | None, residual: Tensor | None, scale: float
) -> tuple[Tensor, Layer]:
    """Returns x and the layer as autocast leaves them, with the options as plain types."""
    require_floats("moe", weights=weights)
    require_indices("moe", experts=experts)
    require_axes("moe", "..., top_k", experts=experts)
    checked = check_experts(x, layer, norm, residual, scale)
    require_shape("moe", (*x.shape[:-1], experts.shape[-1]), experts=experts, weights=weights)
    return checked


def check_experts(
    x: Tensor, layer: Layer, norm: Norm | None, residual: Tensor | None, scale: float
) -> tuple[Tensor, Layer]:
    """As `check_layer`, without the routes."""
    gate_up, down, gate_up_bias, down_bias, shared, activation, gated = layer
    require_floats("moe", x=x, gate_up=gate_up, down=down, residual=residual)
    require_floats("moe", gate_up_bias=gate_up_bias, down_bias=down_bias)
    require_axes("moe", "..., hidden", x=x)
    require_axes("moe", "experts, 2 * inner, hidden" if gated else "experts, inner, hidden", gate_up=gate_up)
    require_axes("moe", "experts, hidden, inner", down=down)
    _require_an_expert("moe", "gate_up", gate_up)
    num_experts, stacked, hidden = gate_up.shape[0], gate_up.shape[1], x.shape[-1]
    if gated and stacked % 2:
        raise ValueError(f"moe: gate_up stacks gate over up, so its second axis must be even, got {stacked}")
    require_shape("moe", (num_experts, stacked, hidden), gate_up=gate_up)
    require_shape("moe", (num_experts, hidden, stacked // 2 if gated else stacked), down=down)
    require_shape("moe", (num_experts, stacked), gate_up_bias=gate_up_bias)
    require_shape("moe", (num_experts, hidden), down_bias=down_bias)
    require_shape("moe", x.shape, residual=residual)
    _require_formats("moe", "gate_up", gate_up, gated)
    _require_formats("moe", "down", down)
    check_fused("moe", "norm", norm, hidden)
    require_number("moe", "scale", scale)
    activation, shared = _checked_activation(layer), _checked_shared(layer, hidden)
    x, gate_up, down = autocast(x, gate_up, down)
    return x, Layer(gate_up, down, gate_up_bias, down_bias, shared, activation, bool(gated))


def _checked_activation(layer: Layer) -> Activation:
    activation = layer.activation
    if not isinstance(activation, ClampedSwiGLU):
        require_activation("moe", activation)
        return activation
    if not layer.gated or layer.shared is not None:
        raise ValueError("moe: a ClampedSwiGLU needs gated experts, and no shared one")
    require_number("moe", "activation.limit", activation.limit, least=0.0, most=1e30)
    require_number("moe", "activation.alpha", activation.alpha, least=0.0, most=1e30)
    return ClampedSwiGLU(float(activation.limit), float(activation.alpha))


def _checked_shared(layer: Layer, hidden: int) -> SharedExpert | None:
    if layer.shared is None:
        return None
    gate_up, down, gate = shared_weights(layer.shared)
    require_floats("moe", **{"shared.gate_up": gate_up, "shared.down": down, "shared.gate": gate})
    require_axes("moe", "hidden, inner", **{"shared.down": down})
    inner = layer.shared.down.shape[1]
    require_shape("moe", (2 * inner if layer.gated else inner, hidden), **{"shared.gate_up": gate_up})
    require_shape("moe", (hidden, inner), **{"shared.down": down})
    require_shape("moe", (1, hidden), **{"shared.gate": gate})
    if isinstance(gate, Quantized):
        raise ValueError("moe: shared.gate must be dense")
    _require_formats("moe", "shared.gate_up", gate_up, layer.gated)
    _require_formats("moe", "shared.down", down)
    return SharedExpert(*[autocast(x)[0] for x in (gate_up, down, gate)])


def require_kernel_limit(op: str, backend: str, num_experts: int) -> None:
    if backend not in ("cpu", "reference") and num_experts > MAX_KERNEL_EXPERTS:
        raise UnsupportedError(
            f"{op}: the kernels take up to {MAX_KERNEL_EXPERTS} experts, got {num_experts}; "
            f"tw.reference.{op} has no limit"
        )


def _require_formats(op: str, name: str, weight: Tensor, gated: bool = False) -> None:
    rows = [part.height for part in weight.parts] if isinstance(weight, Quantized) else []
    if len(rows) > 1 and not (gated and len(rows) == 2 and rows[0] == rows[1]):
        allowed = "one format for its gates and one for its ups" if gated else "one format"
        raise ValueError(f"{op}: {name} must have {allowed}, got {weight.format}")


def _require_an_expert(op: str, name: str, stack: Tensor) -> None:
    if stack.shape[0] == 0:
        raise ValueError(f"{op}: {name} must hold at least one expert, got shape {tuple(stack.shape)}")
