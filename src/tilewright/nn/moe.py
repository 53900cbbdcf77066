"""The mixture-of-experts module."""

from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from tilewright.nn.expert_parallel import Exchange
from tilewright.nn.peers import Peers
from tilewright.nn.tables.sharding import Layout
from tilewright.nn.tables.split import SplitModule
from tilewright.ops._common.array_api import working_dtype
from tilewright.ops._common.operands import require_count, require_number, require_shape
from tilewright.ops.activation.contract import require_activation
from tilewright.ops.linear import linear
from tilewright.ops.moe import moe, moe_dispatch, moe_of_few_routes, moe_route
from tilewright.ops.moe.contract import Layer, check_choice, check_groups, check_layer


class Balance(NamedTuple):
    """How evenly one call used the experts."""

    # num_experts * Σ_e (e's share of the routes) * (e's mean probability). Even use gives 1.
    loss: torch.Tensor
    # The number of routes to each expert, as int32.
    load: torch.Tensor


class BalanceWithZLoss(NamedTuple):
    """`Balance`, from a layer with `z_loss=True`."""

    loss: torch.Tensor
    load: torch.Tensor
    # The mean over tokens of logsumexp(logits)².
    z_loss: torch.Tensor


class MoE(SplitModule):
    """A router that sends each token to `top_k` feed-forward experts. No token is dropped for lack of room.

    `shared_inner` is the width of one more expert, which every token passes through. `score`, `renormalize`,
    `groups` and `top_groups` are those of `tw.moe_route`, but `renormalize` defaults to `top_k > 1`. A call leaves
    nothing behind on the module: the load and the losses are returned, on request.

    With a process `group`, rank r holds the r-th run of the experts, and every rank makes each call, on its own tokens.
    """

    split_names = ("gate_up", "down")
    expert_bias: torch.Tensor | None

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
        gated: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        balance_bias: bool = False,
        z_loss: bool = False,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("inner", inner), ("num_experts", num_experts)):
            require_count("MoE", name, size, least=1)
        require_count("MoE", "shared_inner", shared_inner, least=0)
        check_choice("MoE", top_k, num_experts, score)
        check_groups("MoE", top_k, num_experts, groups, top_groups)
        require_activation("MoE", activation)
        if group is not None:
            if not isinstance(group, dist.ProcessGroup):
                raise TypeError(f"MoE: group must be a process group that this rank is in, got {type(group).__name__}")
            if num_experts % group.size():
                raise ValueError(f"MoE: {num_experts} experts cannot be split evenly over {group.size()} ranks")
            self.layout = Layout(int(num_experts), group)
        self.gated, self.groups, self.top_groups, self.z_loss = bool(gated), groups, top_groups, bool(z_loss)
        self.hidden, self.inner, self.shared_inner = hidden, inner, shared_inner
        self.num_experts, self.top_k = num_experts, top_k
        self.activation, self.score = activation, score
        # A lone weight, renormalised, is always 1, which would give the router no gradient.
        self.renormalize = top_k > 1 if renormalize is None else renormalize

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        held, sides = num_experts // self.layout.ranks, 2 if gated else 1
        self.router = parameter(num_experts, hidden)
        self.gate_up = parameter(held, sides * inner, hidden)
        self.down = parameter(held, hidden, inner)
        self.shared_gate_up = parameter(sides * shared_inner, hidden) if shared_inner else None
        self.shared_down = parameter(hidden, shared_inner) if shared_inner else None
        bias = torch.empty(num_experts, device=device, dtype=torch.promote_types(self.router.dtype, torch.float32))
        self.register_buffer("expert_bias", bias if balance_bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each matrix starts as that of a `torch.nn.Linear` does. A seed gives the same on any number of ranks."""
        for name, weight in self.named_parameters(recurse=False):
            bound = weight.shape[-1] ** -0.5
            if self.group is None or name not in self.split_names:
                torch.nn.init.uniform_(weight, -bound, bound)
                continue
            unused = torch.empty_like(weight[0])
            for index in range(-self.layout.first_row, self.num_experts - self.layout.first_row):
                (weight[index] if 0 <= index < len(weight) else unused).uniform_(-bound, bound)
        if self.expert_bias is not None:
            self.expert_bias.zero_()

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self.layout.group

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor | None = None, *, return_balance: bool = False
    ) -> torch.Tensor | tuple[torch.Tensor, Balance | BalanceWithZLoss]:
        """`x` is `(..., hidden)`. Where the bool `mask` is False, a token is padding: it gives 0 and is not counted."""
        if self.group is None:
            x, logits, weights, experts = self._route(x, mask)
            shared = self._shared_output(self._shared_inner(x, mask))
            y = moe(
                x, self.gate_up, self.down, experts, weights,
                activation=self.activation, gated=self.gated, residual=shared,
            )  # fmt: skip
        else:
            y, logits, experts = self._on_ranks(self.group, x, mask, bool(return_balance))
        return (y, self._balance(logits, experts)) if return_balance else y

    def _route(self, x: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        require_shape("MoE", (*x.shape[:-1], self.hidden), x=x)
        if mask is not None:
            if mask.dtype != torch.bool:
                raise TypeError(f"MoE: mask must be bool, got {mask.dtype}")
            require_shape("MoE", x.shape[:-1], mask=mask)
            # NaN in the padding would otherwise reach the gradients of the router and the shared expert.
            x = torch.where(mask[..., None], x, 0)
        # Logits of 16 bits often tie, and ties favour the lower experts.
        logits = linear(x, self.router, out_dtype=working_dtype(x, self.router))
        weights, experts = moe_route(
            logits, self.top_k, score=self.score, renormalize=self.renormalize,
            bias=self.expert_bias, groups=self.groups, top_groups=self.top_groups,
        )  # fmt: skip
        return x, logits, weights, experts if mask is None else torch.where(mask[..., None], experts, -1)

    def _shared_inner(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor | None:
        if self.shared_gate_up is None:
            return None
        inner = linear(x, self.shared_gate_up, activation=self.activation, gated=self.gated)
        # Padding is 0 by now, which a gate keeps, but an activation such as sigmoid does not.
        return inner if self.gated or mask is None else torch.where(mask[..., None], inner, 0)

    def _shared_output(self, inner: torch.Tensor | None) -> torch.Tensor | None:
        return None if inner is None else linear(inner, self.shared_down)

    @torch._disable_dynamo
    def _on_ranks(
        self, group: dist.ProcessGroup, x: torch.Tensor, mask: torch.Tensor | None, return_balance: bool
    ) -> tuple[torch.Tensor, ...]:
        exchange = Exchange(Peers("MoE", group, self.down.device), self.num_experts, bool(self.shared_inner))
        with exchange.peers.refusing_together(x):
            x, logits, weights, experts = self._route(x, mask)
            # fully_shard's mixed precision casts the router, but not what it leaves alone.
            router = self.router
            stacks = [
                each if each.dtype == router.dtype else each.to(router.dtype) for each in (self.gate_up, self.down)
            ]
            layer = Layer(stacks[0], stacks[1], None, None, None, self.activation, self.gated)
            x, layer = check_layer(x, layer, experts, weights, None, None, 1.0)
        trained = [torch.is_grad_enabled() and each.requires_grad for each in stacks]
        settings = self.extra_repr(), return_balance, torch.is_grad_enabled(), trained
        exchange.dispatch(x, experts, weights, router, settings)
        # One matmul of the shared expert runs beside each all-to-all.
        inner = self._shared_inner(x, mask)
        arrived, local_experts, local_weights = exchange.arrivals()
        exchange.combine(moe_of_few_routes(arrived, layer, local_experts, local_weights, exchange.route_count))
        shared = self._shared_output(inner)
        y = exchange.result()
        return y if shared is None else y + shared, logits, experts

    def _balance(self, logits: torch.Tensor, experts: torch.Tensor) -> Balance | BalanceWithZLoss:
        load, is_real = moe_dispatch(experts, self.num_experts)[2].diff(), experts[..., :1] >= 0
        # Sigmoid scores become probabilities by dividing by their sum.
        terms = (logits if self.score == "softmax" else torch.nn.functional.logsigmoid(logits)).softmax(-1)
        if self.z_loss:
            terms = torch.cat([terms, logits.logsumexp(-1, keepdim=True).square()], dim=-1)
        sums = torch.where(is_real, terms, 0).reshape(-1, terms.shape[-1]).sum(0)
        if self.group is not None:
            load, sums = _over_ranks(load, sums, self.group)
        route_count = load.sum().clamp(min=1)
        means = sums * self.top_k / route_count
        loss = self.num_experts * (load * means[: self.num_experts]).sum() / route_count
        return BalanceWithZLoss(loss, load, means[-1].clone()) if self.z_loss else Balance(loss, load)

    @torch.no_grad()
    def update_bias(self, load: torch.Tensor, rate: float = 1e-3, *, group: dist.ProcessGroup | None = None) -> None:
        """Lower the bias of each expert whose `load` is above the mean by `rate`, and raise that of each below it.

        The load is first summed over `group`, by default the layer's own, or else all ranks. Each makes this call.
        """
        if self.expert_bias is None:
            raise ValueError("MoE: update_bias needs a layer built with balance_bias=True")
        require_shape("MoE.update_bias", (self.num_experts,), load=load)
        require_number("MoE.update_bias", "rate", rate, least=0.0)
        total = load.to(self.expert_bias.device, torch.float64, copy=True)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(total, group=self.group if group is None else group)
        self.expert_bias.add_((total.sum() - self.num_experts * total).sign(), alpha=rate)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        bias = self.expert_bias
        super()._apply(*args, **kwargs)
        # 16 bits would lose the bias's small steps.
        if bias is not None and self.expert_bias is not None and self.expert_bias.itemsize < 4:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        # With `assign=True` the bias takes the checkpoint's dtype.
        if self.expert_bias is not None and self.expert_bias.itemsize < 4:
            self.expert_bias = self.expert_bias.float()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from before these options.
        state["_buffers"].setdefault("expert_bias", None)
        super().__setstate__({"gated": True, "groups": 1, "top_groups": 1, "z_loss": False} | state)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden}, {self.inner}, num_experts={self.num_experts}, top_k={self.top_k}, "
            f"shared_inner={self.shared_inner}, activation={self.activation!r}, score={self.score!r}, "
            f"renormalize={self.renormalize}, gated={self.gated}, groups={self.groups}, top_groups={self.top_groups}, "
            f"balance_bias={self.expert_bias is not None}, z_loss={self.z_loss}, ranks={self.layout.ranks}"
        )


@torch._disable_dynamo
def _over_ranks(load: torch.Tensor, sums: torch.Tensor, group: dist.ProcessGroup) -> tuple[torch.Tensor, torch.Tensor]:
    """The totals. Each rank's gradient is scaled up, since gradients are then averaged over the ranks."""
    totals = torch.cat([load.double(), sums.detach().double()])
    dist.all_reduce(totals, group=group)
    return totals[: len(load)].int(), totals[len(load) :].to(sums.dtype) + group.size() * (sums - sums.detach())
