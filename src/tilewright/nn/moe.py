"""The mixture-of-experts module."""

from typing import NamedTuple

import torch

from tilewright.ops._common.array_api import working_dtype
from tilewright.ops._common.operands import require_count, require_shape
from tilewright.ops.activation.contract import require_activation
from tilewright.ops.linear import linear
from tilewright.ops.moe import moe, moe_dispatch, moe_route
from tilewright.ops.moe.contract import check_choice


class Balance(NamedTuple):
    """How evenly one call used the experts."""

    # num_experts * Σ_e (e's share of the routes) * (e's mean probability). Even use gives 1.
    loss: torch.Tensor
    # The number of routes to each expert, as int32.
    load: torch.Tensor


class MoE(torch.nn.Module):
    """A router that sends each token to `top_k` gated feed-forward experts. No token is dropped for lack of room.

    `shared_inner` is the width of one more expert, which every token passes through. `score` and `renormalize` are
    those of `tw.moe_route`, but `renormalize` defaults to `top_k > 1`. A call leaves nothing behind on the module:
    the load-balancing loss is returned, on request.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        num_experts: int,
        top_k: int,
        *,
        shared_inner: int = 0,
        activation: str | None = "silu",
        score: str = "softmax",
        renormalize: bool | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("inner", inner), ("num_experts", num_experts)):
            require_count("MoE", name, size, least=1)
        require_count("MoE", "shared_inner", shared_inner, least=0)
        check_choice("MoE", top_k, num_experts, score)
        require_activation("MoE", activation)
        self.hidden, self.inner, self.shared_inner = hidden, inner, shared_inner
        self.num_experts, self.top_k = num_experts, top_k
        self.activation, self.score = activation, score
        # A lone weight, renormalised, is always 1, which would give the router no gradient.
        self.renormalize = top_k > 1 if renormalize is None else renormalize

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.router = parameter(num_experts, hidden)
        self.gate_up = parameter(num_experts, 2 * inner, hidden)
        self.down = parameter(num_experts, hidden, inner)
        self.shared_gate_up = parameter(2 * shared_inner, hidden) if shared_inner else None
        self.shared_down = parameter(hidden, shared_inner) if shared_inner else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each matrix starts as that of a `torch.nn.Linear` does."""
        for weight in self.parameters(recurse=False):
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor | None = None, *, return_balance: bool = False
    ) -> torch.Tensor | tuple[torch.Tensor, Balance]:
        """`x` is `(..., hidden)`. Where the bool `mask` is False, a token is padding: it gives 0 and is not counted."""
        require_shape("MoE", (*x.shape[:-1], self.hidden), x=x)
        if mask is not None:
            if mask.dtype != torch.bool:
                raise TypeError(f"MoE: mask must be bool, got {mask.dtype}")
            require_shape("MoE", x.shape[:-1], mask=mask)
            # NaN in the padding would otherwise reach the gradients of the router and the shared expert.
            x = torch.where(mask[..., None], x, 0)
        # Logits of 16 bits often tie, and ties favour the lower experts.
        logits = linear(x, self.router, out_dtype=working_dtype(x, self.router))
        weights, experts = moe_route(logits, self.top_k, score=self.score, renormalize=self.renormalize)
        if mask is not None:
            experts = torch.where(mask[..., None], experts, -1)
        shared = None
        if self.shared_gate_up is not None:
            shared = linear(linear(x, self.shared_gate_up, activation=self.activation, gated=True), self.shared_down)
        y = moe(x, self.gate_up, self.down, experts, weights, activation=self.activation, residual=shared)
        return (y, self._balance(logits, experts)) if return_balance else y

    def _balance(self, logits: torch.Tensor, experts: torch.Tensor) -> Balance:
        offsets = moe_dispatch(experts, self.num_experts)[2]
        load, route_count = offsets.diff(), offsets[-1].clamp(min=1)
        # Sigmoid scores become probabilities by dividing by their sum.
        log_scores = logits if self.score == "softmax" else torch.nn.functional.logsigmoid(logits)
        probabilities = torch.where(experts[..., :1] >= 0, log_scores.softmax(-1), 0)
        mean = probabilities.reshape(-1, self.num_experts).sum(0) * self.top_k / route_count
        return Balance(self.num_experts * (load * mean).sum() / route_count, load)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden}, {self.inner}, num_experts={self.num_experts}, top_k={self.top_k}, "
            f"shared_inner={self.shared_inner}, activation={self.activation!r}, score={self.score!r}, "
            f"renormalize={self.renormalize}"
        )
