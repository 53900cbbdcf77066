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

    finish: Callable[[Transfer], Tensors]
    start_back: Callable[..., Transfer]
    finish_back: Callable[[Transfer], Tensors]
    transfer: Any = None

    def take(self) -> Transfer:
        transfer, self.transfer = self.transfer, None
        return transfer


class _Start(torch.autograd.Function):
    """Returns an empty tensor, which only orders the two nodes. The caller starts the transfer."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.trip = trip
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
    """One call's traffic. In order: `prepare`, `dispatch`, `arrivals`, `combine` and `result`.

    From `dispatch`, which waits for the sizes, to the experts' first matmul, the GPU waits for the host.
    """

    def __init__(self, peers: Peers, num_experts: int, overlaps: bool) -> None:
        self.peers, self.overlaps, self.share = peers, overlaps, num_experts // peers.size

    def prepare(
        self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, router: torch.Tensor, settings: object
    ) -> None:
        peers, top_k = self.peers, experts.shape[-1]
        ranks = torch.arange(peers.size, dtype=torch.int32, device=x.device)
        # Each token's routes to each rank, and then whether it has any.
        hits = experts.new_empty((2, *experts.shape[:-1], peers.size))
        torch.sum((experts // self.share)[..., None] == ranks, -2, dtype=hits.dtype, out=hits[0])
        torch.sign(hits[0], out=hits[1])
        routes, visits = hits.view(2, -1, peers.size).sum(1, dtype=hits.dtype)
        wants_gradient = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        # Whatever takes the experts for replicas makes the true replicas drift apart, and this is one of them.
        checksum = router.detach().contiguous().view(torch.int16).sum()
        # The header's stream reads these, so they are kept.
        self.counts = visits, routes, int(wants_gradient), checksum
        self.header = peers.send_header((settings, x.dtype, weights.dtype), *self.counts)

        # While the header travels, do all that needs no sizes.
        slots, tokens, offsets = moe_dispatch(torch.where(hits[1] > 0, ranks, -1), peers.size)
        tokens = tokens[: experts.numel() // top_k * min(top_k, peers.size)]
        route = self.route = _Route(peers, slots, tokens, self.overlaps)
        rows, own_weights, chosen = (gather_rows(_as_rows(each.detach()), tokens) for each in (x, weights, experts))
        owners = torch.bucketize(torch.arange(len(tokens), device=x.device), offsets[1:], out_int32=True, right=True)
        chosen = torch.where(chosen // self.share == owners[:, None], chosen % self.share, -1)
        # The choices travel with the weights, as bits.
        self.packed = [rows, torch.cat([own_weights.view(torch.int32), chosen.repeat(1, weights.itemsize // 4)], dim=1)]
        self.trip = _Trip(route.unpack, route.send_home, route.sum_gradients)
        route.weights_like = weights.dtype, top_k
        self.operands = x, weights
        self.link = _Start.apply(self.trip, x, weights)

    def dispatch(self) -> None:
        route = self.route
        (route.sent, *_), (route.received, routes, wanted, checksums) = self.peers.read_header(self.header, _SETTINGS)
        if len(set(checksums)) > 1:
            raise RuntimeError(_DRIFTED)
        self.route_count = sum(routes)
        if any(wanted) and not self.link.requires_grad:
            # Another rank's tokens need gradients from the experts here.
            self.link = _Start.apply(self.trip, *(each.detach().requires_grad_() for each in self.operands))
        packed, self.packed = self.packed, []
        self.trip.transfer = route.send(*(each[: sum(route.sent)] for each in packed))

    def arrivals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Rows, their experts among this rank's or -1, and their weights. They hold `route_count` routes."""
        rows, weights = _Finish.apply(self.trip, self.link)
        return rows, self.route.experts, weights

    def combine(self, rows: torch.Tensor) -> None:
        route = self.route
        self.trip = _Trip(route.sum_rows, route.send_gradient, Transfer.wait, route.send_home(rows.detach()))
        self.link = _Start.apply(self.trip, rows)

    def result(self) -> torch.Tensor:
        return _Finish.apply(self.trip, self.link)[0]


class _Route:
    """Token `t` lies in row `slots[t, rank]` of what is sent, and row `r` holds token `tokens[r]`."""

    sent: list[int]
    received: list[int]
    weights_like: tuple[torch.dtype, int]
    experts: torch.Tensor

    def __init__(self, peers: Peers, slots: torch.Tensor, tokens: torch.Tensor, overlaps: bool) -> None:
        self.peers, self.slots, self.tokens, self.overlaps = peers, slots, tokens, overlaps

    def send(self, *tensors: torch.Tensor) -> Transfer:
        return self.peers.all_to_all(tensors, self.sent, self.received, self.overlaps)

    def send_home(self, *tensors: torch.Tensor) -> Transfer:
        return self.peers.all_to_all(tensors, self.received, self.sent, self.overlaps)

    def send_gradient(self, gradient: torch.Tensor) -> Transfer:
        return self.send(_scaled_sums(_as_rows(gradient), self.tokens[: sum(self.sent), None], 1 / self.peers.size))

    def unpack(self, transfer: Transfer) -> Tensors:
        (rows, choices), (dtype, top_k) = transfer.wait(), self.weights_like
        self.experts = choices[:, -top_k:]
        return [rows, choices.view(dtype)[:, :top_k]]

    def sum_rows(self, transfer: Transfer) -> Tensors:
        return [_scaled_sums(rows, self.slots, 1) for rows in transfer.wait()]

    def sum_gradients(self, transfer: Transfer) -> Tensors:
        return [_scaled_sums(rows, self.slots, self.peers.size) for rows in transfer.wait()]


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def _scaled_sums(rows: torch.Tensor, slots: torch.Tensor, scale: float) -> torch.Tensor:
    weights = rows.new_full(slots.shape, scale, dtype=torch.promote_types(rows.dtype, torch.float32))
    return moe_combine(rows, slots, weights)
