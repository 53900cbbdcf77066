"""The all-to-alls of a sharded lookup.

Forward, three all-to-alls: a header with the sizes, each rank's distinct ids, and the rows. Backward, one: the sum of
each id's gradients. Every rank sends all four, even empty. The header also says whether its sender's input was good,
so all ranks learn of a mistake at the same point and none is left waiting. Reading it is the only host sync.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilewright.nn.tables.sharding import Layout
from tilewright.ops.rows import scatter_add_rows
from tilewright.ops.sparse_optimizer.lookup import writable_rows

_GOOD, _BAD_ID, _BAD_ARGUMENT = range(3)


class Route(NamedTuple):
    """Who asked for what in one lookup."""

    layout: Layout
    # For each id, its place among the distinct ids that this rank sent, or -1.
    slots: torch.Tensor
    # The local rows that were asked of this rank, in order of the asking rank.
    asked: torch.Tensor
    sent_counts: list[int]
    asked_counts: list[int]


def plan(name: str, ids: torch.Tensor, layout: Layout, fingerprint: int, steps: int) -> Route:
    """Send the distinct `ids` to their owners. Ranks whose `fingerprint`s differ do not hold parts of one table."""
    ordered, order = ids.reshape(-1).long().sort()
    is_bad = (ordered < -1) | (ordered >= layout.rows)
    is_first = (ordered >= 0) & ~is_bad
    is_first[1:] &= ordered[1:] != ordered[:-1]
    firsts_before = torch.nn.functional.pad(is_first.cumsum(0), (1, 0))
    bounds = torch.arange(layout.ranks + 1, device=ids.device) * layout.rows_per_rank
    counts = firsts_before[torch.searchsorted(ordered, bounds)].diff()

    state = is_bad.any() * _BAD_ID
    sent_counts, asked_counts, states, fingerprints, step_counts = _swap_headers(
        counts, state, (fingerprint, steps), layout
    )
    if _BAD_ARGUMENT in states:
        raise ValueError(f"{name}: rank {states.index(_BAD_ARGUMENT)} refused its arguments; its error says why")
    if len(set(fingerprints)) > 1:
        raise ValueError(
            f"{name}: the ranks' tables differ in shape, dtype, settings or whether gradients are on, or are built or "
            "called in other orders"
        )
    if len(set(step_counts)) > 1:
        raise ValueError(
            f"{name}: the ranks have taken {step_counts} optimizer steps; torch.amp.GradScaler skips a step on one "
            "rank alone, so use torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler"
        )
    if _BAD_ID in states:
        raise IndexError(f"{name}: rank {states.index(_BAD_ID)} has an id that is out of range and is not -1")

    slots = torch.empty_like(ordered).scatter_(0, order, firsts_before[1:] - 1)
    distinct = ordered[torch.searchsorted(firsts_before[1:], torch.arange(1, sum(sent_counts) + 1, device=ids.device))]
    asked = _all_to_all(distinct, sent_counts, asked_counts, layout) - layout.first_row
    return Route(layout, slots.view(ids.shape), asked, sent_counts, asked_counts)


def withdraw(layout: Layout, device: torch.device) -> None:
    """Stands in for `plan` on a rank that is about to raise, and makes the others raise too."""
    counts = torch.zeros(layout.ranks, dtype=torch.int64, device=device)
    _swap_headers(counts, counts.new_full((), _BAD_ARGUMENT), (0, 0), layout)


class Lookup(torch.autograd.Function):
    """From the rows that were asked of this rank, to the rows of the ids that it asked for."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, route: Route) -> torch.Tensor:
        ctx.route = route
        return writable_rows(send_rows(rows, route), route.slots)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return return_gradients(grad, ctx.route), None


def send_rows(rows: torch.Tensor, route: Route) -> torch.Tensor:
    """Gives `rows` to the ranks that asked for them, and returns those that `route.slots` counts."""
    return _all_to_all(rows, route.asked_counts, route.sent_counts, route.layout)


def return_gradients(grad: torch.Tensor, route: Route) -> torch.Tensor:
    """The mean gradient over ranks of each row in `route.asked`, summed in float32 or better.

    Where several ranks asked for a row, its first entry holds the whole of it and the others hold zeros. Dropping
    those would take their count, and with it another host sync.
    """
    wide = torch.promote_types(grad.dtype, torch.float32)
    sums = scatter_add_rows(grad, route.slots, grad.new_zeros((sum(route.sent_counts), grad.shape[-1]), dtype=wide))
    received = _all_to_all(sums, route.sent_counts, route.asked_counts, route.layout)
    # Only the entries of the rows in `asked` are written or read, so this takes no time in proportion to the table.
    first_entry = torch.empty(route.layout.local_rows, dtype=torch.int32, device=grad.device)
    entries = torch.arange(len(route.asked), dtype=torch.int32, device=grad.device)
    first_entry.scatter_reduce_(0, route.asked, entries, "amin", include_self=False)
    merged = scatter_add_rows(received, route.asked, torch.zeros_like(received), first_entry)
    return merged.div_(route.layout.ranks).to(grad.dtype)


def _swap_headers(counts: torch.Tensor, state: torch.Tensor, facts: tuple[int, int], layout: Layout) -> list[list[int]]:
    """Lists with an entry for each rank: ids sent to it, ids asked by it, its state, and each of its facts."""
    header = torch.stack([counts, state.expand_as(counts), *(torch.full_like(counts, fact) for fact in facts)], dim=1)
    one_each = [1] * len(counts)
    return torch.cat([counts[None], _all_to_all(header, one_each, one_each, layout).T]).tolist()


def _all_to_all(rows: torch.Tensor, sending: list[int], receiving: list[int], layout: Layout) -> torch.Tensor:
    received = rows.new_empty((sum(receiving), *rows.shape[1:]))
    dist.all_to_all_single(received, rows, receiving, sending, group=layout.group)
    return received
