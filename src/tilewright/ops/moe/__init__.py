"""A mixture of experts: the whole layer, and each of its steps. No kernel back end reads a count on the host."""

import math

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import autocast, common_backend, require_shape
from tilewright.ops.moe import contract
from tilewright.ops.moe.contract import Activation, Layer, Logits, Routing, SharedExpert
from tilewright.ops.norm.contract import Norm, norm_weight
from tilewright.quant.weight import stored
from tilewright.spec import Tensor

__all__ = ["grouped_linear", "moe", "moe_combine", "moe_dispatch", "moe_route"]


@fast_path
def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    eps: float = 0.0,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts, best first, as `(weights, experts)`: float32 and int32, `(..., top_k)`.

    `score` is "softmax" or "sigmoid". `bias` is added to the scores for the choice only. Ties go to the lower index,
    and NaN ranks last. With `groups`, equal runs of experts, the choice is among the `top_groups` whose two best have
    the highest sum. With `renormalize`, a token's weights are divided by their sum, to which a sigmoid adds `eps`.
    Last, each is multiplied by its expert's entry in `scales`.
    """
    backend = common_backend("moe_route", logits, optional=(bias, scales))
    routing = contract.check_route(logits, bias, scales, Routing(top_k, score, renormalize, eps, groups, top_groups))
    contract.require_kernel_limit("moe_route", backend, logits.shape[-1])
    return kernels("moe", backend).route(logits, bias, scales, routing)


@fast_path
def moe_dispatch(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the routes by expert, stably, into `(slots, tokens, offsets)`, all int32.

    Route `(t, k)` goes to row `slots[t, k]`; row `r` belongs to token `tokens[r]`; expert `e` owns the rows
    `offsets[e]:offsets[e + 1]`. Expert -1 is a dropped route: its slot is -1, as is the unused tail of `tokens`.
    """
    backend = common_backend("moe_dispatch", experts)
    contract.check_dispatch(experts, num_experts)
    contract.require_kernel_limit("moe_dispatch", backend, num_experts)
    return kernels("moe", backend).dispatch(experts, int(num_experts))


@fast_path
def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`x[r] @ weight[e].T` for each row `r` in `offsets[e]:offsets[e + 1]`, in x's dtype. Other rows give 0."""
    backend = common_backend("grouped_linear", x, stored(weight), offsets)
    contract.check_grouped(x, weight, offsets)
    x, weight = autocast(x, weight)
    contract.require_kernel_limit("grouped_linear", backend, weight.shape[0])
    return kernels("moe", backend).multiply_groups(x, weight, offsets)


@fast_path
def moe_combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """`out[t] = Σ_k weights[t, k] * rows[slots[t, k]]`, summed in k order, in rows' dtype. Slot -1 is skipped."""
    backend = common_backend("moe_combine", rows, slots, weights)
    contract.check_combine(rows, slots, weights)
    return kernels("moe", backend).combine(rows, slots, weights)


@fast_path
def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: Activation = "silu",
    gated: bool = True,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    shared: SharedExpert | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`residual + scale * Σ_k weights[t, k] * down[e] @ (activation(gate[e] @ x[t]) * (up[e] @ x[t]))`.

    `e` is `experts[t, k]`, and -1 drops the route. `gate_up` is `(experts, 2 * inner, hidden)`, gate first, and `down`
    is `(experts, hidden, inner)`. Without `gated`, `gate_up` is half as tall, and all of it is activated. A bias has
    its stack's first two axes. `norm` applies to x first, and `shared` is one more term of the sum.
    The result has residual's dtype, or without one, x's.
    """
    others = gate_up_bias, down_bias, norm_weight("moe", "norm", norm), *map(stored, contract.shared_weights(shared))
    backend = common_backend("moe", x, stored(gate_up), stored(down), experts, weights, optional=(residual, *others))
    layer = Layer(gate_up, down, gate_up_bias, down_bias, shared, activation, gated)
    x, layer = contract.check_layer(x, layer, experts, weights, norm, residual, scale)
    contract.require_kernel_limit("moe", backend, down.shape[0])
    return kernels("moe", backend).mix(x, layer, experts, weights, norm, residual, float(scale))


@fast_path
def moe_of_few_routes(x: Tensor, layer: Layer, experts: Tensor, weights: Tensor, max_routes: int) -> Tensor:
    """`moe` of a `layer` from `check_layer`, where all but `max_routes` routes are dropped. Training keeps no more."""
    backend = common_backend("moe", x, layer.gate_up, layer.down, experts, weights)
    bound = (max_routes,) if backend == "triton" else ()
    return kernels("moe", backend).mix(x, layer, experts, weights, None, None, 1.0, *bound)


def moe_of_logits(
    x: Tensor,
    layer: Layer,
    logits: Logits,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`moe_route`, then `moe`. For a token or two, Triton and WebGPU pick the routes within the first GEMV."""
    values, bias, scales, routing = logits
    others = layer.gate_up_bias, layer.down_bias, *map(stored, contract.shared_weights(layer.shared))
    optional = bias, scales, residual, norm_weight("moe", "norm", norm), *others
    backend = common_backend("moe", x, values, stored(layer.gate_up), stored(layer.down), optional=optional)
    if backend in ("triton", "webgpu") and math.prod(x.shape[:-1]) in (1, 2):
        logits = logits._replace(routing=contract.check_route(*logits))
        x, layer = contract.check_experts(x, layer, norm, residual, scale)
        require_shape("moe", (*x.shape[:-1], layer.down.shape[0]), logits=values)
        contract.require_kernel_limit("moe", backend, layer.down.shape[0])
        return kernels("moe", backend).mix_logits(x, layer, logits, norm, residual, float(scale))
    weights, experts = moe_route(values, bias=bias, scales=scales, **routing._asdict())
    return moe(x, experts=experts, weights=weights, **layer._asdict(), norm=norm, residual=residual, scale=scale)
