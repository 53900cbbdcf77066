"""Runs a mixture whose experts are split over ranks: an all-to-all dispatch, the fused op, and an all-to-all combine.

A token goes once to each rank that holds any of its experts, with its weights and choices, and one row comes back.
An all-to-all that overlaps other work is two autograd nodes, one that starts it and one that waits. In the backward
pass they swap roles, so what runs between them overlaps in both. Every rank takes part in all four, even with no rows.

An expert's gradient is the mean over ranks, as DDP gives for the other parameters. Scaling the rows on their way to
the experts, and back on their way home, costs nothing, where scaling the stacks' gradients would be a pass over them.

The host cannot run ahead of the sizes, so each torch op here can keep the GPU waiting.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from tilewright.nn.peers import Peers, Transfer, digest_of
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops.exchange import exchange_plan, exchange_sums
from tilewright.ops.rows import gather_rows

Tensors = list[torch.Tensor]
_SETTINGS = "the layer's shape or options, the dtype, return_balance, or whether gradients are on"
_DRIFTED = (
    "MoE: the router differs between ranks. Train under DistributedDataParallel or fully_shard, with "
    "tw.optim.clip_grad_norm_ and ShardedGradScaler: torch's clip_grad_norm_ and GradScaler see only one rank's experts"
)


@dataclass
class _Trip:
    """An all-to-all under way between the tokens and their experts' ranks, and its reverse in the backward pass."""

    transfer: Any
    finish: Callable[..., Tensors]
    start_back: Callable[..., Transfer]
    finish_back: Callable[..., Tensors]
    overlaps: bool

    def take(self) -> Tensors:
        transfer, self.transfer = self.transfer, None
        return transfer.wait()


class _Start(torch.autograd.Function):
    """Returns an empty tensor, which only orders the two nodes."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *sources: torch.Tensor) -> torch.Tensor:
        ctx.trip = trip
        return sources[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.trip.finish_back(*ctx.trip.take())


class _Finish(torch.autograd.Function):
    """Takes what `_Start` gave, or with no overlap, the sources themselves."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.trip = trip
        # Activation checkpointing recomputes at the first saved tensor that is read, and only up to the last one that
        # was saved. With this one, it does so at the same point on every rank, and leaves no transfer under way.
        ctx.save_for_backward(sources[0].new_empty(0))
        return tuple(trip.finish(*trip.take()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (empty,), trip = ctx.saved_tensors, ctx.trip
        trip.transfer = trip.start_back(*gradients)
        return None, *([empty.new_empty(0)] if trip.overlaps else trip.finish_back(*trip.take()))


class Exchange:
    """One call's traffic. In order: `dispatch`, `arrivals`, `combine` and `result`."""

    def __init__(self, peers: Peers, num_experts: int, overlaps: bool) -> None:
        self.peers, self.share, self.overlaps = peers, num_experts // peers.size, overlaps

    def dispatch(
        self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, router: torch.Tensor, settings: object
    ) -> None:
        peers, digest = self.peers, digest_of((settings, x.dtype, weights.dtype))
        wants_gradient = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        plan = _packed(x, experts, weights, router, peers.size, self.share, digest, int(wants_gradient))
        header, slots, tokens, rows, choices = plan
        (_, sent, _, _), (wanted, received, routes, checksums) = peers.swap_header(header, _SETTINGS)
        if len(set(checksums)) > 1:
            raise RuntimeError(_DRIFTED)
        self.route_count = sum(routes)
        route = self.route = _Route(peers, slots, tokens, sent, received, self.overlaps)
        if any(wanted) and not wants_gradient:
            # Another rank's tokens need gradients from the experts here.
            weights = weights.detach().requires_grad_()
        transfer = route.send(rows[: sum(sent)], choices[: sum(sent)])
        self.choices = transfer.received[1]
        self._start(_Trip(transfer, _with_weights, route.send_home, route.sum_gradients, self.overlaps), x, weights)

    def arrivals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Rows, their experts among this rank's or -1, and their weights. They hold `route_count` routes."""
        rows, weights = _Finish.apply(self.trip, *self.sources)
        return rows, self.choices[:, weights.shape[1] :].int(), weights

    def combine(self, rows: torch.Tensor) -> None:
        route = self.route
        self._start(
            _Trip(route.send_home(rows.detach()), route.sum_rows, route.send_gradient, _listed, self.overlaps), rows
        )

    def result(self) -> torch.Tensor:
        return _Finish.apply(self.trip, *self.sources)[0]

    def _start(self, trip: _Trip, *sources: torch.Tensor) -> None:
        self.trip, self.sources = trip, [_Start.apply(trip, *sources)] if trip.overlaps else sources


@dataclass
class _Route:
    """Token `t` lies in row `slots[t, rank]` of what is sent, and row `r` holds token `tokens[r]`."""

    peers: Peers
    slots: torch.Tensor
    tokens: torch.Tensor
    sent: list[int]
    received: list[int]
    overlaps: bool

    def send(self, *tensors: torch.Tensor) -> Transfer:
        return self.peers.all_to_all(tensors, self.sent, self.received, self.overlaps)

    def send_home(self, *tensors: torch.Tensor) -> Transfer:
        return self.peers.all_to_all(tensors, self.received, self.sent, self.overlaps)

    def send_gradient(self, gradient: torch.Tensor) -> Transfer:
        return self.send(_spread(gradient, self.tokens, sum(self.sent), 1 / self.peers.size))

    def sum_rows(self, rows: torch.Tensor) -> Tensors:
        return [exchange_sums(rows, self.slots, 1.0)]

    def sum_gradients(self, *gradients: torch.Tensor) -> Tensors:
        return [exchange_sums(rows, self.slots, float(self.peers.size)) for rows in gradients]


@fast_path
def _packed(
    x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, router: torch.Tensor, ranks: int, *numbers: int
) -> tuple[torch.Tensor, ...]:
    # Whatever takes the experts for replicas makes the true replicas drift apart, and the router is one of them.
    words = router.detach().contiguous().view(torch.int16)
    header, slots, tokens, choices = exchange_plan(_as_rows(experts), _as_rows(weights), words, ranks, *numbers)
    return header, slots.view(*x.shape[:-1], ranks), tokens, gather_rows(_as_rows(x), tokens), choices


@fast_path
def _spread(gradient: torch.Tensor, tokens: torch.Tensor, count: int, scale: float) -> torch.Tensor:
    return exchange_sums(_as_rows(gradient), tokens[:count, None], scale)


def _with_weights(rows: torch.Tensor, choices: torch.Tensor) -> Tensors:
    return [rows, choices[:, : choices.shape[1] // 2]]


def _listed(*tensors: torch.Tensor) -> Tensors:
    return list(tensors)


def _as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.detach().reshape(-1, x.shape[-1])
