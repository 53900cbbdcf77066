"""Keeps the copies of a whole table equal under data parallelism: each rank gets every rank's gradient entries."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.ops.sparse_optimizer.lookup import sparse_view
from tilewright.spec import ceil_div

_BROADCAST_ELEMENTS = 1 << 24
_joined = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Replicas:
    """The ranks that each train a copy of a table. A copy of the model keeps them, and a pickle is one process's."""

    group: dist.ProcessGroup | None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (None,)


@torch._disable_dynamo
def join(weight: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Take the first rank's rows, and average all later gradients. A second call does nothing."""
    if weight in _joined or weight.is_meta or not weight.requires_grad:
        return
    # In pieces, each copied, because the rows may lie in host memory.
    for rows in weight.detach().split(ceil_div(_BROADCAST_ELEMENTS, weight.shape[1])):
        piece = rows.clone()
        dist.broadcast(piece, dist.get_global_rank(group, 0), group=group)
        rows.copy_(piece)
    average_gradients(weight, group)


def average_gradients(weight: torch.Tensor, group: dist.ProcessGroup) -> None:
    _joined[weight] = weight.register_hook(torch.utils.hooks.unserializable_hook(partial(_averaged, group)))


def _averaged(group: dist.ProcessGroup, gradient: torch.Tensor) -> torch.Tensor:
    ranks = group.size()
    if not gradient.is_sparse:
        mean = gradient / ranks
        dist.all_reduce(mean, group=group)
        return mean
    ids, values = gradient._indices()[0], gradient._values() / ranks
    counts = [ids.new_empty(1) for _ in range(ranks)]
    dist.all_gather(counts, ids.new_full((1,), len(ids)), group=group)
    sizes = torch.cat(counts).tolist()

    def gathered(own: torch.Tensor) -> torch.Tensor:
        # gloo gathers only equal sizes.
        padded = own.new_empty((max(*sizes, 1), *own.shape[1:]))
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    return sparse_view(gathered(ids), gathered(values), len(gradient))
