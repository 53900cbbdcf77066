"""A mixture of experts: the whole layer, and each of its steps. No kernel back end reads a count on the host."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import autocast, common_backend
from tilewright.ops.moe import contract
from tilewright.quant.weight import stored
from tilewright.spec import Tensor

__all__ = ["grouped_linear", "moe", "moe_combine", "moe_dispatch", "moe_route"]


@fast_path
def moe_route(
    logits: Tensor, top_k: int, *, score: str = "softmax", renormalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts, best first, as `(weights, experts)`: float32 and int32, `(..., top_k)`.

    `score` is "softmax" or "sigmoid". `bias` is added to the scores for the choice only. Ties go to the lower index,
    and NaN ranks last. With `renormalize`, a token's weights sum to 1.
    """
    backend = common_backend("moe_route", logits, optional=(bias,))
    contract.check_route(logits, top_k, score, bias)
    contract.require_kernel_limit("moe_route", backend, logits.shape[-1])
    return kernels("moe", backend).route(logits, bias, int(top_k), score, bool(renormalize))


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
    activation: str | None = "silu",
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`residual + scale * Σ_k weights[t, k] * down[e] @ (activation(gate[e] @ x[t]) * (up[e] @ x[t]))`.

    `e` is `experts[t, k]`, and -1 drops the route. `gate_up` is `(experts, 2 * inner, hidden)`, gate first, and `down`
    is `(experts, hidden, inner)`. The result has residual's dtype, or without one, x's.
    """
    backend = common_backend("moe", x, stored(gate_up), stored(down), experts, weights, optional=(residual,))
    contract.check_layer(x, gate_up, down, experts, weights, activation, residual, scale)
    x, gate_up, down = autocast(x, gate_up, down)
    contract.require_kernel_limit("moe", backend, down.shape[0])
    return kernels("moe", backend).mix(x, gate_up, down, experts, weights, residual, activation, float(scale))
