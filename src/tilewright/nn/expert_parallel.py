"""Runs a mixture whose experts are split over ranks: an all-to-all dispatch, the fused op, and an all-to-all combine.

A token goes once to each rank that holds any of its experts, with its weights and choices, and one row comes back.
Each all-to-all is two autograd nodes, one that starts it and one that waits. In the backward pass they swap roles, so
what runs between them overlaps the transfer in both passes. Every rank takes part in all four, even with no rows.

An expert's gradient is the mean over ranks, as DDP gives for the other parameters. Scaling the rows on their way to
the experts, and back on their way home, costs nothing, where scaling the stacks' gradients would be a pass over them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tilewright.nn.peers import Peers, Transfer
from tilewright.ops.moe import moe_combine, moe_dispatch
from tilewright.ops.rows import gather_rows

Tensors = list[torch.Tensor]
_SETTINGS = "the layer's shape or options, the dtype, return_balance, or whether gradients are on"
_DRIFTED = (
    "MoE: the router differs between ranks. Train under DistributedDataParallel or fully_shard, with "
    "tw.optim.clip_grad_norm_ and ShardedGradScaler: torch's clip_grad_norm_ and GradScaler see only one rank's experts"
)


@dataclass
class _Trip:
    """One all-to-all between the tokens and their experts' ranks, and its reverse in the backward pass."""

    start: Callable[..., Transfer]
    finish: Callable[[Transfer], Tensors]
    start_back: Callable[..., Transfer]
    finish_back: Callable[[Transfer], Tensors]
    transfer: Any = None

    def take(self) -> Transfer:
        transfer, self.transfer = self.transfer, None
        return transfer


class _Start(torch.autograd.Function):
    """Returns an empty tensor, which only orders the two nodes."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.trip, trip.transfer = trip, trip.start(*tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.trip.finish_back(ctx.trip.take())


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: _Trip, link: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.trip = trip
        # Activation checkpointing recomputes at the first saved tensor that is read, and only up to the last one that
        # was saved. With this one, it does so at the same point on every rank, and leaves no transfer under way.
        ctx.save_for_backward(link)
        return tuple(trip.finish(trip.take()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        (link,) = ctx.saved_tensors
        ctx.trip.transfer = ctx.trip.start_back(*gradients)
        return None, link.new_empty(0)


class Exchange:
    """One call's traffic. In order: `dispatch`, `arrivals`, `combine` and `result`."""

    def __init__(self, peers: Peers, num_experts: int) -> None:
        self.peers, self.num_experts, self.share = peers, num_experts, num_experts // peers.size

    def dispatch(
        self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, router: torch.Tensor, settings: object
    ) -> None:
        peers, top_k = self.peers, experts.shape[-1]
        ranks = torch.arange(peers.size, dtype=torch.int32, device=x.device)
        hits = ((experts // self.share)[..., None] == ranks).sum(-2)
        visits = hits > 0
        counts = _as_rows(visits).sum(0), _as_rows(hits).sum(0)
        wants_gradient = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        # Whatever takes the experts for replicas makes the true replicas drift apart, and this is one of them.
        checksum = router.detach().contiguous().view(torch.int16).sum()
        header = peers.send_header((settings, x.dtype, weights.dtype), *counts, int(wants_gradient), checksum)

        # While the header travels, do all that needs no sizes.
        slots, tokens, _ = moe_dispatch(torch.where(visits, ranks, -1), peers.size)
        route = self.route = _Route(peers, slots, tokens[: experts.numel() // top_k * min(top_k, peers.size)])
        # Experts' numbers are exact in float32, so they travel with the weights.
        choices = torch.cat([weights, experts.to(weights.dtype)], dim=-1)
        route.packed = [gather_rows(_as_rows(each.detach()), route.tokens) for each in (x, choices)]
        # Its last entry is for expert -1.
        self.local_ids = torch.full((self.num_experts + 1,), -1, dtype=torch.int32, device=x.device)
        torch.arange(self.share, out=self.local_ids[peers.rank * self.share :][: self.share])
        self.trip = _Trip(route.send_packed, Transfer.wait, route.send_home, route.sum_gradients)

        (route.sent, *_), (route.received, routes, wanted, checksums) = peers.read_header(header, _SETTINGS)
        if len(set(checksums)) > 1:
            raise RuntimeError(_DRIFTED)
        self.route_count = sum(routes)
        if any(wanted) and not wants_gradient:
            # Another rank's tokens need gradients from the experts here.
            choices.requires_grad_()
        self.link = _Start.apply(self.trip, x, choices)

    def arrivals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Rows, their experts among this rank's or -1, and their weights. They hold `route_count` routes."""
        rows, choices = _Finish.apply(self.trip, self.link)
        weights, experts = choices.chunk(2, dim=1)
        return rows, self.local_ids[experts.int()], weights

    def combine(self, rows: torch.Tensor) -> None:
        route = self.route
        self.trip = _Trip(route.send_home, route.sum_rows, route.send_gradient, Transfer.wait)
        self.link = _Start.apply(self.trip, rows)

    def result(self) -> torch.Tensor:
        return _Finish.apply(self.trip, self.link)[0]


class _Route:
    """Token `t` lies in row `slots[t, rank]` of what is sent, and row `r` holds token `tokens[r]`."""

    sent: list[int]
    received: list[int]
    packed: Tensors

    def __init__(self, peers: Peers, slots: torch.Tensor, tokens: torch.Tensor) -> None:
        self.peers, self.slots, self.tokens = peers, slots, tokens

    def send_packed(self, *_: torch.Tensor) -> Transfer:
        packed, self.packed = self.packed, []
        return self.peers.all_to_all([each[: sum(self.sent)] for each in packed], self.sent, self.received)

    def send_home(self, *tensors: torch.Tensor) -> Transfer:
        return self.peers.all_to_all(tensors, self.received, self.sent)

    def send_gradient(self, gradient: torch.Tensor) -> Transfer:
        rows = _scaled_sums(_as_rows(gradient), self.tokens[: sum(self.sent), None], 1 / self.peers.size)
        return self.peers.all_to_all([rows], self.sent, self.received)

    def sum_rows(self, transfer: Transfer) -> Tensors:
        return [_scaled_sums(rows, self.slots, 1) for rows in transfer.wait()]

    def sum_gradients(self, transfer: Transfer) -> Tensors:
        return [_scaled_sums(rows, self.slots, self.peers.size) for rows in transfer.wait()]


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def _scaled_sums(rows: torch.Tensor, slots: torch.Tensor, scale: float) -> torch.Tensor:
    weights = rows.new_full(slots.shape, scale, dtype=torch.promote_types(rows.dtype, torch.float32))
    return moe_combine(rows, slots, weights)
